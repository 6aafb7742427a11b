"""Secrets and request rules through each front door, and on each back end."""

import json

import pytest
from e2b import Sandbox

from harness.api import BEARER, CURL, SECRET, VALUE, serve_api
from harness.e2b import E2bServer, out
from harness.lab import API
from harness.wrap import evaluate, install_probe

pytestmark = [pytest.mark.only_as("user"), pytest.mark.needs("curl")]
CALL = f"{CURL} {BEARER} https://{API}/echo"
SENT = f"Bearer {VALUE}"


@pytest.fixture
def service(lab):
    service = serve_api(lab)
    service.routes["/echo"] = lambda it: it.reply(it.headers["Authorization"].encode())
    return service


def in_wrapped(client, command):
    return evaluate(client, f"__import__('subprocess').getoutput({command!r})")


@pytest.mark.portable(sampled=False)
def test_a_host_with_a_secret_or_a_rule_goes_through_our_gateway(host, service):
    # The rigs' config asks for the gateway, and --network alone would open a provider's own way.
    settings = host.backend.settings().replace('network-mode = "proxy"\n', "")
    config = host.write(host.root / "config.toml", settings)
    server = host.mcp(f"--config={config}", "--network", SECRET, f"--allow-request=GET {API}/echo")
    assert server.call("workspace_info")["network_mode"] in ("transparent", "proxy")
    result = server.run(f"echo Bearer $KEY; {CALL}; echo; {CALL} -X DELETE; env")
    placeholder, echoed, refusal, *_ = result["output"].splitlines()
    assert (placeholder, service.sent(), service.lines) == (echoed, [SENT], ["GET /echo"])
    assert "--allow-request allows only" in refusal
    assert VALUE not in str(result)


def test_a_callers_template_has_only_the_secrets_that_it_lists(host, service):
    host.env["OTHER"] = "other-value"
    config = host.config(
        host.root / "config.toml",
        f"""
        templates.plain = {{ allow-host = ["{API}"] }}
        templates.keyed = {{ secret = ["KEY@{API}"] }}
        templates.greedy = {{ secret = ["OTHER@{API}"] }}
        templates.git = {{ git-credential = ["{API}"] }}
        templates.ssh = {{ ssh-agent = true }}
        """,
    )
    E2bServer(host, f"--config={config}", SECRET)
    placeholder = out(Sandbox.create(), "echo $KEY")
    for template, sent in [("base", SENT), ("keyed", SENT), ("plain", f"Bearer {placeholder}")]:
        out(Sandbox.create(template), CALL, envs={"KEY": placeholder})
        assert service.sent()[-1] == sent
    for template, flag in [("greedy", "secret"), ("git", "git-credential"), ("ssh", "ssh-agent")]:
        with pytest.raises(Exception, match=f"403.*sets {flag} beyond"):
            Sandbox.create(template)


def test_a_wrapped_server_gets_a_placeholder_for_the_value_in_its_entry(host, service):
    del host.env["KEY"]
    entry = {"command": "python3", "args": [str(install_probe(host))], "env": {"KEY": VALUE}}
    entry["sandbox"] = {"secret": [f"KEY@{API}"], "allow-request": [f"GET,HEAD {API}/echo"]}
    file = host.write(host.root / "mcp.json", json.dumps({"mcpServers": {"a": entry}}))
    wrap = [host.binary, "wrap", "--mcp-config", file]
    printing = host.outside([*wrap, "--print-config"])
    assert VALUE not in printing.out + printing.err
    assert "KEY is not printed" in printing.err
    printed = json.loads(printing.ok())["mcpServers"]["a"]
    printed["env"]["TIDEYARD_SERVER_ENV_KEY"] = VALUE
    argv, env = [printed["command"], *printed["args"]], printed["env"]
    for client in (host.connect(wrap), host.connect(argv, env=env)):
        seen = in_wrapped(client, f"{CALL}; {CALL} -X DELETE; env; cat /proc/*/environ {file}")
        assert "--allow-request allows only" in seen
        assert VALUE not in seen
    assert service.sent() == [SENT] * 2
    assert in_wrapped(host.connect([*wrap, "--no-network"]), "echo [$KEY]") == "[]"
    assert VALUE not in host.outside([*wrap, "--no-network", "--print-config"]).ok()
    host.write(file, json.dumps({"mcpServers": {"a": printed}}))
    again = host.outside([*wrap, "--print-config"])
    assert (VALUE in again.ok(), "would not start" in again.err) == (False, False)


def test_a_printed_config_has_references_and_absolute_paths_but_no_value(host):
    host.env["KEY"] = VALUE
    file = host.write(host.home / "token", VALUE)
    flags = [SECRET, f"--secret=FILED@{API}", "--secret-from", "FILED=file:../token"]
    for command, rest in [("mcp", []), ("wrap", ["--", "python3"])]:
        result = host.tideyard(command, "--print-config", *flags, *rest)
        (entry,) = json.loads(result.ok())["mcpServers"].values()
        (source,) = (word for word in entry["args"] if word.startswith("FILED=file:/"))
        assert file.samefile(source.partition(":")[2])
        assert VALUE not in result.out + result.err
        assert "KEY is not printed" in result.err
    entry = {"command": "python3", "env": {"KEY": "${env:KEY}"}}
    clients = host.write(host.root / "mcp.json", json.dumps({"mcpServers": {"a": entry}}))
    result = host.tideyard("wrap", "--mcp-config", clients, "--print-config", SECRET)
    assert '"${env:KEY}"' in result.ok()
    assert VALUE not in result.out
