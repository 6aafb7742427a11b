"""Install sandboxes get no secret, and request rules bind them."""

import base64

import pytest

from harness.api import SECRET, VALUE, Api, serve_api
from harness.host import TIDEYARD_FAILED
from harness.lab import API
from harness.registry import PORT, Registry, wheel
from harness.wrap import evaluate, logged, refusal_of, wrap_argv, wrapped

pytestmark = pytest.mark.only_as("user")


@pytest.mark.needs("node", "npm")
def test_npm_is_not_given_a_secrets_variable(host, lab):
    registry = Registry(host, lab)
    registry.npm("notes")
    host.env["KEY"] = VALUE
    npmrc, command = host.home / ".npmrc", ["npx", "-y", "notes"]
    # This mock records headers.
    mirror = Api(lab, address="127.0.0.1", tls=(), plain=(PORT + 1,))
    mirror.routes["/notes"] = lambda it: it.reply(registry.site.pages["/notes"])
    place = f"//localhost:{PORT + 1}/"
    host.write(npmrc, f"registry=http:{place}\n{place}:_authToken=${{KEY}}\n")
    client = wrapped(host, SECRET, command=command)
    assert evaluate(client, "1 + 1") == 2
    logged(client, "holds the value of --secret KEY")
    assert set(mirror.sent()) == {None}

    host.write(npmrc, f"registry=http://localhost:{PORT}/${{KEY}}/\n")
    error, _ = refusal_of(host, wrap_argv(host, SECRET, command=command))
    assert "npm's `registry` holds the value of --secret KEY" in error["message"]

    del host.env["KEY"]
    login = base64.b64encode(f"me:{VALUE}".encode()).decode()
    host.write(npmrc, f"registry=http:{place}\n{place}:_auth={login}\n")
    client = wrapped(host, SECRET, printed(host), "--refresh", command=command)
    assert evaluate(client, "1 + 1") == 2
    logged(client, "holds the value of --secret KEY")
    assert set(mirror.sent()) == {None}


def printed(host):
    return f"--secret-from=KEY=command:cat {host.write(host.home / 'key', VALUE)}"


@pytest.mark.parametrize(
    ("file", "text"),
    [
        (".netrc", f"machine {API} login me password {VALUE}"),
        (".config/uv/uv.toml", f'index-url = "https://me:{VALUE}@{API}/simple"'),
        (
            ".config/pip/pip.conf",
            f"[global]\nindex-url = https://%{ord(VALUE[0]):x}{VALUE[1:]}@{API}/",
        ),
    ],
    ids=["netrc", "uv", "escaped"],
)
def test_value_from_a_command_is_found_in_a_file(host, lab, file, text):
    api = serve_api(lab)
    for name in ("KEY", "PIP_INDEX_URL", "PIP_CONFIG_FILE"):
        host.env.pop(name, None)
    host.env["PIP_EXTRA_INDEX_URL"] = f"https://{API}/simple"
    host.write(host.home / file, text, mode=0o600)
    for source, reason in [
        (printed(host), "holds the value of --secret KEY"),
        ("--secret-from=KEY=command:false", "cannot be checked"),
    ]:
        result = host.outside(host.run_argv("true", SECRET, source, "--package=pebble"))
        assert (result.code, reason in result.err) == (TIDEYARD_FAILED, True), result.err
        assert (VALUE in result.err, api.lines) == (False, [])


def test_nor_are_pip_and_uv(host, lab):
    api = serve_api(lab)
    host.env |= {"PIP_CONFIG_FILE": "/dev/null", "UV_DEFAULT_INDEX": f"https://{API}/simple"}
    host.env.pop("PIP_INDEX_URL", None)
    for name, value in [
        ("UV_INDEX_OWN_PASSWORD", VALUE),
        ("PIP_INDEX_URL", f"https://me:{VALUE}@{API}/simple"),
    ]:
        host.env[name] = value
        result = host.outside(host.run_argv("true", SECRET, "--package=pebble"))
        assert result.code == TIDEYARD_FAILED
        assert "holds the value of --secret KEY" in result.err
        assert (VALUE in result.err, api.lines) == (False, [])


def test_request_rules_bind_an_installer(host, lab):
    api, (file, content) = serve_api(lab), wheel("1.0")
    link, page = f'<a href="/{file}">{file}</a>'.encode(), {"Content-Type": "text/html"}
    api.routes["/simple/notes-server/"] = lambda it: it.reply(link, headers=page)
    api.routes[f"/{file}"] = lambda it: it.reply(content)
    host.env["PIP_INDEX_URL"] = f"https://{API}/simple"
    package = "--package=notes-server"
    result = host.outside(host.run_argv("true", package, f"--allow-request=GET {API}/ok"))
    assert (result.code, api.lines) == (TIDEYARD_FAILED, [])
    assert "--allow-request allows only" in result.err

    host.inside("true", package, f"--allow-request=GET,HEAD {API}/**").ok()
    assert f"GET /{file}" in api.lines
