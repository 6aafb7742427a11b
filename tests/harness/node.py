"""Node and the npm packages that scripts/setup.sh installs."""

import os
import shutil
import subprocess

import pytest

from harness.host import REPOSITORY

NPM_PREFIX = REPOSITORY / "target/npm"
PACKAGES = NPM_PREFIX / "node_modules/@modelcontextprotocol"


def find_node(major):
    """A Node of this version or later, with which the packages can be used."""
    node = shutil.which("node", path=f"{REPOSITORY}/target/node/bin:{os.environ['PATH']}")
    version = subprocess.check_output([node, "--version"], text=True) if node else "v0"
    if int(version[1:].split(".")[0]) < major:
        pytest.skip(f"needs Node {major}, or micromamba so that scripts/test can install it")
    if not (NPM_PREFIX / "node_modules/installed.json").exists():
        pytest.skip("needs the packages in tests/npm, which scripts/test installs")
    return node
