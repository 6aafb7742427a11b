"""`tideyard serve` is killed at random moments under load. `KILLS=50` sets how often."""

import contextlib
import itertools
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from e2b import Sandbox, Secret, Volume

from harness.e2b import E2bServer, listed, out, stored_files
from harness.observe import Sleeper, wait_until

pytestmark = pytest.mark.only_as("user")
KILLS = int(os.environ.get("KILLS", "3"))
CLIENTS = 4
LARGE = 2 << 20


class Ledger:
    """What the server has acknowledged, and the one change that it may or may not have made."""

    def __init__(self):
        self.values, self.unsure, self.count = {}, None, 0

    @contextlib.contextmanager
    def change(self, name, value):
        self.unsure = name, value
        yield
        self.values[name], self.unsure, self.count = value, None, self.count + 1

    def check(self, read):
        if self.unsure and self.unsure[0] in self.values:
            name, value = self.unsure
            if read(name) == value:
                self.values[name] = value
        self.unsure = None
        assert [name for name, value in self.values.items() if read(name) != value] == []


class Client:
    """Has one sandbox for good, and makes and kills others."""

    def __init__(self, name, sleeper, volume):
        self.name, self.sleeper, self.volume = name, sleeper, volume
        self.sandbox = Sandbox.create(timeout=3600, retries=0)
        self.ledger, self.numbers = Ledger(), itertools.count()
        self.made, self.killed = [], set()
        Secret.create(name, "value")

    def step(self):
        sandbox, change, text = self.sandbox, self.ledger.change, str(next(self.numbers))
        path = f"{random.choice(['/home/user', '/tmp', '/workspace'])}/{random.randrange(3)}"
        match random.randrange(9):
            case 0 | 1:
                with change(path, text):
                    sandbox.files.write(path, text)
            case 2:
                with change("/tmp/large", large := text.ljust(8) * (LARGE // 8)):
                    sandbox.files.write("/tmp/large", large)
            case 3:
                with change(path, text):
                    out(sandbox, f"printf {text} > {path}.new && mv {path}.new {path}")
            case 4:
                with change("volume", text):
                    self.volume.write_file(f"/{self.name}", text, force=True)
            case 5:
                with change("secret", text):
                    Secret.update(self.name, "value", {"text": text}, retries=0)
            case 6:
                sandbox.commands.run(str(self.sleeper), background=True).disconnect()
                sandbox.pause(mode=random.choice(["full", "filesystem"]))
                sandbox.connect()
            case _ if len(self.made) < 2:
                self.made.append(Sandbox.create(timeout=3600, retries=0))
            case _:
                other = self.made.pop(0)
                assert other.kill()
                self.killed.add(other.sandbox_id)

    def work(self, is_killed):
        try:
            while not is_killed.is_set():
                self.step()
        except Exception:
            if not is_killed.is_set():
                raise

    def read(self, name):
        if name == "secret":
            return Secret.get_info(self.name).metadata["text"]
        if name == "volume":
            return self.volume.read_file(f"/{self.name}")
        return self.sandbox.files.read(name)

    def check(self):
        for sandbox in self.sandbox, *self.made:
            assert sandbox.connect().is_running()
        self.ledger.check(self.read)


def users_of(directory):
    """The processes that have a mount from `directory`, or that were started with it as HOME."""
    found = []
    for pid in filter(str.isdigit, os.listdir("/proc")):
        for name in "mountinfo", "environ":
            with contextlib.suppress(OSError):
                if (
                    f"/{directory.parent.name}/{directory.name}".encode()
                    in Path("/proc", pid, name).read_bytes()
                ):
                    found.append(pid)
    return found


@pytest.mark.timeout(180 + 20 * KILLS)
def test_server_is_killed_under_load(host):
    api, sleeper = E2bServer(host), Sleeper()
    volume = Volume.create("shared")
    clients = [Client(f"c{number}", sleeper, volume) for number in range(CLIENTS)]
    for _ in range(KILLS):
        assert len(set(users_of(host.home))) > CLIENTS
        is_killed = threading.Event()
        with ThreadPoolExecutor(CLIENTS) as pool:
            work = [pool.submit(client.work, is_killed) for client in clients]
            time.sleep(random.uniform(0.05, 0.6))
            is_killed.set()
            api.process.kill()
        for it in work:
            it.result()
        wait_until(lambda: not users_of(host.home), "every process and mount to go", pause=0.1)
        assert not sleeper.pids()

        api = api.restart()
        found = set(listed())
        wait_until(lambda found=found: stored_files(host) == found, "files without a record to go")
        for client in clients:
            assert not found & client.killed
            client.check()
            found -= {it.sandbox_id for it in [client.sandbox, *client.made]}
        # Those whose creation or kill was cut short.
        assert len(found) <= CLIENTS
        assert all(Sandbox.connect(id).kill() for id in found)
    assert not list(host.home.glob(".local/share/tideyard/volumes/*/staging-*/*"))
    print(f"{KILLS} kills, {sum(it.ledger.count for it in clients)} acknowledged writes")
