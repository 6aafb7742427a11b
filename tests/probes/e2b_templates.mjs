// Templates, snapshots, forks and users, with the official JavaScript SDK.
import assert from "node:assert/strict";
import { mkdirSync, mkdtempSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { test } from "node:test";
import * as e2b from "e2b";

const { Sandbox, Template } = e2b;
const out = async (sandbox, command, options) =>
  (await sandbox.commands.run(command, options)).stdout.trim();

test("a build", async (t) => {
  const context = mkdtempSync(`${tmpdir()}/context-`);
  t.after(() => rmSync(context, { recursive: true }));
  mkdirSync(`${context}/site`);
  writeFileSync(`${context}/site/index.html`, "page");
  const template = Template({ fileContextPath: context })
    .fromBaseImage()
    .setEnvs({ WORD: "built" })
    .setWorkdir("/srv")
    .copy("site", ".")
    .copyItems([{ src: "site/*.html", dest: "copies/", mode: 0o600 }])
    .makeDir("old")
    .rename("old", "new")
    .remove("new", { recursive: true })
    .makeSymlink("index.html", "link")
    .runCmd("echo $WORD as $(whoami)", { user: "root" })
    .setStartCmd("httpd -f -p 8000", e2b.waitForPort(8000));
  assert.match(Template.toDockerfile(template), /^FROM e2bdev\/base\n/);
  assert.equal(JSON.parse(await Template.toJSON(template)).steps.length, 9);
  const log = [];
  const options = { memoryMB: 256, onBuildLogs: (it) => log.push(it.message) };
  const { buildId, templateId } = await Template.build(template, "mine:v1", options);
  assert.ok(log.includes("built as root"), log);

  assert.deepEqual(await Template.assignTags("mine:v1", ["a", "b"]), { buildId, tags: ["a", "b"] });
  await Template.removeTags("mine", "a");
  assert.deepEqual((await Template.getTags(templateId)).map((it) => it.tag).sort(), ["b", "v1"]);
  assert.deepEqual([await Template.exists("mine"), await Template.aliasExists("no")], [true, false]);
  const sandbox = await Sandbox.create("mine:b");
  const request = "printf 'GET /link HTTP/1.0\\r\\n\\r\\n' | nc 127.0.0.1 8000 | tail -n 1";
  assert.equal(await out(sandbox, `stat -c %a copies/index.html; ${request}`), "600\npage");
});

test("failures", async () => {
  const template = Template().fromDockerfile("FROM e2bdev/base\nRUN echo the cause; exit 3");
  await assert.rejects(Template.build(template, "bad"), e2b.BuildError);
  const started = await Template.buildInBackground(template, "bad");
  let status;
  do status = await Template.getBuildStatus(started);
  while (status.status === "building");
  assert.match(status.reason.message, /exited with 3: the cause/);
  await assert.rejects(Template.build(Template().fromNodeImage(), "bad"), /--allow-registry/);
  await assert.rejects(Template.build(Template().fromTemplate("no"), "bad"), /not found/);
  await assert.rejects(Template.assignTags("bad", "a"), /does not exist/);
  await assert.rejects(Template.removeTags("no", "a"), e2b.TemplateError);
  await assert.rejects(Template.getTags("no"), e2b.TemplateError);
});

test("snapshots and forks", async () => {
  const source = await Sandbox.create();
  await source.files.write("/tmp/note", "kept");
  const forks = [...(await source.fork({ count: 2 })), ...(await Sandbox.fork(source.sandboxId))];
  for (const fork of forks) assert.equal(await fork.files.read("/tmp/note"), "kept");
  const named = await source.createSnapshot({ name: "saved" });
  await source.commands.run("sleep 99", { background: true });
  await assert.rejects(source.fork(), /sleep 99/);
  await assert.rejects(Sandbox.createSnapshot(source.sandboxId), /files-only/);
  const plain = await source.createSnapshot({ mode: "filesystem" });
  assert.deepEqual(await source.listSnapshots().nextItems(), [plain, named]);
  assert.deepEqual(await Sandbox.listSnapshots({ name: "saved" }).nextItems(), [named]);
  await source.kill();
  await assert.rejects(source.fork(), e2b.SandboxNotFoundError);
  assert.equal(await out(await Sandbox.create(plain.snapshotId), "cat /tmp/note"), "kept");
  const remove = () => Sandbox.deleteSnapshot(named.snapshotId);
  assert.deepEqual([await remove(), await remove()], [true, false]);
});

test("users", async () => {
  const sandbox = await Sandbox.create("mine:v1");
  assert.equal(await out(sandbox, "echo $(whoami) $HOME", { user: "root" }), "root /root");
  assert.equal((await sandbox.files.write("note", "", { user: "root" })).path, "/root/note");
  assert.equal((await sandbox.files.getInfo("note", { user: "root" })).owner, "root");
  await assert.rejects(sandbox.commands.run("true", { user: "ghost" }), e2b.AuthenticationError);
});
