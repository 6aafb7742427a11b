// What `require` and `import` mean in a cell.
"use strict";
const { existsSync } = require("node:fs");
const { Module, createRequire, isBuiltin } = require("node:module");
const { dirname, join } = require("node:path");
const { pathToFileURL } = require("node:url");

/** By URL: how often the host has written a file anew. Node imports each URL only once. */
const versions = new Map();

function forget(path) {
  const url = pathToFileURL(path).href;
  versions.set(url, (versions.get(url) ?? 0) + 1);
  delete createRequire(path).cache[path];
}

/** Node's own search would remember the package.json that it lacks, and miss the package once it is installed. */
function refuseAbsent(name, { resolve }) {
  if (/^([./#]|\w+:)/.test(name) || isBuiltin(name)) return;
  const top = name.match(/^(@[^/]+\/)?[^/]*/)[0];
  const has = (directory) => ["", ".js"].some((ending) => existsSync(join(directory, top + ending)));
  try {
    // This finds only a package that refers to itself.
    if (!resolve.paths(name).some(has)) resolve(name, { paths: [] });
  } catch (error) {
    if (error.code === "MODULE_NOT_FOUND") throw error;
  }
}

/** For code in this file. In TypeScript, a name that a module lacks may be a type's. */
function seenFrom(filename, isTypeScript) {
  const [url, plain, importer] = [pathToFileURL(filename).href, createRequire(filename), new Module(filename)];
  importer._compile("module.exports = (name, options) => import(name, options)", filename);
  const require = (name) => {
    refuseAbsent(String(name), plain);
    return plain(name);
  };
  const load = async (name, options) => {
    refuseAbsent(String(name), plain);
    const target = /^\.{0,2}\//.test(name) ? new URL(name, url).href : name;
    return importer.exports(versions.has(target) ? `${target}?${versions.get(target)}` : target, options);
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
  return { import: load, link, meta, require: Object.assign(require, plain, { main: globalThis.module }) };
}

module.exports = { forget, seenFrom };
