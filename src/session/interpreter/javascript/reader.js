// A thread that reads the host's requests, so that an interrupt is heard while a cell computes.
"use strict";
const { Socket } = require("node:net");
const { parentPort, workerData: isUnheard } = require("node:worker_threads");

const PATIENCE_MS = 200;

async function interrupt() {
  const tell = () => parentPort.postMessage({ interrupt: [""] });
  const isHeard = () => Atomics.wait(isUnheard, 0, 1, PATIENCE_MS) !== "timed-out";
  Atomics.store(isUnheard, 0, 1);
  tell();
  if (isHeard() || !process.features.inspector) return;
  const session = new (require("node:inspector").Session)();
  const ask = (method, options) => new Promise((resolve) => session.post(method, options, resolve));
  session.connectToMainThread();
  // This waits for a call that blocks, such as `execSync`, after which the cell may end by itself.
  await ask("Runtime.evaluate", { expression: "0" });
  if (!isHeard()) {
    const stopped = ask("Runtime.terminateExecution");
    // It stops whatever runs next, which must not be the next cell.
    tell();
    await stopped;
    tell();
  }
  session.disconnect();
}

async function serve() {
  const pieces = new Socket({ fd: 3, writable: false })[Symbol.asyncIterator]();
  let unread = Buffer.alloc(0);
  const take = async (count) => {
    const parts = [unread];
    for (let length = unread.length; length < count; length += parts.at(-1).length) {
      parts.push((await pieces.next()).value ?? process.exit());
    }
    const all = parts.length > 1 ? Buffer.concat(parts) : unread;
    unread = all.subarray(count);
    return all.subarray(0, count);
  };
  const number = async () => (await take(4)).readUInt32LE();
  const field = async () => (await take(await number())).toString();
  for (;;) {
    const request = {};
    for (let left = await number(); left > 0; left -= 2) {
      (request[await field()] ??= []).push(await field());
    }
    if (request.interrupt) await interrupt();
    else parentPort.postMessage(request);
  }
}

serve();
