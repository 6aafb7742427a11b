// The program of a JavaScript or TypeScript context. It needs Node 18, and nothing installed.
"use strict";
const { readFileSync } = require("node:fs");
const { builtinModules } = require("node:module");
const { join } = require("node:path");
const { Worker } = require("node:worker_threads");

// `node -e` makes a global of each module, and its children would inherit its options.
builtinModules.filter((it) => !/^(console|process|crypto|module)$/.test(it)).forEach((it) => delete globalThis[it]);
process.execArgv = [];

const compile = setup.typescript ? require("./typescript.js") : null;
const { send } = require("./link.js");
const modules = require("./modules.js");
const rewrite = require("./rewrite.js");
const scope = require("./scope.js");
const show = require("./show.js");

const INTERRUPT = ["Interrupt", "the cell was interrupted", "Interrupt: the cell was interrupted\n"];
/** Thrown in a cell that wakes after its end. */
const OVER = Symbol("the cell is over");
const isUnheard = new Int32Array(new SharedArrayBuffer(4));
const sources = new Map();
let running = null;

class Cell {
  wasCutShort = false;

  constructor(request) {
    this.request = request;
    const variables = (request.env ?? []).map((it) => it.match(/^([^=]*)=(.*)$/s).slice(1));
    this.before = variables.map(([name]) => [name, process.env[name]]);
    variables.forEach(([name, value]) => (process.env[name] = value));
  }

  async run() {
    try {
      const value = await this.evaluate();
      // A rejection that nothing handles is noticed only after this turn.
      await new Promise(setImmediate);
      if (running !== this) return;
      if (value !== undefined) send(["result", ...show.forms(value, this.request.all_forms)]);
      this.end();
    } catch (error) {
      if (running === this) this.end(Atomics.load(isUnheard, 0) ? INTERRUPT : show.failure(error, sources));
    }
  }

  evaluate() {
    const { code: [text] = [], path: [script] = [], argument = [], rewritten = [], count } = this.request;
    rewritten.forEach(modules.forget);
    const filename = script ?? join(process.cwd(), "[cell]");
    process.argv.splice(1, Infinity, filename, ...argument);
    const name = script ? encodeURI(script) : `<cell-${count}>`;
    const { variables, code } = prepare(name, text ?? readFileSync(script, "utf8"));
    variables.forEach(scope.declare);
    const resume = (value) => {
      if (this.wasCutShort) throw OVER;
      return value;
    };
    const __cell = { ...modules.seenFrom(filename, setup.typescript), ...scope, resume };
    const given = { ...timers, __cell, require: __cell.require, __filename: filename, __dirname: __cell.meta.dirname };
    return (0, eval)(`({${Object.keys(given)}})=>${code}\n//# sourceURL=${name}`)(given)();
  }

  end(failure, isCutShort = failure === INTERRUPT) {
    [running, this.wasCutShort] = [null, isCutShort];
    if (failure) send(["error", ...failure]);
    if (this.request.last) return failure ? process.exit(0) : becomeScript();
    for (const [name, value] of this.before) {
      if (value === undefined) delete process.env[name];
      else process.env[name] = value;
    }
    send(["done"], 2);
    send(["done"]);
  }
}

function prepare(name, text) {
  try {
    sources.set(name, text.replace(/^\ufeff?#!/, "//"));
    if (compile) sources.set(name, compile(sources.get(name)));
    return rewrite(sources.get(name), setup.typescript);
  } catch (error) {
    if (!error.loc) throw error;
    const plain = new SyntaxError(error.message);
    plain.stack = `SyntaxError: ${error.message}\n    at ${name}:${error.loc.line ?? 1}:1`;
    throw plain;
  }
}

function uncaught(error) {
  if (error === OVER) return;
  const failure = show.failure(error, sources);
  if (running) running.end(failure, true);
  else process.stderr.write(`Uncaught ${failure[2]}`);
}

/** The host's interrupt also comes as a signal, for the sake of child processes. */
const listeners = { uncaughtException: uncaught, unhandledRejection: uncaught, SIGINT: () => {} };

/** From here on the process ends as `node` does after a script: once nothing is left to wait for. */
function becomeScript() {
  Object.entries(listeners).forEach(([event, listener]) => process.off(event, listener));
  reader.unref();
}

// What an interrupted cell has set going stops at its next timer. Libraries keep the plain timers.
const timers = {};
for (const name of ["setTimeout", "setInterval", "setImmediate"]) {
  const apply = (_, self, [callback, ...rest]) => {
    const owner = running;
    function guarded(...values) {
      return owner?.wasCutShort ? clearInterval(name === "setInterval" && this) : callback.apply(this, values);
    }
    return globalThis[name](typeof callback === "function" ? guarded : callback, ...rest);
  };
  timers[name] = new Proxy(globalThis[name], { apply });
}
globalThis.display = (...values) => {
  values.forEach((value) => send(["display", ...show.forms(value, running?.request.all_forms)]));
};

const reader = new Worker(setup.files["./reader.js"], { eval: true, workerData: isUnheard });
reader.on("message", (request) => {
  if (!request.interrupt) return void (running = new Cell(request)).run();
  Atomics.store(isUnheard, 0, 0);
  Atomics.notify(isUnheard, 0);
  running?.end(INTERRUPT);
});
reader.on("error", (error) => console.error(error));
reader.on("exit", () => process.exit(1));
reader.on("online", () => send(["ready"]));
Object.entries(listeners).forEach(([event, listener]) => process.on(event, listener));
