// Turns values and errors into the fields of a reply.
"use strict";
const { inspect, types } = require("node:util");

const MAX_FORM_BYTES = 12 << 20;
const MAX_CHARACTERS = 1 << 20;
const PICTURES = { "89504e47": "image/png", ffd8ff: "image/jpeg" };
const OWN_FRAME = /^\s+at .*(tideyard:|node:internal|node:events|node:diagnostics_channel|\[eval\])/;

function clip(text) {
  const [omitted, kept] = [text.length - MAX_CHARACTERS, MAX_CHARACTERS / 2];
  return omitted > 0 ? `${text.slice(0, kept)}\n[${omitted} characters omitted]\n${text.slice(-kept)}` : text;
}

function json(value) {
  const isPlain = Array.isArray(value) || (value && Object.getPrototypeOf(value) === Object.prototype);
  try {
    return isPlain ? JSON.stringify(value) : undefined;
  } catch {
    return undefined; // It has a cycle, or a BigInt.
  }
}

/** With `allForms`, as the E2B API has them: a string comes without its quotes. */
function forms(value, allForms) {
  const text = allForms && typeof value === "string" ? value : inspect(value, { depth: 4 });
  const others = { "application/json": allForms ? json(value) : undefined };
  const start = types.isUint8Array(value) ? Buffer.from(value.subarray(0, 4)).toString("hex") : "";
  for (const [magic, name] of Object.entries(PICTURES)) {
    if (start.startsWith(magic)) others[name] = value;
  }
  const fields = ["text/plain", clip(text)];
  for (const [name, data] of Object.entries(others).filter(([, data]) => data)) {
    const size = Buffer.byteLength(data);
    if (size <= MAX_FORM_BYTES) fields.push(name, data);
    else process.stderr.write(`[${size} bytes of ${name} are too many to show]\n`);
  }
  return fields;
}

/** `sources` has each cell's text by its name, to quote. */
function failure(error, sources) {
  if (!types.isNativeError(error) && !(error instanceof Error)) {
    const text = clip(typeof error === "string" ? error : inspect(error));
    return ["Error", text, `Uncaught ${text}\n`];
  }
  const quoted = (line) => {
    // Columns are those of the rewritten cell.
    const [, start, name, number, end] = line.match(/^(\s+at (?:.*\()?(?:async )?)(.+?):(\d+):\d+(\)?.*)$/) ?? [];
    const code = sources.get(name)?.split(/\r\n?|\n/)[number - 1];
    return code === undefined ? line : `${start}${name}:${number}${end}\n      ${code.trim().slice(0, 500)}`;
  };
  // The last frame may hold the brace that opens the error's properties.
  const lines = inspect(error).replace(/^(\s+at .*) \{$/gm, "$1\n{").split("\n");
  const traceback = lines.filter((it) => !OWN_FRAME.test(it)).map(quoted).join("\n");
  return [String(error.name).slice(0, 1000), clip(String(error.message)), `${clip(traceback)}\n`];
}

module.exports = { failure, forms };
