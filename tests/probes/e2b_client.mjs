// Drives `tideyard serve` with the official JavaScript SDKs, which E2B_* variables point at it.
import assert from "node:assert/strict";
import { get } from "node:http";
import { after, test } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { Sandbox } from "@e2b/code-interpreter";
import * as e2b from "e2b";

// A command that was disconnected from leaves its timer running.
after(() => setTimeout(() => process.exit(), 500).unref());

const metadata = { "a b": "c&d=%20+é" };

async function until(condition) {
  while (!(await condition())) await sleep(10);
}

function scenario(name, body) {
  test(name, { timeout: 60_000 }, async () => {
    const sandbox = await Sandbox.create("base", { metadata, envs: { NAME: "usual" } });
    await body(sandbox).finally(() => sandbox.kill());
  });
}

scenario("lifecycle", async (sandbox) => {
  const second = await e2b.Sandbox.create({ timeoutMs: 60_000, metadata });
  await sandbox.setTimeout(77_000);
  assert.ok((await sandbox.getInfo()).endAt - Date.now() <= 77_000);
  assert.equal((await sandbox.getMetrics()).at(-1).memTotal, 2 ** 31);
  await sandbox.updateNetwork({ allowInternetAccess: false });
  assert.deepEqual([await sandbox.pause(), await sandbox.isRunning()], [true, false]);
  const pages = Sandbox.list({ query: { metadata, state: ["running", "paused"] }, limit: 1 });
  const found = [...(await pages.nextItems()), ...(await pages.nextItems())];
  assert.deepEqual([found.map((it) => it.state), pages.hasNext], [["running", "paused"], false]);
  assert.ok(await (await Sandbox.connect(sandbox.sandboxId)).isRunning());
  await assert.rejects(Sandbox.create("base", { apiKey: "e2b_00" }), e2b.AuthenticationError);

  const running = await second.commands.run("sleep 99", { background: true });
  assert.deepEqual([await second.kill(), await second.kill()], [true, false]);
  await assert.rejects(running.wait(), /killed or reached its end of life/);
  await assert.rejects(second.files.list("."), e2b.SandboxNotRunningError);
  await assert.rejects(second.connect(), e2b.SandboxNotFoundError);
});

scenario("commands", async ({ commands }) => {
  const result = await commands.run("echo $NAME $A $PWD; echo é >&2", { envs: { A: "b" } });
  assert.deepEqual([result.stdout, result.stderr], ["usual b /home/user\n", "é\n"]);
  await assert.rejects(commands.run("exit 3"), { exitCode: 3 });
  await assert.rejects(commands.run("sleep 99", { timeoutMs: 500 }), e2b.TimeoutError);
  await assert.rejects(commands.run("pwd", { cwd: "/missing" }), e2b.InvalidArgumentError);
  await assert.rejects(commands.run("id", { user: "root" }), /--allow-root/);
  const first = await commands.run("cat", { background: true, stdin: true });
  await first.disconnect();
  assert.ok((await commands.list()).some((it) => it.pid === first.pid));
  const second = await commands.connect(first.pid);
  await commands.sendStdin(first.pid, "");
  await commands.sendStdin(first.pid, "a");
  await commands.closeStdin(first.pid);
  assert.equal((await second.wait()).stdout, "a");
  await assert.rejects(commands.connect(first.pid), e2b.NotFoundError);
  const sleeper = await commands.run("sleep 99", { background: true });
  assert.deepEqual([await sleeper.kill(), await sleeper.kill()], [true, false]);
});

scenario("terminal", async ({ pty }) => {
  let seen = "";
  const shell = await pty.create({ cols: 80, rows: 24, onData() {} });
  await shell.disconnect();
  const again = await pty.connect(shell.pid, { onData: (data) => (seen += Buffer.from(data)) });
  await pty.resize(shell.pid, { cols: 100, rows: 30 });
  await pty.sendInput(shell.pid, Buffer.from("stty size\n"));
  await until(() => seen.includes("30 100"));
  assert.ok(await pty.kill(shell.pid));
  await assert.rejects(again.wait(), { exitCode: -1 });
});

scenario("files", async ({ files }) => {
  const events = [];
  assert.deepEqual([await files.makeDir("w"), await files.makeDir("w")], [true, false]);
  const watch = await files.watchDir("w", (event) => events.push(event), { recursive: true });
  assert.equal((await files.write("w/in/é a", "text")).path, "/home/user/w/in/é a");
  await until(() => events.some((it) => it.name === "in/é a" && it.type === "write"));
  await watch.stop();
  await files.write([
    { path: "w/é b", data: new Blob(["b"]) },
    { path: "w/empty", data: "" },
  ]);
  await files.write("w/c", new Blob(["c".repeat(1e6)]).stream(), { gzip: true });
  assert.equal((await files.read("w/c", { format: "blob", gzip: true })).size, 1e6);
  assert.equal(await new Response(await files.read("w/é b", { format: "stream" })).text(), "b");
  assert.deepEqual(await files.read("w/empty", { format: "bytes" }), new Uint8Array());
  assert.equal((await files.rename("w/in/é a", "w/a")).size, 4);
  await files.remove("w/in");
  assert.deepEqual((await files.list("w")).map((it) => it.name), ["a", "c", "empty", "é b"]);
  const { mode, owner, type } = await files.getInfo("w/a");
  assert.deepEqual([mode, owner, type, await files.exists("w/in")], [0o644, "user", "file", false]);
  await assert.rejects(files.read("w/in"), e2b.FileNotFoundError);
  await assert.rejects(files.watchDir("w/in", () => {}), e2b.FileNotFoundError);
});

scenario("signed URLs", async (sandbox) => {
  const body = new FormData();
  body.append("file", "text");
  const stored = await fetch(await sandbox.uploadUrl("a b"), { method: "POST", body });
  assert.deepEqual(await stored.json(), [{ name: "a b", path: "/home/user/a b", type: "file" }]);
  const read = async (seconds) =>
    fetch(await sandbox.downloadUrl("a b", { useSignatureExpiration: seconds }));
  assert.deepEqual([await (await read(99)).text(), (await read(-99)).status], ["text", 401]);
});

scenario("ports", async (sandbox) => {
  const headers = { host: sandbox.getHost(8000) };
  const status = () =>
    new Promise((done) => get(process.env.E2B_API_URL, { headers }, (it) => done(it.resume().statusCode)));
  assert.equal(await status(), 502);
  await (await sandbox.commands.run("python3 -m http.server", { background: true })).disconnect();
  await until(async () => (await status()) === 200);
});

scenario("code", async (sandbox) => {
  const lines = [];
  const cell = await sandbox.runCode("x = 1; print(x); x + 1", { onStdout: (it) => lines.push(it.line) });
  assert.deepEqual([cell.text, lines], ["2", ["1\n"]]);
  const context = await sandbox.createCodeContext({ cwd: "/tmp" });
  assert.equal((await sandbox.runCode("x", { context })).error.name, "NameError");
  await sandbox.restartCodeContext(context);
  assert.deepEqual((await sandbox.listCodeContexts()).at(-1), context);
  await sandbox.removeCodeContext(context);
  await assert.rejects(sandbox.runCode("1", { context }), /not found/);
  await assert.rejects(sandbox.runCode("while 1: pass", { timeoutMs: 500 }), /timed out/);
  assert.equal((await sandbox.runCode("x")).text, "1");
  const shell = await sandbox.runCode("echo $A", { language: "bash", envs: { A: "b" } });
  assert.deepEqual(shell.logs.stdout, ["b\n"]);
  const node = (code, options) => sandbox.runCode(code, { language: "js", ...options });
  assert.deepEqual((await node("import { sep } from 'path'; await [sep]")).results[0].json, ["/"]);
  await assert.rejects(node("for (;;);", { timeoutMs: 500 }), /timed out/);
  assert.equal((await node("throw new RangeError(sep)")).error.value, "/");
  await assert.rejects(sandbox.createCodeContext({ language: "cobol" }), /no Jupyter kernel for cobol/);
});
