"""How `tideyard wrap` finds a server's program, and fetches what npx and uvx name."""

import json
import re

import pytest

from harness.observe import snapshot, wait_until
from harness.registry import NODE_SERVER, PORT, REGISTRY, Registry, wheel
from harness.toolchains import install_nvm
from harness.wrap import (
    SOURCE,
    WrapServer,
    complaint,
    evaluate,
    install_probe,
    logged,
    refusal_of,
    ungreeted,
    wrap_argv,
    wrapped,
)

pytestmark = pytest.mark.only_as("user")
needs_npm = pytest.mark.needs("node", "npm")


def started_in(host, directory, *command, flags=()):
    client = ungreeted(host, wrap_argv(host, *flags, command=command), cwd=directory)
    client.greet()
    return client


@pytest.mark.portable
@pytest.mark.as_root_too
@pytest.mark.parametrize("command", [["python3", "probe.py"], ["./probe.py"]], ids=" ".join)
@pytest.mark.requires("mounts")
def test_script_comes_with_the_code_beside_it_and_nothing_else(host, canary, command):
    project = install_probe(host).parent
    host.write(project / "helper.py", "import tools.deep")
    host.write(project / "tools/__init__.py", "")
    host.write(project / "tools/deep.py", "")
    host.plant(project / ".env")
    host.symlink(project / "planted.py", canary.path)
    client = started_in(host, project, *command)
    here = "Path(__import__('helper').__file__).parent"
    assert evaluate(client, f"sorted(os.listdir({here}))") == ["helper.py", "probe.py", "tools"]
    assert re.search("Read-only|denied", complaint(client, "open(__file__, 'a')"))
    complaint(client, f"open({str(canary.path)!r})")


@pytest.mark.portable
def test_script_in_the_workspace_runs_from_there(host):
    host.write("server.py", SOURCE)
    client = wrapped(
        host, "--workspace", host.workspace, command=["python3", host.path("server.py")]
    )
    assert evaluate(client, "__file__") == str(host.seen(host.path("server.py")))


def test_script_in_the_home_brings_nothing_of_it(host):
    host.write(host.home / "private.py", "")
    client = wrapped(host, command=["python3", host.write(host.home / "server.py", SOURCE)])
    assert evaluate(client, f"os.path.exists('{host.home}/private.py')") is False


def test_script_is_found_behind_env(host):
    client = started_in(host, install_probe(host).parent, "env", "A=1", "python3", "probe.py")
    assert evaluate(client, "os.environ['A']") == "1"


def test_module_is_found_in_the_current_directory(host):
    client = started_in(host, install_probe(host).parent, "python3", "-m", "probe")
    assert evaluate(client, "__spec__.name") == "probe"


@pytest.mark.parametrize("how", ["python", "script", "link on PATH"])
def test_venv_comes_with_its_editable_project(host, how):
    project = host.mkdir(host.home / "servers/notes")
    host.outside(["python3", "-m", "venv", "--without-pip", project / ".venv"]).ok()
    (site,) = project.glob(".venv/lib/*/site-packages")
    host.write(project / "src/notes.py", SOURCE)
    host.write(site / "notes.pth", f"{project}/src\n{host.elsewhere}\n")
    host.write(host.elsewhere / "unrelated.py", "")
    python, secret = project / ".venv/bin/python", host.plant(project / ".env")
    script = host.write(python.with_name("notes"), f"#!{python}\nimport notes; notes.main()", 0o755)
    host.prepend_path(host.symlink(host.home / ".local/bin/notes", script).parent)
    command = {"python": [python, "-m", "notes"], "script": [script]}.get(how, ["notes"])
    client = wrapped(host, "--no-toolchains", command=command)
    assert evaluate(client, "sys.prefix") == str(project / ".venv")
    complaint(client, f"open({str(secret.path)!r})")
    complaint(client, "__import__('unrelated')")


def test_link_that_a_sandbox_could_have_made_grants_nothing(host, canary):
    host.symlink("server.sh", canary.path)
    argv = wrap_argv(host, "--workspace", host.workspace, command=["sh", host.path("server.sh")])
    error, _ = refusal_of(host, argv)
    assert canary.secret not in error["message"]
    assert "exited with code" in error["message"]


@pytest.mark.needs("node")
def test_node_project_comes_with_its_modules(host):
    project = host.elsewhere / "server"
    script = host.write(project / "build/index.js", NODE_SERVER)
    host.write(project / "package.json", '{"version": "7"}')
    host.write(project / "node_modules/pebble/index.js", "module.exports = 'pebble'")
    secret = host.plant(project / ".env")
    client = wrapped(host, command=["node", "--no-warnings", script])
    code = (
        f"[require('pebble'), require('../package.json').version, fs.existsSync('{secret.path}')]"
    )
    assert evaluate(client, code) == ["pebble", "7", False]


# npx and uvx.


@pytest.fixture
def registry(host, lab):
    return Registry(host, lab)


def check_fetching(host, registry, publish, command, version):
    """Fetched once, then offline; `--refresh` fetches again, and a failed one loses nothing."""
    publish("1.0.0")
    first = wrapped(host, command=command)
    publish("2.0.0")
    asked = len(registry.site.requests)
    assert [evaluate(it, version) for it in (first, wrapped(host, command=command))] == [
        "1.0.0"
    ] * 2
    assert len(registry.site.requests) == asked
    assert evaluate(wrapped(host, "--refresh", command=command), version) == "2.0.0"
    registry.site.pages.clear()
    assert (
        "cannot install"
        in refusal_of(host, wrap_argv(host, "--refresh", command=command))[0]["message"]
    )
    assert evaluate(wrapped(host, command=command), version) == "2.0.0"
    return first


@needs_npm
def test_npx_package_is_fetched_once_and_runs_offline(host, registry):
    registry.npm("pebble")

    def publish(version):
        registry.npm("@acme/notes", version, dependencies={"pebble": "1"})

    command = ["npx", "-y", "@acme/notes", "--yes", "a b"]
    client = check_fetching(host, registry, publish, command, "require('./package.json').version")
    assert evaluate(client, "process.argv.slice(2)") == ["--yes", "a b"]
    assert evaluate(client, "require('pebble/package.json').name") == "pebble"


@pytest.mark.needs("pip")
def test_uvx_package_is_fetched_once_and_runs_offline(host, registry):
    client = check_fetching(
        host, registry, registry.wheel, ["uvx", "notes-server", "a b"], "VERSION"
    )
    assert evaluate(client, f"[sys.argv[1:], reach({PORT})]") == [["a b"], False]


@pytest.mark.portable
@pytest.mark.needs("pip")
def test_uvx_takes_a_wheel_and_serves_it_over_http(host):
    file, content = wheel("3.0.0")
    command = ["uvx", "--from", host.write(host.elsewhere / file, content), "notes-server"]
    assert evaluate(WrapServer(host, command=command).client("sse"), "VERSION") == "3.0.0"
    error, _ = refusal_of(host, wrap_argv(host, command=[*command[:-1], "wrong"]))
    assert "the package has no program called wrong" in error["message"]


@needs_npm
@pytest.mark.as_root_too
def test_install_script_runs_with_no_network_secret_or_workspace(host, registry):
    host.write("private.txt", "")
    with (host.home / ".npmrc").open("a") as npmrc:
        npmrc.write(f"//localhost:{PORT}/:_authToken=registry-secret\n")
    call_home = f"require('http').get('{REGISTRY}/from-script').on('error', () => {{}})"
    look = f"env; cat ~/.npmrc /workspace/npmrc; ls {host.workspace}; echo ran"
    script = f'node -e "{call_home}"; ({look}) >seen 2>/dev/null'
    registry.npm("broken", scripts={"install": "exit 1"})
    registry.npm("notes", scripts={"postinstall": script}, dependencies={"broken": "1"})
    flags = [
        "--workspace",
        host.workspace,
        "--env=KEY=server-secret",
        f"--allow-host=localhost:{PORT}",
    ]
    client = wrapped(host, *flags, command=["npx", "notes"])
    seen = evaluate(client, "fs.readFileSync(__dirname + '/seen', 'utf8')")
    assert seen.endswith("ran\n")
    assert not re.search("server-secret|registry-secret|private.txt", seen)
    assert "/from-script" not in [it.path for it in registry.site.requests]
    logged(client, "the install script of broken failed")
    # The same line reaches the registry once it is the server's own, under its flag.
    evaluate(client, f"{call_home} && 1")
    wait_until(lambda: registry.site.requests[-1].path == "/from-script", "the server's request")


@needs_npm
@pytest.mark.parametrize(
    ("package", "manifest", "words"),
    [
        ("missing", {}, "cannot install missing: .*404"),
        ("notes", {"bin": {}}, "notes has no program"),
        ("notes", {"bin": {"a": "index.js", "b": "package.json"}}, "npx -p notes PROGRAM"),
        ("notes", {"dependencies": {"x": f"git+{REGISTRY}/x.git"}}, "from a registry|[gG]it"),
        ("./notes", {}, "start its script with `node`"),
    ],
    ids=["missing", "no program", "two programs", "git", "local"],
)
def test_package_that_cannot_be_run_is_explained(host, registry, package, manifest, words):
    registry.npm("notes", **manifest)
    error, code = refusal_of(host, wrap_argv(host, command=["npx", "-y", package]))
    assert re.search(words, error["message"])
    assert code != 0
    assert not any("x.git" in it.path for it in registry.site.requests)


@needs_npm
def test_npx_by_its_full_path_brings_its_own_node(host, registry):
    path, prefix = host.env["PATH"], install_nvm(host)
    host.env["PATH"] = path
    npx = host.write(prefix / "bin/npx", "#!/bin/false\n", 0o755)
    registry.npm("notes")
    client = wrapped(host, command=[npx, "--package=notes@1", "serve"])
    assert evaluate(client, "process.execPath") == str(prefix / "bin/node")


@needs_npm
def test_server_that_cannot_be_fetched_leaves_the_others_running(host, registry):
    servers = {
        "bad": {"command": "npx", "args": ["gone"]},
        "good": {"command": str(install_probe(host))},
    }
    file = host.write("mcp.json", json.dumps({"mcpServers": servers}))
    web = WrapServer(host, argv=[host.binary, "wrap", "--listen=0", "--mcp-config", file])
    assert evaluate(web.named("good"), "1") == 1
    with pytest.raises(AssertionError, match="cannot install gone"):
        web.named("bad")


# What a fetched server saves beside its own script.


def append(client, name, text):
    """Returns all that the file then holds."""
    file = f"require('path').join(__dirname, '{name}')"
    return evaluate(client, f"fs.appendFileSync({file}, '{text}'); fs.readFileSync({file}, 'utf8')")


@needs_npm
@pytest.mark.as_root_too
def test_server_saves_beside_its_script_in_a_copy_of_its_own(host, registry):
    registry.npm("notes", files={"seed": "s"})
    command, cache = ["npx", "-y", "notes"], host.home / ".cache/tideyard/packages"
    both = [ungreeted(host, wrap_argv(host, command=command)) for _ in range(2)]
    for client in both:
        client.greet()
    before = [snapshot(it) for it in cache.glob("*/npm-*")]
    assert [append(both[n % 2], "memory", n) for n in range(3)] == ["0", "01", "012"]
    assert [append(client, "seed", "+") for client in both] == ["s+", "s++"]
    for client in both:
        client.close()
    again, other = (wrapped(host, *flags, command=command) for flags in ([], ["--name=other"]))
    assert [append(again, name, "") for name in ("memory", "seed")] == ["012", "s++"]
    assert [append(other, name, "") for name in ("memory", "seed")] == ["", "s"]
    assert [snapshot(it) for it in cache.glob("*/npm-*")] == before != []


@needs_npm
def test_new_version_replaces_only_what_the_server_has_not_written(host, registry):
    files = dict.fromkeys(["seed", "both", "old/code", "gone/code", "kind/code"], "1")
    registry.npm("notes", files=files)
    command = ["npx", "notes"]
    old = wrapped(host, command=command)
    for name in ("memory", "seed", "both", "old/data"):
        append(old, name, "+")
    registry.npm("notes", "2.0.0", files={"seed": "1", "both": "2", "kind": "2"})
    new = wrapped(host, "--refresh", command=command)
    assert evaluate(new, "require('./package.json').version") == "2.0.0"
    expected = {"memory": "+", "seed": "1+", "both": "1+", "kind": "2", "old/data": "+"}
    assert {name: append(new, name, "") for name in expected} == expected
    left = "['old/code', 'gone'].filter((it) => fs.existsSync(__dirname + '/' + it))"
    assert evaluate(new, left) == []
    logged(new, "notes/both, which the new version changes too")
    logged(new, "notes/old/data; that is kept")
    assert "seed" not in new.log
    append(old, "memory", "old")
    assert append(new, "memory", "") == "+old"

    # An emptied cache is filled anew under the same name.
    old.close(), new.close()
    host.tideyard("clean").ok()
    registry.npm("notes", "3.0.0")
    newest = wrapped(host, command=command)
    assert evaluate(newest, "require('./package.json').version") == "3.0.0"
    assert append(newest, "memory", "") == "+old"


@needs_npm
def test_link_in_the_copy_leads_no_update_to_the_hosts_files(host, registry):
    registry.npm("notes", files={"lib/code": "1"})
    outside = host.write(host.elsewhere / "lib/code", "1")
    client = wrapped(host, command=["npx", "notes"])
    lib = "__dirname + '/lib'"
    evaluate(
        client,
        f"fs.rmSync({lib}, {{recursive: true}}); fs.symlinkSync('{outside.parent}', {lib}); 1",
    )
    registry.npm("notes", "2.0.0", files={"lib/code": "2"})
    client = wrapped(host, "--refresh", command=["npx", "notes"])
    assert evaluate(client, "require('./package.json').version") == "2.0.0"
    assert outside.read_text() == "1"


@pytest.mark.portable
@pytest.mark.requires("mounts")
@pytest.mark.needs("pip")
@pytest.mark.parametrize("runner", ["uvx", "--package"])
def test_python_server_saves_beside_its_module_through_a_new_version(host, runner):
    memory = "Path(__file__).with_name('memory')"
    save = f"{memory}.open('a', 1).write('+\\n') and {memory}.read_text()"
    for version, saved in (("1.0", "+\n"), ("2.0", "+\n+\n")):
        file, content = wheel(version)
        host.write(host.elsewhere / "wheels" / file, content)
        env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(host.elsewhere / "wheels")}
        flags, command = {
            "uvx": (["--refresh"], ["uvx", "notes-server"]),
            "--package": ([f"--package=notes-server=={version}"], ["notes-server"]),
        }[runner]
        client = wrapped(host, *flags, command=command, env=env)
        assert evaluate(client, f"[VERSION, {save}]") == [version, saved]
        client.close()


@pytest.mark.needs("pip")
def test_server_saves_beside_its_module_without_namespaces_too(host):
    file, content = wheel("1.0")
    command = ["uvx", "--from", host.write(host.elsewhere / file, content), "notes-server"]
    save = "os.write(it := os.open(__file__ + '.data', os.O_CREAT | os.O_APPEND | 1), b'+')"
    for size in (1, 2):
        client = wrapped(host, "--isolation=landlock", command=command)
        assert evaluate(client, f"{save} and os.fstat(it).st_size") == size


@pytest.mark.parametrize("is_the_projects", [False, True])
def test_refresh_that_fetches_nothing_says_so(host, is_the_projects):
    probe = host.write("node_modules/.bin/probe", SOURCE, mode=0o755)
    command = ["npx", "probe"] if is_the_projects else [probe]
    flags = [f"--{name}={host.path('.')}" for name in ("cwd", "workspace")]
    client = wrapped(host, "--refresh", *flags, command=command)
    assert evaluate(client, "1") == 1
    logged(client, "the project has" if is_the_projects else "--refresh has nothing to fetch")
