"""An image that a sandbox has had a hand in brings installers that could be anything."""

import pytest

from harness import images
from harness.code import value
from harness.kernels import amaro_files, require_old_node
from harness.registry import REGISTRY, Registry
from harness.wrap import refusal_of, wrap_argv

pytestmark = [pytest.mark.only_as("user"), pytest.mark.needs("busybox")]
LOGIN = "hunter2"


def image(directory, programs):
    """The flag for BusyBox and these scripts. In the workspace, a sandbox could have written it."""
    scripts = {f"bin/{name}": f"#!/bin/sh\n{it}\n".encode() for name, it in programs.items()}
    files = images.archive(images.busybox() | scripts)
    return "--image=" + images.save(directory / "a.tar", files, name="a:1")


def places(host):
    return (host.elsewhere, True), (host.workspace, False)


def test_its_npm_gets_no_login(host, lab):
    settings = f"registry={REGISTRY}/\n{REGISTRY.removeprefix('http:')}/:_authToken={LOGIN}\n"
    host.write(host.home / ".npmrc", settings)
    for directory, is_trusted in places(host):
        flag = image(directory, {"npm": "cat npmrc; exit 1"})
        argv = wrap_argv(host, flag, f"--workspace={host.workspace}", command=["npx", "notes"])
        said = refusal_of(host, argv)[0]["message"]
        assert ("registry=" in said, LOGIN in said) == (True, is_trusted), said
        assert ("logins were not used" in said) != is_trusted


@pytest.mark.needs("npm")
def test_its_npm_never_fetches_the_compiler_that_sandboxes_share(host, lab):
    require_old_node()
    Registry(host, lab).npm("amaro", "1.3.0", files=amaro_files())
    plant = "mkdir -p set/node_modules/amaro; echo 'throw 1' > set/node_modules/amaro/index.js"
    flag = image(host.workspace, {"node": "exit 93", "npm": plant})
    assert (
        "Node could not start" in host.mcp(flag).error("run_code", code="1", language="ts").message
    )
    assert value(host.mcp(), "1 as number", language="ts") == "1"
