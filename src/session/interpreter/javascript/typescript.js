// Takes the types out of TypeScript, and checks none. The compiler is amaro, which is a part of Node from 22.6 on.
"use strict";
const { createRequire } = require("node:module");

const NEEDS_DOWNLOAD = 93; // download.rs then fetches a compiler.

function findCompiler() {
  const places = [
    () => require("internal/deps/amaro/dist/index"),
    () => createRequire(`${process.cwd()}/`)(setup.compiler ?? "amaro"),
  ];
  for (const load of places) {
    try {
      return load();
    } catch (error) {
      if (setup.compiler && load === places.at(-1)) throw error;
    }
  }
  process.exit(NEEDS_DOWNLOAD);
}

const { transformSync } = findCompiler();

module.exports = function compile(source) {
  // An import that this cell does not use may be for the next.
  const transform = { verbatimModuleSyntax: true };
  try {
    // This keeps every line where it is, but cannot do enums, namespaces or parameter properties.
    return transformSync(source, { mode: "strip-only" }).code;
  } catch {
    try {
      return transformSync(source, { mode: "transform", transform }).code;
    } catch (error) {
      throw Object.assign(new SyntaxError(error.message ?? error), { loc: { line: error.startLine } });
    }
  }
};
