"""`clean`, `completions` and `man`."""

import os
import time

import pytest

from harness.observe import PATIENCE, snapshot
from harness.sandboxes import Launched, cache_of, data_of, scratch_directories

once = pytest.mark.only_as("user")
DAY = 24 * 3600


def store_things(host, volume="models"):
    """Leaves a file in a lasting home and one in a volume. Returns the server that holds both."""
    server = host.mcp("--volume", volume)
    server.output("touch ~/in-home")
    Launched(server, volumes={"/v": volume}).output("touch /v/in-volume")
    return server


def stored(host):
    return {path.name for path in data_of(host).rglob("in-*")}


def age(directory, seconds):
    then = time.time() - seconds
    for path in directory.rglob("*"):
        os.utime(path, (then, then), follow_symlinks=False)


@pytest.mark.requires("mounts")
@pytest.mark.portable
def test_clean_frees_the_cache_and_nothing_else(host):
    server = store_things(host)
    server.process.kill()
    server.process.wait(PATIENCE)
    assert scratch_directories(host)
    neighbour = host.plant(host.home / ".cache/other-program/file")
    host.tideyard("clean").ok()
    assert not scratch_directories(host)
    assert stored(host) == {"in-home", "in-volume"}
    assert neighbour.intact


@pytest.mark.parametrize(
    ("flags", "left"),
    [
        (["--homes"], {"in-volume"}),
        (["--volumes"], {"in-home"}),
        (["--homes", "--volumes"], set()),
    ],
    ids=["homes", "volumes", "both"],
)
def test_stored_data_goes_where_it_is_named(host, flags, left):
    store_things(host).close()
    host.tideyard("clean", *flags).ok()
    assert stored(host) == left
    store_things(host).close()
    assert stored(host) == {"in-home", "in-volume"}


@pytest.mark.requires("mounts")
@pytest.mark.portable
def test_what_is_in_use_is_kept_and_reported(host):
    server = store_things(host)
    sandbox = Launched(server)
    sandbox.output("echo kept > file")
    result = host.tideyard("clean", "--homes", "--volumes")
    assert "in use" in result.ok() + result.err
    assert "models" in result.out + result.err
    assert stored(host) == {"in-home", "in-volume"}
    assert sandbox.output("cat file") == "kept"
    server.close()
    host.tideyard("clean", "--homes", "--volumes").ok()
    assert stored(host) == set()


@once
@pytest.mark.parametrize(
    ("younger", "older"), [("3d", "1d"), ("49h", "47h"), ("2900m", "2860m"), ("180000s", "10s")]
)
def test_older_than_spares_what_is_younger(host, younger, older):
    store_things(host).close()
    age(data_of(host), 2 * DAY)
    host.tideyard("clean", "--homes", "--volumes", "--older-than", younger).ok()
    assert stored(host) == {"in-home", "in-volume"}
    host.tideyard("clean", "--older-than", older).ok()
    assert stored(host) == {"in-home", "in-volume"}
    host.tideyard("clean", "--homes", "--volumes", "--older-than", older).ok()
    assert stored(host) == set()


@once
def test_age_counts_from_the_last_use(host):
    store_things(host).close()
    age(data_of(host), 40 * DAY)
    server = host.mcp("--volume", "models")
    server.output("true")
    Launched(server, volumes={"/v": "models"})
    server.close()
    host.tideyard("clean", "--homes", "--volumes", "--older-than", "30d").ok()
    assert stored(host) == {"in-home", "in-volume"}


@pytest.mark.requires("mounts")
@pytest.mark.portable
@pytest.mark.as_root_too
def test_clean_removes_locked_directories_and_follows_no_link(host, canary):
    server = host.mcp("--volume", "v")
    litter = f"mkdir -p a/b; ln -s {host.elsewhere} link; cp -P link a/b; chmod 0 a/b a"
    server.output(f"cd; {litter}")
    Launched(server, volumes={"/v": "v"}).output(f"cd /v; {litter}")
    server.close()
    before = snapshot(host.elsewhere), host.elsewhere.stat().st_mode
    host.tideyard("clean", "--homes", "--volumes").ok()
    # On the image back ends, the harness has filled the store of images.
    kept = {"images"} if host.backend.id.startswith("image") else set()
    assert {it.parent.name for it in data_of(host).glob("*/*")} == kept
    assert (snapshot(host.elsewhere), host.elsewhere.stat().st_mode) == before
    assert canary.intact


@once
def test_clean_with_nothing_to_do_succeeds(host):
    host.tideyard("clean", "--homes", "--volumes").ok()
    assert not list(cache_of(host).glob("*/*"))


@once
@pytest.mark.parametrize("value", ["", "soon", "-1d", "3x", "d", "nand", "9" * 30 + "d"])
def test_bad_age_is_named_and_nothing_goes(host, value):
    host.inside("touch ~/in-home").ok()
    result = host.tideyard("clean", "--homes", f"--older-than={value}")
    assert result.code == 2
    assert "--older-than" in result.err
    assert stored(host) == {"in-home"}


@once
@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_completions_know_the_commands_and_flags(host, shell):
    script = host.tideyard("completions", shell).ok()
    assert all(word in script for word in ("doctor", "clean", "allow-host", "older-than"))


@once
@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tideyard doc", "doctor"),
        ("tideyard mcp --lis", "--listen"),
        ("tideyard run --sandbox-mode read", "read-only"),
    ],
)
def test_bash_completes(host, line, expected):
    script = f"""
        source <({host.binary} completions bash)
        COMP_WORDS=({line}) COMP_CWORD={line.count(" ")}
        function=$(complete -p tideyard | sed 's/.*-F \\([^ ]*\\).*/\\1/')
        $function tideyard "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
        echo "${{COMPREPLY[@]}}"
    """
    assert host.outside(script).ok() == expected


@once
def test_unknown_shell_is_refused_with_the_known_ones(host):
    result = host.tideyard("completions", "frobnicate")
    assert (result.code, result.out) == (2, "")
    assert "zsh" in result.err


@once
def test_man_pages_describe_each_commands_own_flags(host):
    host.tideyard("man", "pages/man1").ok()
    assert "tideyard\\-run(1)" in host.read("pages/man1/tideyard.1")
    run, serve = (host.read(f"pages/man1/tideyard-{it}.1") for it in ("run", "serve"))
    assert "The most cores for each sandbox" in run
    assert ["\\-\\-publish" in it for it in (run, serve)] == [True, False]
