"""A warning names the flag that helps, and never one that would not. Each is followed here."""

import re
import shlex
import socket

import pytest

from harness.client import warnings_of
from harness.host import require
from harness.repos import make_repository
from harness.wrap import complaint, evaluate, logged, wrapped

pytestmark = pytest.mark.only_as("user")
FLAG = re.compile(r"--(?:readable-root|writable-root|allow-host|sandbox-mode) (?:'[^']*'|[^\s,;]+)")


def flags_in(text):
    return [word for flag in FLAG.findall(text) for word in shlex.split(flag)]


def warnings(result):
    return "\n".join(it for it in result.err.splitlines() if it.startswith("tideyard: warning"))


def follow(host, command, *flags, **options):
    """Runs a command that fails, and again with what its warning names. Returns that."""
    first = host.inside(command, *flags, **options)
    named = flags_in(warnings(first))
    assert (first.code != 0, named != []) == (True, True), f"{command}: {first.err}"
    second = host.inside(command, *flags, *named, **options)
    assert warnings(second) == "", command
    second.ok()
    return named


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]


def test_a_path_gets_the_narrowest_flag_that_helps(host):
    data, notes = (
        host.write(host.elsewhere / "my data/a.csv", ""),
        host.write(host.home / "notes/a", ""),
    )
    out = host.mkdir(host.elsewhere / "out")
    host.symlink("linked", notes.parent)
    host.symlink(host.home / "shortcut", out)
    host.write(out / "old", "")
    host.mkdir("sub")
    for command, options, flag, path in [
        (["cat", data], {}, "readable", data),
        (["python3", "-c", f"open('{data}')"], {}, "readable", data),
        ("cd ~/notes", {}, "readable", notes.parent),
        ("cat ../../notes/a", {"cwd": "sub"}, "readable", notes),
        ("cat linked/a", {}, "readable", notes),
        ("cat ~/shortcut/old", {}, "readable", host.home / "shortcut/old"),
        (f"echo >{out}/new", {}, "writable", out),
        ("echo >~/notes/a", {}, "writable", notes),
        ("echo >$HOME/notes/new", {}, "writable", notes.parent),
        (f"touch {out}/old", {}, "writable", out / "old"),
        (f"mkdir -p {out}/a/b", {}, "writable", out),
    ]:
        assert follow(host, command, **options) == [f"--{flag}-root", str(path)], command
    assert follow(host, f"touch {out}/x", "--readable-root", out) == ["--writable-root", str(out)]
    assert follow(host, ["cat", data], "--isolation=landlock") == ["--readable-root", str(data)]
    assert flags_in(host.inside("touch x", "--sandbox-mode=read-only").err) == [
        "--sandbox-mode",
        "workspace-write",
    ]
    # With both streams in one pipe, only the command's words are known.
    merged = host.outside(f"{host.run_line(['cat', notes])} 2>&1")
    assert flags_in(merged.out) == ["--readable-root", str(notes)]


def test_a_commands_words_tell_a_write_from_a_read(host):
    """With both streams in one pipe, they are all that is known."""
    out, notes = host.mkdir(host.elsewhere / "out"), host.write(host.home / "notes", "")
    host.write("a", "")
    for command, flags in [
        (f"cp a {out}/", ["--writable-root", str(out)]),
        (f"true && touch {out}/a", ["--writable-root", str(out)]),
        (f"cp {notes} b", ["--readable-root", str(notes)]),
        # This write succeeds, in the sandbox's own home.
        ("echo >>~/notes; false", []),
    ]:
        assert flags_in(host.outside(f"{host.run_line(command)} 2>&1").out) == flags, command


def test_a_worktree_beside_the_workspace_needs_a_root_and_not_git_write(host):
    app = make_repository(host, host.home / "src/app")
    command = "git worktree add --detach ../other"
    assert "--git write" not in host.inside(command, cwd=app).err
    assert follow(host, command, cwd=app) == ["--writable-root", str(app.parent)]


def test_no_flag_is_named_that_would_not_help_or_would_open_credentials(host):
    names = ".ssh/id_ed25519 .aws/config .netrc .config/gh/hosts.yml"
    names += " .kaggle/kaggle.json Downloads/kaggle.json .cdsapirc .config/doctl/config.yaml"
    names += " other/.env other/tls.key other/a.hidden .config/pnpm/auth.ini"
    secrets = [host.plant(host.home / name).path for name in names.split()]
    secrets += [host.write(host.home / "other/closed", "", mode=0o600), host.home / ".config/gh"]
    host.symlink("harmless", secrets[0])
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind(str(host.elsewhere / "engine.sock"))
    host.plant("a.hidden")
    server = host.mcp("--hide", "*.hidden")
    for command in [
        *(
            f"ls {it}"
            for it in [*secrets, host.elsewhere / "engine.sock", host.elsewhere / "absent"]
        ),
        "cat harmless",
        f"touch {host.elsewhere}/absent/new",
        "touch /usr/new",
        "mkdir /new",
        "no-such-program",
        "echo >/dev/tcp/127.0.0.1/1",
        "cat a.hidden",
    ]:
        result = server.run(command)
        assert result["exit_code"] != 0, command
        assert not re.search("--(?!hide)", warnings_of(result)), command
    assert "hidden on purpose" in warnings_of(result)
    errors = [
        server.error("read_file", path=str(it)).message
        for it in (secrets[0], host.home / ".ssh/none")
    ]
    assert errors[0].split(": ")[-1] == errors[1].split(": ")[-1]
    assert "--" not in errors[0]


def test_a_program_of_the_hosts_gets_its_flag(host):
    tool = host.write(host.home / "kit/tools/frob", "#!/bin/sh\necho frobbed\n", mode=0o755)
    host.prepend_path(tool.parent)
    for command in ("frob", ["frob"], ["env", "frob"], ["sh", "-c", "frob"]):
        first = host.inside(command, "--no-toolchains")
        assert first.code == 127
        named = flags_in(first.err)
        flags = ["--no-toolchains", *named] if named else []
        assert named or "without --no-toolchains" in first.err
        assert host.inside(command, *flags).ok() == "frobbed"


def test_a_script_gets_the_flag_for_its_interpreter(host):
    shell = host.write(host.elsewhere / "shell", '#!/bin/sh\nexec sh "$@"\n', mode=0o755)
    host.write("script", f"#!{shell}\necho ran\n", mode=0o755)
    assert follow(host, "./script; exit") == ["--readable-root", str(shell)]
    assert flags_in(host.inside(["./script"]).err) == ["--readable-root", str(shell)]
    assert "--" not in host.inside(["no-such-program"]).err


def test_a_port_of_the_hosts_gets_its_flag(host, port):
    for command in (
        f"echo >/dev/tcp/127.0.0.1/{port}",
        ["python3", "-c", f"import socket; socket.create_connection(('localhost', {port}))"],
    ):
        assert follow(host, command) == ["--allow-host", f"localhost:{port}"]
    assert "in place of --no-network" in host.inside(command, "--no-network").err
    assert "--allow-host" not in host.inside(command, "--isolation=landlock").err


def test_the_tools_name_the_same_flags(host, port):
    data = host.write(host.elsewhere / "in/a.txt", "text")
    new = host.mkdir(host.elsewhere / "out") / "new"
    code = f"import socket; socket.create_connection(('localhost', {port})).close()"
    server = host.mcp()
    named = flags_in(server.error("read_file", path=str(data)).message)
    named += flags_in(server.error("write_file", path=str(new), content="x").message)
    assert flags_in(warnings_of(server.run(f"cat {data}"))) == named[:2]
    assert flags_in(warnings_of(server.call("run_code", code=f"open('{data}')"))) == named[:2]
    named += flags_in(warnings_of(server.call("run_code", code=code)))
    server = host.mcp(*named)
    server.call("write_file", path=str(new), content=server.output(f"cat {data}"))
    assert (new.read_text(), server.call("run_code", code=code)["error"]) == ("text", None)


def test_a_wrapped_server_gets_the_same_flags(host, port):
    key = host.plant(host.home / ".ssh/id_rsa")
    client = wrapped(host)
    complaint(client, f"open('{key.path}')")
    complaint(client, f"(_ for _ in ()).throw(OSError('connect ECONNREFUSED 127.0.0.1:{port}'))")
    logged(client, f"--allow-host localhost:{port}")
    assert "--readable-root" not in client.log
    connect = f"__import__('socket').create_connection(('127.0.0.1', {port})).close()"
    assert evaluate(wrapped(host, *flags_in(client.log)[-2:]), connect) is None


def test_a_sandbox_in_the_sandbox_gets_its_flag(host):
    require("bwrap")
    for command in ("unshare -Ur true", "bwrap --ro-bind / / true"):
        assert "--allow-nested" in warnings(host.inside(command))
        host.inside(command, "--allow-nested").ok()
    # That fails on the host too.
    assert warnings(host.inside("unshare -n true")) == ""


def test_sudo_is_told_where_root_can_be_had(host):
    assert "--allow-root gives" in warnings(host.inside("sudo true"))
