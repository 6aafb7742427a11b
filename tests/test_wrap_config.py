"""`tideyard wrap --mcp-config` and `--print-config`."""

import json

import pytest

from harness.observe import snapshot
from harness.wrap import WrapServer, begin, complaint, evaluate, install_probe

pytestmark = pytest.mark.only_as("user")


def probe(host, *arguments, **keys):
    return {"command": "python3", "args": [str(install_probe(host)), *arguments], **keys}


def save(host, servers, path=None, key="mcpServers"):
    return host.write(path or host.root / "mcp.json", json.dumps({key: servers}))


def start(host, file, *flags, **options):
    return host.connect([host.binary, "wrap", "--mcp-config", file, *flags], **options)


def serve(host, file, *flags):
    return WrapServer(host, argv=[host.binary, "wrap", "--listen=0", "--mcp-config", file, *flags])


def printed(host, file, *flags, **options):
    result = host.tideyard("wrap", "--mcp-config", file, "--print-config", *flags, **options)
    return json.loads(result.ok()), result.err


def run_printed(host, entry):
    """Starts an entry as a client would."""
    return host.connect([entry["command"], *entry["args"]], env=entry["env"])


def test_each_server_gets_the_flags_and_its_own_grants_alone(host, lab, canary):
    site = lab.site("api.example.test")
    grants = {"allow-host": ["api.example.test"], "readable_root": [str(canary.path)]}
    trusted = probe(host, env={"TOKEN": "hunter22"}, sandbox=grants)
    file = save(host, {"a": probe(host), "my b": trusted, "c": probe(host)}, "mcp.json")
    web = serve(host, file, "--env=SHARED=1", "--workspace", host.workspace)
    fetch = "__import__('urllib.request').request.urlopen('http://api.example.test/').status"
    read, notes = f"open({str(canary.path)!r}).read()", "(Path.home() / 'notes')"
    variables = "[os.environ.get(it) for it in ('SHARED', 'TOKEN')]"
    for client in (web.named("a"), web.named("c")):
        assert evaluate(client, variables) == ["1", None]
        complaint(client, fetch)
        complaint(client, read)
        assert "hunter22" not in str(begin(client, "open('mcp.json').read()").result())
        complaint(client, "open('mcp.json', 'w')")
        evaluate(client, f"{notes}.touch(exist_ok=False)")
    assert not site.requests
    client = web.named("my b")
    assert evaluate(client, f"[{variables}, {fetch}, {read}]") == [
        ["1", "hunter22"],
        200,
        canary.secret,
    ]
    assert web.fetch("POST", "/mcp", {}).status == 404


def test_server_of_a_file_has_the_sse_transport_under_its_name(host):
    web = serve(host, save(host, {"//": "a comment", "a@1": probe(host)}))
    stream = web.send("GET", "/a@1/sse").getresponse()
    assert b"data: /a%401/message?sessionId=" in stream.readline() + stream.readline()


@pytest.mark.parametrize(
    "form",
    [
        '{{"mcpServers": {0}}}',
        '\ufeff// mine\r\n{{\r\n"servers": {0}, /* VS Code */ "inputs": [],\r\n}}\r\n',
        '{{"editor.fontSize": 12, "mcp": {{"servers": {0}}}}}',
    ],
    ids=["claude", "vscode", "settings"],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_files_are_read_as_people_save_them(host, form, encoding):
    servers = f"""{{"a": {{"type": "stdio", "command": "python3", // the one on PATH
        "args": ["{install_probe(host)}", "http://x/* y */", 3.10, "$HOME", "${{HOME}}",],
        "env": {{"PORT": 80, "DEBUG": true, "UNSET": null}}, "autoApprove": [],}},}}"""
    text = form.format(servers).removeprefix("\ufeff" * (encoding == "utf-16"))
    client = start(host, host.write("mcp.json", text.encode(encoding)))
    assert evaluate(client, "sys.argv[1:]") == ["http://x/* y */", "3.10", "$HOME", "${HOME}"]
    code = "[os.environ.get(it) for it in ('PORT', 'DEBUG', 'UNSET')]"
    assert evaluate(client, code) == ["80", "true", None]


def test_editors_variables_and_env_file_are_filled_in(host):
    host.write(".env", "# keys\nexport A='from file'\rB=loses\r\n")
    env = {"B": "${env:MINE}"}
    entry = probe(host, "${workspaceFolder}/x", env=env, envFile="${workspaceFolder}/.env")
    file = save(host, {"a": entry}, ".vscode/mcp.json", "servers")
    client = start(host, file, env={"MINE": "mine"})
    code = "[sys.argv[1], os.environ['A'], os.environ['B']]"
    assert evaluate(client, code) == [f"{host.workspace}/x", "from file", "mine"]


def test_claude_codes_variables_are_filled_in_in_its_own_file_alone(host):
    words = ["${MINE}", "${MINE:-no}", "${GONE:-yes}"]
    for name, expected in {".mcp.json": ["mine", "mine", "yes"], "other.json": words}.items():
        client = start(host, save(host, {"a": probe(host, *words)}, name), env={"MINE": "mine"})
        assert evaluate(client, "sys.argv[1:]") == expected


def test_sandbox_at_the_top_is_warned_of_and_keys_are_printed_as_flags(host):
    entry = probe(host, sandbox={"apt_packages": ["jq"], "backend": "docker"})
    file = host.write("mcp.json", json.dumps({"mcpServers": {"a": entry}, "sandbox": {}}))
    document, log = printed(host, file)
    assert "--apt-package jq" in " ".join(document["mcpServers"]["a"]["args"])
    assert "put it into each server" in log


def test_entry_may_be_one_line_with_a_directory_and_its_own_tools(host):
    install_probe(host)
    sandbox = {"allow-tool": ["eval"], "readable-root": "elsewhere"}
    entry = {"command": "python3 probe.py", "cwd": "elsewhere/server", "sandbox": sandbox}
    client = start(host, save(host, {"a": entry}))
    assert list(client.tools) == ["eval"]
    assert evaluate(client, "[os.getcwd(), sys.argv]") == [f"{host.elsewhere}/server", ["probe.py"]]


def test_remote_and_disabled_entries_are_reported_and_left_out(host):
    servers = {"far": {"url": "https://x.test/mcp"}, "off": probe(host, disabled=True)}
    file = save(host, servers | {"near": probe(host)})
    client = start(host, file)
    assert evaluate(client, "1") == 1
    assert "far: it has a `url`, so it runs elsewhere and is not sandboxed" in client.log
    document, log = printed(host, file)
    assert document["mcpServers"]["far"] == servers["far"]
    assert "not sandboxed" in log


@pytest.mark.parametrize(
    ("text", "flags", "words"),
    [
        ("", [], "the file is empty"),
        ('{\n"mcpServers": {"a" {}}}', [], "mcp.json:2: not valid JSON"),
        ("```json\n{}\n```", [], "remove the ``` lines"),
        ('{"mcpservers": {}}', [], "did you mean `mcpServers`"),
        ('{"command": "x", "args": []}', [], "one server with no name"),
        ('{"a": {"command": "x"}, "b": {"comand": "x"}}', ["--server=b"], "did you mean `command`"),
        ({"command": "x", "cwd": "gone"}, [], "server `a`: `cwd` "),
        ('{"mcpServers": []}', [], "`mcpServers` must be an object"),
        ('{"mcpServers": {"a": {},\n"a": {}}}', [], "mcp.json:2: `a` is there twice"),
        ('{"mcpServers": {"": {"command": "x"}}}', ["--listen=0"], "a name with letters"),
        ("[" * 100_000, [], "not valid JSON"),
        ({}, [], "server `a`: it has neither a `command` nor a `url`"),
        ({"command": "x", "args": "-y z"}, [], "`args` must be a list"),
        ({"command": "x", "env": ["A=1"]}, [], "`env` must be an object"),
        ({"command": "x", "Sandbox": {}}, [], "did you mean `sandbox`"),
        ({"command": "x", "envfile": ".env"}, [], "did you mean `envFile`"),
        ({"command": "x", "deny-tool": ["a"]}, [], "move it into `sandbox`"),
        ({"command": "x", "sandbox_mode": "read-only"}, [], "move it into `sandbox`"),
        ({"command": "x", "disabled": "true"}, [], "`disabled` must be true or false"),
        ({"command": "x", "sandbox": {"deny-tools": ["a"]}}, [], "did you mean `deny-tool`"),
        ({"command": "x", "sandbox": {"memroy": "1G"}}, [], "did you mean `memory`"),
        ({"command": "x", "sandbox": {"allow-tool": []}}, [], "`allow-tool` is empty"),
        ({"command": "x", "sandbox": {"readable-root": "gone"}}, [], "name a path that exists"),
        ({"command": "x", "args": ["${input:key}"]}, [], "only an editor can ask"),
        ({"command": "x", "args": ["${env:GONE}"]}, [], "that variable is not set"),
        ({"command": "x"}, ["--server=b"], "no server `b` (there are: a)"),
        ({"url": "https://x.test"}, ["--server=a"], "not sandboxed"),
        ('{"servers": {"a": {"command": "x"}, "b": {"command": "x"}}}', [], "a, b with --server"),
    ],
    ids=lambda it: str(it)[:40],
)
def test_mistake_is_named(host, text, flags, words):
    text = text if isinstance(text, str) else json.dumps({"mcpServers": {"a": text}})
    result = host.tideyard("wrap", "--mcp-config", host.write("mcp.json", text), *flags)
    assert (result.code, result.out) == (2, "")
    assert words in result.err


def test_printed_config_runs_the_same_server_and_changes_nothing(host, canary):
    sandbox = {"readable-root": ["elsewhere/secret.txt"], "memory": "1G", "deny-tool": "delete_*"}
    entry = probe(host, "a b", "$c", env={"A": "1"}, sandbox=sandbox, autoApprove=["eval"])
    file = host.write(host.root / "mcp.json", json.dumps({"mcpServers": {"a": entry}, "n": 1.5}))
    before = snapshot(host.root)
    document, _ = printed(host, file, "--workspace=.", "--memory=2G")
    assert snapshot(host.root) == before
    entry = document["mcpServers"]["a"]
    assert (document["n"], entry["autoApprove"], "sandbox" in entry) == (1.5, ["eval"], False)

    direct = start(host, file, "--workspace", host.workspace)
    evaluate(direct, "(Path.home() / 'notes').write_text('kept')")
    code = f"[sys.argv[1:], os.getcwd(), os.environ['A'], open({str(canary.path)!r}).read()]"
    # It may well be saved over the original, and be read again.
    host.write(file, json.dumps(document))
    for client in (run_printed(host, entry), start(host, file)):
        assert evaluate(client, code) == [["a b", "$c"], str(host.workspace), "1", canary.secret]
        assert evaluate(client, "(Path.home() / 'notes').read_text()") == "kept"
        assert "delete_note" not in client.tools
    assert printed(host, file)[0] == document


def test_printed_env_reaches_the_server_alone(host):
    planted = host.write(host.root / "other/tideyard/config.toml", "not = valid")
    env = {"TOKEN": "hunter22", "XDG_CONFIG_HOME": str(planted.parents[1]), "LD_PRELOAD": "/no.so"}
    file = save(host, {"a": probe(host, env=env, sandbox={"env": {"OTHER": "swordfish"}})})
    entry = printed(host, file, "--env=FLAG=opensesame")[0]["mcpServers"]["a"]
    env |= {"OTHER": "swordfish", "FLAG": "opensesame"}
    assert not any(value in word for value in env.values() for word in entry["args"])
    assert not env.items() & entry["env"].items()
    inside = evaluate(run_printed(host, entry), "dict(os.environ)")
    assert env.items() <= inside.items()
    assert not any(name.startswith("TIDEYARD") for name in inside)


def test_roots_are_suggested_and_not_granted(host):
    documents, granted = host.mkdir(host.home / "Documents"), host.mkdir(host.root / "granted")
    entry = probe(host, "~/Documents", f"--dir={granted}", "/usr", "/gone")
    document, log = printed(host, save(host, {"a": entry}), "--readable-root", granted)
    (suggestion,) = log.splitlines()
    assert f"--readable-root {documents} or --writable-root {documents}" in suggestion
    assert str(documents) not in document["mcpServers"]["a"]["args"]


def test_printing_leaves_an_editors_variables_to_the_editor(host):
    file = save(host, {"a": probe(host, env={"KEY": "${input:key}"})}, key="servers")
    assert (
        printed(host, file)[0]["servers"]["a"]["env"]["TIDEYARD_SERVER_ENV_KEY"] == "${input:key}"
    )


def test_printing_for_http_gives_each_servers_url(host):
    file = save(host, {"a b": probe(host, env={"TOKEN": "hunter22"})})
    document, _ = printed(host, file, "--listen=8123", env={"TIDEYARD_TOKEN": "t"})
    assert document["mcpServers"]["a b"] == {
        "type": "http",
        "url": "http://127.0.0.1:8123/a%20b/mcp",
        "headers": {"Authorization": "Bearer t"},
    }


def test_engines_address_is_printed_for_the_servers_that_need_it(host):
    file = save(host, {"a": probe(host), "b": probe(host, sandbox={"backend": "docker"})})
    engine = f"unix://{host.root}/docker.sock"
    servers = printed(host, file, env={"DOCKER_HOST": engine})[0]["mcpServers"]
    assert [it["env"].get("DOCKER_HOST") for it in servers.values()] == [None, engine]


def test_printing_warns_of_what_it_does_not_confine(host):
    done = {"command": "tideyard", "args": ["wrap", "--", "x"]}
    servers = {"a": probe(host), "done": done, "boxed": {"command": "docker"}}
    projects = {"/p": {"mcpServers": {"local": probe(host)}}}
    file = host.write("mcp.json", json.dumps({"mcpServers": servers, "projects": projects}))
    _, log = printed(host, file, "--readable-root=.")
    assert f"a is granted {file}" in log
    assert "done is wrapped already, so it does not get --readable-root" in log
    assert "boxed: a sandbox cannot reach a container engine" in log
    assert "local of the project /p is left alone, and is not sandboxed" in log


def test_servers_at_the_top_level_are_run_and_printed_there(host):
    servers = {"$schema": "x", "servers": probe(host), "far": {"url": "https://x.test"}}
    file = host.write(host.root / ".mcp.json", json.dumps(servers))
    assert evaluate(start(host, file), "1") == 1
    document, _ = printed(host, file)
    assert evaluate(run_printed(host, document.pop("servers")), "1") == 1
    assert document == {name: servers[name] for name in ("$schema", "far")}
    file = host.write("mixed.json", json.dumps({"mcpServers": {}, "stray": probe(host)}))
    assert "stray is left alone, and is not sandboxed; move it into" in printed(host, file)[1]


def line(command, **keys):
    program, *arguments = command.split()
    return {"command": program, "args": arguments, **keys}


@pytest.mark.needs("node")
@pytest.mark.parametrize("flags", [[], ["--listen=8123"]], ids=["stdio", "http"])
def test_printing_warns_of_each_entry_that_would_not_start_in_its_own_words(host, flags):
    asks = {} if flags else {"env": {"KEY": "${input:key}"}, "envFile": "${input:file}"}
    refused = {
        "is not in a registry": line("uvx --from git+https://x.test/a a", **asks),
        "github:a/b is not in a registry": line("npx -y github:a/b"),
        "a@https://github.com/a/b is not": line("yarn dlx a@https://github.com/a/b"),
        "cannot follow --index-url": line("uvx --index-url=x a"),
        "asks for --python 2.7": line("uvx --python 2.7 a"),
        "gone-1-py3-none-any.whl": line("uvx --from /gone-1-py3-none-any.whl a"),
        "there is no `gone` on PATH": line("gone", **asks),
        "/gone/server does not exist": line("/gone/server"),
        "/path/to/index.js does not exist": line("node --no-warnings /path/to/index.js"),
        "`cwd` /gone": line("cat", cwd="/gone", **asks),
        "`envFile` /gone": line("cat", envFile="/gone"),
        "`sandbox.readable_root` /gone": line("cat", sandbox={"readable_root": "/gone"}, **asks),
        "no `lost` on PATH": line("tideyard wrap -- lost"),
    }
    fine = [line(it, **asks) for it in ("npx -y @a/b@1", "npx a@npm:@b/c", "uvx a==1", "cat")]
    fine += [] if flags else [line("${input:program}"), line("node ${workspaceFolder}/a.js")]
    servers = {f"s{n}": it for n, it in enumerate([*refused.values(), *fine])}
    document, log = printed(host, save(host, servers), *flags, env={"TIDEYARD_TOKEN": "t"})
    assert document["mcpServers"].keys() == servers.keys()
    warnings = [it for it in log.splitlines() if "warning" in it]
    for n, (words, warning) in enumerate(zip(refused, warnings, strict=True)):
        assert f"server `s{n}`: it would not start: " in warning
        assert words in warning
    assert "--package" not in log


def test_one_command_can_be_printed_too(host):
    script = install_probe(host)
    result = host.tideyard("wrap", "--print-config", "--", "python3", "probe.py", cwd=script.parent)
    assert evaluate(run_printed(host, json.loads(result.ok())["mcpServers"]["probe.py"]), "1") == 1


@pytest.mark.parametrize("words", [["mcp"], ["wrap", "--", "cat"]], ids=["mcp", "wrap"])
def test_printed_wheel_does_not_depend_on_the_clients_directory(host, words):
    wheel = host.write("a-1-py3-none-any.whl", "")
    flags = ["--print-config", "--package", wheel.name, "--package", "rich"]
    result = host.tideyard(words[0], *flags, *words[1:], cwd=wheel.parent)
    (entry,) = json.loads(result.ok())["mcpServers"].values()
    assert entry["args"][1:5] == ["--package", str(wheel), "--package", "rich"]
