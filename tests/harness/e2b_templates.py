"""A small image that stands in for E2B's base image, and builds on it."""

import functools
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from e2b import BuildException, Template

from harness import images
from harness.accounts import ACCOUNTS, OWNERS
from harness.e2b import E2bServer
from harness.host import SYSTEM_PATH, require

BASE_IMAGE = "docker.io/e2bdev/base:latest"
# As Debian's, it replaces PATH.
PROFILE = b'PATH=/bin\nfor it in /etc/profile.d/*.sh; do . "$it"; done\n'


@functools.cache
def base_layer():
    """BusyBox, and the machine's bash, in which the SDKs run every command."""
    require("bash", "busybox", "ldd")
    bash = shutil.which("bash", path=SYSTEM_PATH)
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", bash], text=True))
    files = {it.lstrip("/"): Path(it).read_bytes() for it in libraries}
    files |= {"bin/bash": Path(bash).read_bytes(), "etc/profile": PROFILE}
    return images.archive(images.busybox() | files | ACCOUNTS, OWNERS)


def store_base_image(host):
    environment = ["PATH=/usr/local/bin:/bin", "FROM_IMAGE=kept"]
    settings = {"Env": environment, "User": "db", "WorkingDir": "/var/db"}
    archive = images.save(host.root / "base.tar", base_layer(), name=BASE_IMAGE, **settings)
    host.tideyard("pull", archive).ok()


def serve_with_base_image(host, *flags):
    store_base_image(host)
    # The SDK's pause between two looks at a build would be most of a test's time.
    patch = host.enter_context(pytest.MonkeyPatch.context())
    patch.setattr(Template, "_logs_refresh_frequency", 0.02)
    return E2bServer(host, *flags)


def on_base(context=None):
    return Template(file_context_path=context).from_base_image()


def build(template, name="mine", **options):
    """Returns the lines of its log."""
    entries = []
    Template.build(template, name, on_build_logs=entries.append, **options)
    return [it.message for it in entries]


def build_failure(template, name="broken", **options):
    with pytest.raises(BuildException) as caught:
        Template.build(template, name, **options)
    return str(caught.value)


def all_of(paginator):
    items = []
    while paginator.has_next:
        items += paginator.next_items()
    return items
