"""The variables that a command sees, and the ordinary facilities that programs count on."""

import pytest

from harness.host import python

pytestmark = pytest.mark.portable


def environment(host, *flags, **options):
    entries = host.inside(["env", "-0"], *flags, **options).ok().split("\0")
    return dict(entry.split("=", 1) for entry in entries if entry)


def test_variables_are_not_inherited_until_named(host):
    host.env |= {"API_TOKEN": "canary-1", "SSH_AUTH_SOCK": "canary-2", "HTTPS_PROXY": "canary-3"}
    assert "canary" not in str(environment(host))
    named = environment(host, "--env", "API_TOKEN")
    assert named["API_TOKEN"] == "canary-1"
    assert "SSH_AUTH_SOCK" not in named


@pytest.mark.as_root_too
def test_variables_cannot_be_recovered_from_other_processes(host):
    host.env["API_TOKEN"] = "canary-token"
    search = "cat /proc/[0-9]*/environ; true"
    assert "canary-token" not in host.inside(search).ok()
    assert "canary-token" not in host.mcp().output(search)
    assert "canary-token" in host.inside(search, "--env", "API_TOKEN").ok()


def test_terminal_and_time_zone_are_inherited(host):
    inherited = {"TERM": "vt100", "TZ": "UTC-3"}
    assert inherited.items() <= environment(host, env=inherited).items()


def test_locale_is_inherited_where_the_hosts_locales_are_inside(host):
    found = environment(host, env={"LANG": "de_DE.UTF-8", "LC_TIME": "C"})
    inherits = "host_programs" in host.backend.traits
    wanted = ("de_DE.UTF-8", "C") if inherits else ("C.UTF-8", None)
    assert (found["LANG"], found.get("LC_TIME")) == wanted


def test_env_sets_values(host):
    flags = ["--env", "A=1=2 3", "--env", "EMPTY=", "--env", "TZ=UTC", "--env", "LANG=C"]
    wanted = {"A": "1=2 3", "EMPTY": "", "TZ": "UTC", "LANG": "C"}
    assert wanted.items() <= environment(host, *flags).items()


@pytest.mark.requires("native")
def test_works_without_xdg_variables_or_path(host):
    host.env = {"HOME": str(host.home)}
    assert host.inside(["ls", "/dev/null"]).ok() == "/dev/null"


@pytest.mark.as_root_too
def test_multiprocessing_pool(host):
    source = "import multiprocessing; print(multiprocessing.Pool(2).map(abs, [-1, -2]))"
    assert host.inside(python(source)).ok() == "[1, 2]"


def test_asyncio_serves_and_connects_on_its_own_loopback(host):
    source = """
import asyncio

async def main():
    server = await asyncio.start_server(lambda _, writer: writer.write(b"hi\\n"), "localhost", 8000)
    reader, _ = await asyncio.open_connection("localhost", 8000)
    print((await reader.readline()).decode())

asyncio.run(main())
"""
    assert host.inside(python(source)).ok() == "hi"


@pytest.mark.parametrize("address", ["own.sock", "/tmp/own.sock", r"\0own"])
def test_own_unix_sockets_work(host, address):
    source = f"""
from socket import *
listener, client = socket(AF_UNIX), socket(AF_UNIX)
listener.bind("{address}")
listener.listen()
client.connect("{address}")
client.send(b"hi")
print(listener.accept()[0].recv(2).decode())
"""
    assert host.inside(python(source)).ok() == "hi"


@pytest.mark.as_root_too
def test_usual_devices_and_new_terminals_work(host):
    script = """set -e; echo > /dev/null; head -c 4 /dev/zero /dev/urandom /dev/random > /dev/null
        python3 -c 'import os; print(os.ttyname(os.openpty()[1]))'"""
    assert host.inside(script).ok().startswith("/dev/pts/")


@pytest.mark.needs("cc", "make")
@pytest.mark.as_root_too
def test_c_program_builds_and_runs(host):
    host.write("hello.c", '#include <stdio.h>\nint main(void) { puts("built"); }\n')
    assert host.inside("make -s hello && ./hello && cp hello /tmp && /tmp/hello").ok() == (
        "built\nbuilt"
    )
