"""`tideyard explain`, held against what real sandboxes can do."""

import json
import os
import shlex
import socket

import pytest

from harness.repos import make_repository

# Whether a command reads the host's file, and whether its write stays on the host.
EFFECTS = {
    "hidden": (False, False),
    "private": (False, False),
    "read-only": (True, False),
    "writable through git": (True, False),
    "watched": (True, False),
    "writable": (True, True),
}


def explain(host, *flags):
    return json.loads(host.tideyard("explain", "--json", *flags).ok())


def answer(host, path, *flags):
    [row] = explain(host, "--path", path, *flags)["files"]
    return row


def effects(host, path, *flags):
    before = host.path(path).read_bytes()
    script = 'cat "$0"; echo "[core] pager = planted" >> "$0"'
    result = host.inside(["sh", "-c", script, path], *flags)
    after = host.path(path).read_bytes()
    host.path(path).write_bytes(before)
    return result.stdout == before, b"planted" in after


def tree(host):
    return {path: path.lstat().st_mtime_ns for path in host.root.rglob("*")}


@pytest.fixture
def files(host):
    make_repository(host, host.workspace)
    plain = ["a.txt", ".mcp.json", ".git/hooks/pre-commit", host.home / ".ssh/key"]
    plain += [host.elsewhere / "data/b.txt", host.elsewhere / "c.txt"]
    return [
        *(host.plant(path).path for path in plain),
        host.path(".git/config"),
        host.symlink("out", host.elsewhere / "c.txt"),
        host.symlink(host.root / "in", host.workspace / "a.txt"),
    ]


@pytest.mark.as_root_too
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--sandbox-mode read-only",
        "--git read-only --readable-root {elsewhere}",
        "--git write --writable-root {elsewhere} --readable-root {elsewhere}/data",
        "--readable-root {home}",
    ],
)
def test_answers_are_what_a_sandbox_finds(host, files, flags):
    flags = flags.format(elsewhere=host.elsewhere, home=host.home).split()
    rows = explain(host, *flags, *(f"--path={path}" for path in files))["files"]
    said = {path: EFFECTS[row["value"]] for path, row in zip(files, rows, strict=True)}
    assert said == {path: effects(host, path, *flags) for path in files}


@pytest.mark.parametrize("flags", [[], ["--sandbox-mode", "read-only"]], ids=len)
def test_each_suggested_flag_does_what_is_said(host, files, flags):
    tried = 0
    for path in files:
        for change in answer(host, path, *flags).get("changes", []):
            changed = [*([] if change["replaces"] else flags), *shlex.split(change["flag"])]
            assert effects(host, path, *changed) == EFFECTS[change["value"]], (path, change)
            tried += 1
    assert tried >= 10


def test_kinds_of_path(host, files):
    host.symlink("dangling", host.elsewhere / "missing/file")
    expected = {
        "new/file": "writable",
        "../project/./a.txt": "writable",
        "~/.ssh/key": "private",
        ".git/objects": "writable",
        "/etc/passwd": "private",
        "/bin/sh": "read-only",
        "/var/lib": "hidden",
        ".git/config": "writable through git",
        ".git/hooks/pre-rebase": "read-only",
        ".vscode/tasks.json": "watched",
    }
    assert {path: answer(host, path)["value"] for path in expected} == expected
    assert answer(host, "dangling", "--readable-root", host.elsewhere)["value"] == "read-only"
    host.symlink("loop", "loop")
    result = host.tideyard("explain", "--path", "loop")
    assert (result.code, "--path loop: too many levels" in result.err.lower()) == (2, True)


def test_own_files_are_guarded_before_they_exist(host):
    flags = ["--writable-root", host.home, "--audit-log", "log"]
    paths = ["~/.local/share/tideyard/x", "~/.config/tideyard/config.toml", "log"]
    before = [answer(host, path, *flags) for path in paths]
    assert [row["value"] for row in before] == ["hidden", "read-only", "read-only"]
    host.inside("true", *flags).ok()
    assert [answer(host, path, *flags)["value"] for path in paths] == [
        row["value"] for row in before
    ]


def test_names_that_are_not_text(host):
    odd = host.mkdir(host.elsewhere / os.fsdecode(b"a\xff\x1b[2J'\n"))
    for flags in [["--workspace", odd], ["--path", odd]]:
        text = host.tideyard("explain", *flags).ok()
        assert "a\\xff\\u{1b}[2J'\\n" in text
        assert "\x1b" not in text
        assert any("a\\xff\x1b" in row["name"] for row in explain(host, *flags)["files"])
    host.write(odd / "file", "found")
    flag = answer(host, odd)["changes"][0]["flag"]
    line = f"{host.binary} run {flag} -- sh -c 'cat {host.elsewhere}/*/file'"
    assert host.outside(["bash", "-c", line]).ok() == "found"


def test_origins_and_no_values(host):
    settings = f'memory = "1G"\nreadable-root = "{host.elsewhere}"\nenv = "A=secret-a"\n'
    config = host.config(host.root / "c.toml", settings + '[templates.t]\nallow-host = "a.test"')
    flags = ["--config", config, "--template", "t", "--cpus", "1", "--env", "B=secret-b"]
    report = explain(host, *flags)
    origins = {row["name"]: row["origin"] for rows in report.values() for row in rows}
    expected = {
        "memory": f"--memory in {config}",
        "cpus": "--cpus",
        "max-processes": "default",
        "a.test": "--allow-host in template t",
        str(host.elsewhere): f"--readable-root in {config}",
        str(host.home): "the sandbox's own home",
        "A": f"--env in {config}",
        "B": "--env",
        "LANG": "your environment",
    }
    assert {name: origins[name] for name in expected} == expected
    assert "secret-" not in json.dumps(report) + host.tideyard("explain", *flags).ok()


@pytest.mark.parametrize(
    ("flags", "name", "value", "change"),
    [
        ("", "a.test", "denied", "--allow-host a.test"),
        ("--allow-host *.a.test", "b.a.test", "allowed on 80, 443", None),
        ("--allow-host *.a.test", "b.a.test:22", "denied", "--allow-host b.a.test:22"),
        ("--network", "a.test", "allowed on any port", None),
        ("--network", "localhost:81", "denied", "--allow-host localhost:81"),
        ("--isolation landlock", "a.test", "denied", None),
    ],
)
def test_hosts(host, flags, name, value, change):
    [row] = explain(host, *flags.split(), "--host", name)["network"]
    changes = [it["flag"] for it in row.get("changes", [])]
    assert (row["value"], changes) == (value, [change] if change else [])


@pytest.mark.parametrize("flags", [[], ["--ask"]])
def test_host_that_request_rules_bind_gets_another_rule(host, flags):
    flags = [*flags, "--allow-request", "GET *.a.test/v1/**", "--host", "api.a.test:8443"]
    [row] = explain(host, *flags)["network"]
    [change] = row["changes"]
    assert (row["value"], change["flag"]) == ("denied", "--allow-request 'GET api.a.test:8443/**'")
    [row] = explain(host, *flags, *shlex.split(change["flag"]))["network"]
    assert row["value"] == change["value"]


@pytest.mark.parametrize("name", ["native", "docker", "podman", "kubernetes", "e2b", "modal"])
def test_nothing_is_started_or_written(host, files, name):
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind(host.env["DOCKER_HOST"].removeprefix("unix://"))
        os.chmod(engine.getsockname(), 0o777)
        engine.listen()
        engine.setblocking(False)
        host.env["CONTAINER_HOST"] = host.env["DOCKER_HOST"]
        before = tree(host)
        flags = ["--backend", name, "--checkpoint", "--audit-log", "log", "--package", "six"]
        assert explain(host, *flags)["settings"][0]["value"] == name
        expected = "writable" if name in ("native", "docker", "podman") else "copied"
        assert answer(host, "a.txt", *flags)["value"] == expected
        assert tree(host) == before
        with pytest.raises(BlockingIOError):
            engine.accept()


@pytest.mark.parametrize(
    "flags",
    [
        "--workspace ~",
        "--readable-root missing",
        "--warm 1",
        "--runtime runsc",
        "--network --no-network",
        "--isolation landlock --network",
        "--audit-log /usr/log",
        "--template none",
        "--allow-host a.test",
    ],
)
@pytest.mark.only_as("user")
def test_refusals_are_those_of_run(host, flags):
    host.env["HTTPS_PROXY"] = "socks5://127.0.0.1:1"
    explained = host.tideyard("explain", *flags.split())
    ran = host.tideyard("run", *flags.split(), "--", "true")
    assert (explained.code, ran.code, explained.err) == (2, 125, ran.err)


@pytest.mark.only_as("user")
def test_config_file_is_blamed_only_for_what_it_holds(host):
    file = host.elsewhere / "tideyard.toml"
    for text, flags, is_blamed in [
        ('readable-root = ["/missing"]', [], True),
        ("no-network = true", ["--readable-root", "/missing"], False),
    ]:
        file.write_text(text)
        result = host.tideyard("explain", "--config", file, *flags)
        assert "/missing" in result.err
        assert (f"may be from {file}" in result.err) == is_blamed
