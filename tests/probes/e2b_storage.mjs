// Volumes and filesystem-only pauses, with the official JavaScript SDK.
import assert from "node:assert/strict";
import { test } from "node:test";
import { Sandbox, Volume, VolumeError, VolumeNotFoundError, VolumePathNotFoundError } from "e2b";

test("volumes", async () => {
  const { volumeId, token } = await Volume.create("first");
  assert.equal((await Volume.getInfo(volumeId)).token, token);
  assert.equal((await Volume.connect(volumeId)).name, "first");
  assert.deepEqual(await Volume.list(), [{ volumeId, name: "first" }]);
  await assert.rejects(Volume.create("first"), /exists/);
  await assert.rejects(Volume.create("a b"), VolumeError);
  assert.deepEqual([await Volume.destroy(volumeId), await Volume.destroy(volumeId)], [true, false]);
  await assert.rejects(Volume.getInfo(volumeId), VolumeNotFoundError);
  await assert.rejects(Volume.connect(volumeId), VolumeNotFoundError);
});

test("a volume's files", async () => {
  const volume = await Volume.create("second");
  assert.equal((await volume.makeDir("/a/b", { force: true, mode: 0o750 })).mode, 0o750);
  await assert.rejects(volume.makeDir("/a/b"), VolumeError);
  const bytes = new TextEncoder().encode("é");
  for (const data of ["é", bytes, bytes.buffer, new Blob([bytes]), new Blob([bytes]).stream()]) {
    assert.equal((await volume.writeFile("/a/b/c d", data, { force: true })).size, 2);
  }
  await assert.rejects(volume.writeFile("/a/b/c d", "other"), /force/);
  const read = (format) => volume.readFile("/a/b/c d", { format });
  assert.deepEqual([await read(), await read("bytes")], ["é", bytes]);
  assert.equal(await (await read("blob")).text(), "é");
  assert.equal(await new Response(await read("stream")).text(), "é");
  await volume.writeFile("/empty", "");
  assert.equal(await volume.readFile("/empty"), "");

  await volume.updateMetadata("/a/b/c d", { uid: 5, gid: 6, mode: 0o600 });
  const { uid, gid, mode, type, mtime } = await volume.getInfo("/a/b/c d");
  assert.deepEqual([uid, gid, mode, type, mtime > 0], [5, 6, 0o600, "file", true]);
  const listed = await volume.list("/a", { depth: 2 });
  assert.deepEqual(listed.map((it) => it.path), ["/a/b", "/a/b/c d"]);
  await volume.remove("/a");
  assert.deepEqual([await volume.exists("/empty"), await volume.exists("/a")], [true, false]);
  for (const method of ["list", "getInfo", "readFile", "remove", "updateMetadata"]) {
    await assert.rejects(volume[method]("/a", {}), VolumePathNotFoundError);
  }
});

test("a filesystem-only pause and a reboot", async () => {
  const volume = await Volume.create("third");
  const sandbox = await Sandbox.create({ volumeMounts: { "/data": volume } });
  await sandbox.commands.run("echo kept | tee /tmp/note > /data/note");
  assert.equal(await sandbox.pause({ mode: "filesystem" }), true);
  assert.equal(await volume.readFile("/note"), "kept\n");
  await (await sandbox.connect()).pause();
  await sandbox.connect({ onResume: "reboot" });
  assert.equal((await sandbox.commands.run("cat /tmp/note /data/note")).stdout, "kept\nkept\n");
  assert.equal(await sandbox.kill(), true);
});
