// The variables that cells share, as properties of the global object. Any cell may declare one anew, and
// older functions then see the new one.
"use strict";

/** By name: each cell's own binding of a function that it declared, newest first. */
const bindings = new Map();

function define(name, descriptor) {
  Object.defineProperty(globalThis, name, { configurable: true, enumerable: true, ...descriptor });
}

/** Keeps its value, so that a declaration that fails loses nothing. */
function declare(name) {
  const own = bindings.get(name);
  if (own) define(name, { get: own[0].get, set: (value) => own.forEach((it) => it.set(value)) });
  else define(name, { value: globalThis[name], writable: true });
}

function freeze(names) {
  const set = () => {
    throw new TypeError("Assignment to constant variable.");
  };
  for (const name of names) {
    const value = globalThis[name];
    define(name, { get: () => value, set });
  }
}

function share(name, get, set) {
  bindings.set(name, [{ get, set }, ...(bindings.get(name) ?? [])]);
  declare(name);
  globalThis[name] = get();
}

module.exports = { declare, freeze, share };
