// The argument of `node -e`. The other files come on descriptor 3, which keeps them out of `ps`.
(() => {
  const greeting = Buffer.alloc(Number(process.argv.pop()));
  for (let at = 0; at < greeting.length; ) {
    at += require("node:fs").readSync(3, greeting, at, greeting.length - at) || process.exit(1);
  }
  const setup = JSON.parse(greeting);
  const load = (name) => {
    const source = setup.files[name];
    if (source === undefined) return require(name);
    const wrapped = `(function (module, require, setup) {${source}\n})\n//# sourceURL=tideyard:${name}`;
    const module = {};
    (0, eval)(wrapped)(module, load, setup);
    return module.exports;
  };
  load("./kernel.js");
})();
