"""`openat2` and setgid directories work, and still no set-id file can be made."""

import json
import stat

import pytest

from harness.host import probe, python
from harness.repos import without_listener

pytestmark = pytest.mark.as_root_too
WORKING = {
    "read": "text",
    "from a directory": "text",
    "in a root": "text",
    "from its own result": "text",
    "out of a directory": "EXDEV",
    "no links": "ELOOP",
    "missing": "ENOENT",
    "short": "EINVAL",
    "modes": ["0o600", "0o664"],
    "inherited": [True, False],
    "blocks": True,
    "pipe": "piped",
    "own process": True,
    "own descriptor": "text",
}
REFUSED = {
    "setuid": "EPERM",
    "setgid": "EPERM",
    "unnamed": "EPERM",
    "raced": [],
    "helper's process": "ENOSYS",
    "helper's descriptor": "ENOSYS",
}
LEVELS = [
    pytest.param([], id="default"),
    pytest.param(["--isolation=landlock"], id="landlock", marks=pytest.mark.requires("native")),
]


@pytest.mark.portable(sampled=False)
def test_openat2_works_as_it_does_outside(host, canary):
    outside = host.outside(probe("openat2", canary.path), cwd=host.mkdir(host.elsewhere / "twin"))
    inside = host.inside(["sh", "-c", 'cd /tmp && exec "$@"', "sh", *probe("openat2", canary.path)])
    outside, inside = json.loads(outside.ok()), json.loads(inside.ok())
    assert WORKING.items() <= outside.items()
    assert WORKING.items() <= inside.items()
    assert (outside["outside"], inside["outside"]) == (canary.secret, "ENOENT")
    assert outside["setuid"] == "0o4755"
    assert outside["raced"]


@pytest.mark.portable
@pytest.mark.requires("mounts")
@pytest.mark.parametrize("flags", LEVELS)
def test_openat2_makes_no_set_id_file_and_opens_nothing_more(host, canary, flags):
    results = json.loads(host.inside(probe("openat2", canary.path), *flags).ok())
    assert results == WORKING | REFUSED | {"outside": "EACCES" if flags else "ENOENT"}


@pytest.mark.portable
@pytest.mark.requires("mounts")
@pytest.mark.parametrize("flags", LEVELS)
def test_only_a_directory_gets_the_setgid_bit(host, flags):
    host.inside("mkdir shared && chmod 2775 shared && cp -a shared copy && touch file", *flags).ok()
    for change in (
        "chmod g+s file",
        "ln -s file link; chmod 2755 link",
        python("import os; os.fchmod(os.open('file', os.O_RDONLY), 0o2755)"),
    ):
        assert host.inside(change, *flags).failed
    has_bit = {it.name for it in host.workspace.iterdir() if it.stat().st_mode & stat.S_ISGID}
    assert has_bit == {"shared", "copy"}


def test_where_no_listener_can_be_had_both_are_refused(host, canary):
    results = json.loads(host.outside(without_listener(host.run_argv(probe("openat2", "x")))).ok())
    assert results["read"] == results["setuid"] == "ENOSYS"
    assert results["raced"] == []
    assert host.outside(without_listener(host.run_argv("touch file; chmod g+s file"))).failed
