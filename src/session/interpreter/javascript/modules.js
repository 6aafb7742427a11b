// What `require` and `import` mean in a cell.
"use strict";
const { existsSync } = require("node:fs");
const { createRequire, isBuiltin } = require("node:module");
const { dirname, join } = require("node:path");
const { pathToFileURL } = require("node:url");

/** By URL: how often the host has written a file anew. Node imports each URL only once. */
const versions = new Map();

function forget(path) {
  const url = pathToFileURL(path).href;
  versions.set(url, (versions.get(url) ?? 0) + 1);
  delete createRequire(path).cache[path];
}

/** Node remembers a package.json that it did not find, and would miss the package once it is installed. */
function forgetful(load) {
  const isAbsent = (name) => {
    const top = name.match(/^(@[^/]+\/)?[^/]*/)[0];
    const has = (directory) => ["", ".js"].some((ending) => existsSync(join(directory, top + ending)));
    return !/^[./#]/.test(name) && !isBuiltin(name) && !load.resolve.paths(name).some(has);
  };
  const require = (name) => load(isAbsent(String(name)) ? load.resolve(name, { paths: [] }) : name);
  return Object.assign(require, load, { main: globalThis.module });
}

/** For code in this file. In TypeScript, a name that a module lacks may be a type's. */
function seenFrom(filename, isTypeScript) {
  const url = pathToFileURL(filename).href;
  const load = (name, options) => {
    const target = /^\.{0,2}\//.test(name) ? new URL(name, url).href : name;
    return import(versions.has(target) ? `${target}?${versions.get(target)}` : target, options);
  };
  const link = async (name, wanted, attributes) => {
    const module = await load(name, { with: attributes });
    const missing = wanted.find((it) => it !== null && !(it in module));
    if (missing && !isTypeScript) {
      throw new SyntaxError(`The requested module '${name}' does not provide an export named '${missing}'`);
    }
    return wanted.map((it) => (it === null ? module : it in module ? module[it] : module.default?.[it]));
  };
  const meta = { url, filename, dirname: dirname(filename), main: true };
  return { import: load, link, meta, require: forgetful(createRequire(filename)) };
}

module.exports = { forget, seenFrom };
