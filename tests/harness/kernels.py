"""Real Jupyter kernels, and Nodes with and without a compiler for TypeScript."""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from harness.host import REPOSITORY, SYSTEM_PATH
from harness.node import NPM_PREFIX, find_node
from harness.toolchains import link_file, mirror_tree

# scripts/setup.sh installs it.
IPYKERNEL = REPOSITORY / "target/ipykernel"


def ipykernel(base_dir, **spec):
    """A directory that holds ipykernel, and a kernel.json that runs it from there."""
    if not (IPYKERNEL / "ipykernel_launcher.py").exists():
        pytest.skip("needs ipykernel, which scripts/test installs")
    copy = base_dir / "ipykernel"
    if not copy.exists():
        shutil.copytree(IPYKERNEL, copy)
    argv = ["python", "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    return copy, json.dumps(
        {"argv": argv, "language": "Python", "env": {"PYTHONPATH": str(copy)}, **spec}
    )


def use_new_node(host):
    """Puts a Node that has its own compiler on the user's PATH."""
    node = find_node(22)
    if node.startswith(str(REPOSITORY)):
        source, prefix = (REPOSITORY / "target/node").resolve(), host.home / "node"
        for file in [source / "bin/node", *source.glob("lib/*.so*")]:
            link_file(host, file, prefix / file.relative_to(source))
        mirror_tree(host, source / "conda-meta", prefix / "conda-meta")
        host.prepend_path(prefix / "bin")


def require_old_node():
    node = shutil.which("node", path=SYSTEM_PATH)
    has_compiler = "process.versions.amaro ?? ''"
    if not node or subprocess.check_output([node, "-p", has_compiler]).strip():
        pytest.skip("needs a system-wide Node without a compiler for TypeScript, such as 20")


def amaro_files():
    find_node(18)
    package = NPM_PREFIX / "node_modules/amaro"
    files = filter(Path.is_file, package.rglob("*"))
    return {str(it.relative_to(package)): it.read_bytes() for it in files}
