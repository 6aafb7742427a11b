"""What a client does. Each scene uses a word of its own, so that another's reply is a wrong one."""

import random
import socket
import time
from collections.abc import Callable
from contextlib import suppress

from bench.failure import Failure, expect
from bench.https_mock import KEY
from bench.mcp import Json
from soak import image
from soak.client import PATIENCE, Client, Pending, Refused, Tally, wait_until
from soak.serve_scenes import LIFETIME, Tenant, Veterans
from soak.servers import OFFLINE, ON_IMAGE, SECRET, Stage

ECHO_SERVER = """python3 -S -c 'import socket
server = socket.create_server(("127.0.0.1", 8000))
print("ready")
client = server.accept()[0]
client.send(client.recv(99))'"""
# Given a port, a size and keys, it prints the status and the size of the answer to each key.
HTTPS_CLIENT = """python3 -S -c 'import http.client, sys
connection = http.client.HTTPSConnection("localhost", int(sys.argv[1]))
for key in sys.argv[3:]:
    connection.request("GET", "/" + sys.argv[2], headers={"Authorization": "Bearer " + key})
    response = connection.getresponse()
    print(response.status, len(response.read()))'"""


class Actor:
    """A client, with a sandbox of its own beside the default one that all share."""

    def __init__(
        self, stage: Stage, veterans: Veterans, calls: Tally, scenes: Tally, chance: random.Random
    ) -> None:
        self.stage, self.scenes, self.chance = stage, scenes, chance
        self.client = Client(stage.mcp.port, stage.mcp.token, calls)
        self.tenant = Tenant(stage, veterans, calls, chance)
        self._launch_own()
        self.where: Json = {}
        self.word = ""

    def act(self) -> None:
        scene, needs_own, _ = self.chance.choices(SCENES, [weight for *_, weight in SCENES])[0]
        self.play(scene, needs_own)

    def play(self, scene: Callable[["Actor"], None], needs_own: bool) -> None:
        self.where = {"sandbox_id": self.own} if needs_own or self.chance.random() < 0.5 else {}
        self.word = f"w{self.chance.getrandbits(64):x}"
        self.scenes.add(scene.__name__)
        try:
            scene(self)
        except Exception as error:
            raise Failure(f"in the scene {scene.__name__}: {error!r}") from error

    def leave(self) -> None:
        self.client.call("terminate_sandbox", sandbox_id=self.own)
        self.client.close()

    def _launch(self, **arguments: object) -> str:
        launched = self.client.call("launch_sandbox", timeout_seconds=LIFETIME, **arguments)
        return str(launched["sandbox_id"])

    def _launch_own(self) -> None:
        self.is_offline = self.chance.random() < 0.5
        self.own = self._launch(template=OFFLINE) if self.is_offline else self._launch()

    def _expect_output(self, script: str, wanted: str) -> None:
        result = self._call("run_command", command=script)
        expect(f"the result of `{script}`", (result["exit_code"], result["output"]), (0, wanted))

    def _begin(self, tool: str, **arguments: object) -> Pending:
        return self.client.begin(tool, **self.where, **arguments)

    def _call(self, tool: str, **arguments: object) -> Json:
        return self._begin(tool, **arguments).data()

    def _refusal(self, tool: str, **arguments: object) -> str:
        try:
            return f"a success: {self._call(tool, **arguments)}"
        except Refused as refused:
            return refused.code

    def _runs(self) -> bool:
        processes = self._call("list_processes")["processes"]
        return any(it["running"] and self.word in it["command"] for it in processes)

    def _begin_sleeping(self) -> Pending:
        pending = self._begin(
            "run_command", command=f"(setsid sleep 999 &); sleep 999 # {self.word}"
        )
        wait_until(self._runs, "a command to start")
        return pending

    def _output(self, process_id: str, until: str) -> str:
        output, since = "", 0
        while not output.endswith(until):
            page = self._call("read_output", process_id=process_id, since=since, wait_seconds=30)
            expect(
                "whether the process has more to say", bool(page["output"] or page["running"]), True
            )
            output, since = output + page["output"], page["next_offset"]
        return output

    def command(self) -> None:
        code, lines = self.chance.randrange(4), self.chance.choice([1, 10, 3000])
        script = f"cat; seq {lines}; exit {code}"
        result = self._call("run_command", command=script, stdin=self.word)
        wanted = self.word + "".join(f"{line + 1}\n" for line in range(lines))
        expect("a command's result", (result["exit_code"], result["output"]), (code, wanted))

    def flood(self) -> None:
        result = self._call("run_command", command=f"yes | head -c 2000000; echo {self.word}")
        expect("the end of a flood", result["output"].split()[-2:], ["y", self.word])

    def argv(self) -> None:
        expect(
            "echo's output",
            self._call("execute_command", command=["echo", self.word])["stdout"],
            f"{self.word}\n",
        )
        expect("the back end", self._call("workspace_info")["backend"], "native")

    def conversation(self) -> None:
        started = self._call(
            "start_process", command="sed -u 's/$/!/'", pty=self.chance.random() < 0.3
        )
        process = started["process_id"]
        self._call("send_input", process_id=process, text=f"{self.word}\n")
        wait_until(
            lambda: f"{self.word}!" in self._call("read_output", process_id=process)["output"],
            "an echo",
        )
        expect("a stop", self._call("stop_process", process_id=process)["status"], "stopped")

    def files(self) -> None:
        path, text = f"{self.word}/file", self.word + "é\n" * self.chance.choice([1, 9000])
        self._call("make_directory", path=self.word)
        self._call("write_file", path=path, content=text)
        self._call("edit_file", path=path, old_text=self.word, new_text=self.word * 2)
        expect(
            "a file's start",
            self._call("read_file", path=path, line_count=1)["content"],
            self.word * 2 + "é\n",
        )
        entries = self._call("list_directory", path=self.word)["entries"]
        expect(
            "a listing",
            [(it["name"], it["size"]) for it in entries],
            [("file", len((self.word + text).encode()))],
        )
        self._call("remove_path", path=self.word, recursive=True)
        expect("reading a removed file", self._refusal("read_file", path=path), "not_found")

    def transfer(self) -> None:
        self._call("write_file", path="sent", content=self.word * 20000)
        self._call("pull_file", sandbox_path="sent", local_path=self.word)
        self._call("push_file", sandbox_path="returned", local_path=self.word)
        expect("cmp's code", self._call("run_command", command="cmp sent returned")["exit_code"], 0)
        self.client.call("remove_path", path=self.word)

    def python(self) -> None:
        self._call("run_code", code=f"word = {self.word!r}")
        expect("a variable", self._call("run_code", code="word")["result"], repr(self.word))

    def checkpoint(self) -> None:
        self._call("write_file", path="kept", content=self.word)
        name = self._call("create_checkpoint")["checkpoint"]
        self._call("write_file", path="kept", content="lost")
        changes = self._call("show_changes", checkpoint=name)["changes"]
        expect(
            "the changes", [(it["path"], it["change"]) for it in changes], [("kept", "modified")]
        )
        self._call("restore_checkpoint", checkpoint=name)
        expect("a restored file", self._call("read_file", path="kept")["content"], self.word)

    def port(self) -> None:
        process = self._call("start_process", command=ECHO_SERVER)["process_id"]
        self._output(process, until="ready\n")
        port = int(self._call("expose_port", port=8000)["url"].rpartition(":")[2])
        with socket.create_connection(("127.0.0.1", port), PATIENCE) as connection:
            connection.sendall(self.word.encode())
            expect("an echo", connection.recv(99).decode(), self.word)
        self._call("stop_process", process_id=process)

    def timeout(self) -> None:
        result = self._call("run_command", command="sleep 999 & sleep 999", timeout_seconds=0.1)
        expect("why a command was killed", result.get("killed"), "timeout")

    def cancellation(self) -> None:
        self.client.cancel(self._begin_sleeping())
        wait_until(lambda: not self._runs(), "a cancelled command to end")

    def early_cancellation(self) -> None:
        """The call may or may not have been made. Either way, nothing of it may stay."""
        calls: list[tuple[str, Json]] = [
            ("run_command", {"command": "sleep 0.2"}),
            ("run_code", {"code": "1", "fresh": True}),
            ("write_file", {"path": "/tmp/cancelled", "content": "x" * 500000}),
        ]
        tool, arguments = self.chance.choice(calls)
        pending = self._begin(tool, **arguments)
        time.sleep(self.chance.random() / 50)
        if self.chance.random() < 0.5:
            self.client.cancel(pending)
        else:
            pending.connection.close()

    def kill(self) -> None:
        target = self.chance.choice(["$$", "$PPID; sleep 999"])
        expect(
            "a killed shell's code",
            self._call("run_command", command=f"kill -KILL {target}")["exit_code"],
            137,
        )

    def crash(self) -> None:
        result = self._call("run_code", code="import os; os.kill(os.getpid(), 9)")
        expect("whether a context's loss is told", result.get("state_lost"), True)

    def termination(self) -> None:
        pending = self._begin_sleeping()
        self._call("extend_sandbox", timeout_seconds=LIFETIME)
        listed = {
            it["sandbox_id"]: it["status"] for it in self.client.call("list_sandboxes")["sandboxes"]
        }
        expect("a sandbox's status", listed.get(self.own), "running")
        self._call("terminate_sandbox")
        with suppress(Refused):
            expect("why a command was killed", pending.data().get("killed"), "stopped")
        expect("a call on an ended sandbox", self._refusal("list_processes"), "sandbox_not_running")
        self._launch_own()

    def secret(self) -> None:
        """The mock accepts only the real key, which the sandbox does not have."""
        if self.is_offline:
            self.where = {}
        size = self.chance.randrange(200000)
        request = f"{HTTPS_CLIENT} {self.stage.mock_port} {size} ${SECRET} {self.word}"
        self._expect_output(request, f"200 {size}\n401 {size}\n")
        variables = self._call("run_command", command="env")["output"]
        expect(
            "whether a sandbox has the key", (SECRET in variables, KEY in variables), (True, False)
        )

    def on_image(self) -> None:
        """It has the image's files, and none that another sandbox has written over them."""
        self.where = {"sandbox_id": self._launch(template=ON_IMAGE)}
        self._expect_output(f"cat {image.MARK}", image.MARK_TEXT)
        self._call("write_file", path=f"{image.WRITABLE}/{self.word}", content=self.word)
        self._expect_output(f"cat {image.WRITABLE}/*", self.word)
        self._call("terminate_sandbox")

    def snapshot(self) -> None:
        """A launch from it has the files of that moment, whatever becomes of their source."""
        is_on_image = self.chance.random() < 0.5
        places = ["~/kept", "kept", *([f"{image.WRITABLE}/kept"] if is_on_image else [])]
        self.where = {"sandbox_id": self._launch(template=ON_IMAGE if is_on_image else None)}
        write = f"for file in {' '.join(places)}; do echo {{}} > $file; done"
        self._expect_output(write.format(self.word), "")
        expect("a snapshot", self._call("snapshot_sandbox", name=self.word)["snapshot"], self.word)
        for _ in range(2):
            self._expect_output(write.format("later"), "")
            self._call("terminate_sandbox")
            self.where = {"sandbox_id": self._launch(from_snapshot=self.word)}
            self._expect_output(f"cat {' '.join(places)}", f"{self.word}\n" * len(places))
        self._call("terminate_sandbox")
        self.stage.tideyard("images", "--remove", self.word)

    def pause(self) -> None:
        self.tenant.pause(self.word)

    def fork(self) -> None:
        self.tenant.fork(self.word)

    def template_from_snapshot(self) -> None:
        self.tenant.template_from_snapshot(self.word)

    def restart(self) -> None:
        self.tenant.restart(self.word)


# Each with whether it needs the client's own sandbox, and how often it is picked.
SCENES: list[tuple[Callable[[Actor], None], bool, float]] = [
    (Actor.command, False, 12),
    (Actor.flood, False, 2),
    (Actor.argv, True, 4),
    (Actor.conversation, False, 4),
    (Actor.files, False, 4),
    (Actor.transfer, True, 2),
    (Actor.python, True, 4),
    (Actor.checkpoint, True, 2),
    (Actor.port, True, 1),
    (Actor.timeout, False, 2),
    (Actor.cancellation, False, 3),
    (Actor.early_cancellation, False, 3),
    (Actor.kill, False, 2),
    (Actor.crash, True, 1),
    (Actor.termination, True, 2),
    (Actor.secret, False, 1),
    (Actor.on_image, True, 1),
    (Actor.snapshot, True, 0.5),
    (Actor.pause, True, 0.5),
    (Actor.fork, True, 0.3),
    (Actor.template_from_snapshot, True, 0.3),
    (Actor.restart, True, 0.2),
]
