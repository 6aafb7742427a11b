// Replies share stdout and stderr with the cells' own output; protocol.rs describes them.
"use strict";
const { writeSync } = require("node:fs");

const PIECE_BYTES = 4000; // With its header, no more than a pipe writes in one step.
const MARKER = Buffer.from(setup.marker);
const never = new Int32Array(new SharedArrayBuffer(4));

function writeAll(descriptor, bytes) {
  for (let at = 0; at < bytes.length; ) {
    try {
      at += writeSync(descriptor, bytes, at);
    } catch (error) {
      // Any Node that shares the pipe makes it non-blocking.
      if (error.code !== "EAGAIN") throw error;
      Atomics.wait(never, 0, 0, 1);
    }
  }
}

function send(fields, descriptor = 1) {
  const withLength = (field) => {
    const [length, bytes] = [Buffer.alloc(4), Buffer.from(field)];
    length.writeUInt32LE(bytes.length);
    return [length, bytes];
  };
  const body = Buffer.concat(fields.flatMap(withLength));
  for (let start = 0; start < body.length; start += PIECE_BYTES) {
    const piece = body.subarray(start, start + PIECE_BYTES);
    const flags = (start === 0) | ((start + PIECE_BYTES >= body.length) << 1);
    const header = Buffer.from([flags, piece.length & 255, piece.length >> 8]);
    writeAll(descriptor, Buffer.concat([MARKER, header, piece]));
  }
}

// A stream's own queue would let replies overtake output, and would jam if an interrupt fell in a write.
for (const stream of [process.stdout, process.stderr]) {
  stream._handle.setBlocking(true);
  stream.write = (chunk, ...rest) => {
    const encoding = rest.find((it) => typeof it === "string");
    writeAll(stream.fd, typeof chunk === "string" ? Buffer.from(chunk, encoding) : chunk);
    rest.filter((it) => typeof it === "function").forEach((done) => process.nextTick(done));
    return true;
  };
}

module.exports = { send };
