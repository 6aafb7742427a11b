// Contexts of each language but Python, with the official JavaScript SDK.
import assert from "node:assert/strict";
import { after, test } from "node:test";
import { Sandbox } from "@e2b/code-interpreter";

// A cell that was refused leaves its timer running.
after(() => setTimeout(() => process.exit(), 500).unref());

const sandbox = await Sandbox.create("base");

for (const [language, keep, show] of [
  ["js", "const x = 7", "console.log(x)"],
  ["ts", "const x: number = 7", "console.log(x!)"],
  ["bash", "x=7", '[ "$x" ] && echo $x'],
  ["real", "x = 7", "print(x)"],
]) {
  test(language, async () => {
    const context = await sandbox.createCodeContext({ cwd: "/tmp", language });
    const run = (code) => sandbox.runCode(code, { context });
    assert.deepEqual((await sandbox.listCodeContexts()).at(-1), context);
    assert.equal((await run(keep)).error, undefined);
    assert.equal((await run(show)).logs.stdout.join(""), "7\n");
    await sandbox.restartCodeContext(context);
    assert.ok((await run(show)).error);
    await sandbox.removeCodeContext(context);
    await assert.rejects(run(show), /not found/);
  });
}
