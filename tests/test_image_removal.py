"""An image that is removed frees its space, whoever was using it or the store at that moment."""

import fcntl
import os
from contextlib import contextmanager

import pytest
from e2b import Sandbox, Template

from harness.accounts import sh, small_image
from harness.e2b import out
from harness.e2b_templates import BASE_IMAGE, build, build_failure, on_base, serve_with_base_image
from harness.observe import Sleeper, wait_until
from harness.oci import layers_of, store_of

pytestmark = pytest.mark.only_as("user")


def contents(host):
    return {it.relative_to(store_of(host)) for it in store_of(host).glob("*/*")}


@contextmanager
def using(*paths):
    """As another Tideyard holds a record that it looks at, or the store that it adds to."""
    descriptors = [os.open(it, os.O_RDONLY) for it in paths]
    try:
        for it in descriptors:
            fcntl.flock(it, fcntl.LOCK_SH)
        yield
    finally:
        for it in descriptors:
            os.close(it)


def test_one_that_is_removed_under_a_sandbox_goes_after_that(host):
    image, sleeper = small_image(host), Sleeper()
    process = host.spawn(host.run_argv(sh(f"{sleeper}; :"), image))
    sleeper.wait_started()
    host.tideyard("images", "--remove", image.removeprefix("--image=")).ok()
    host.tideyard("clean").ok()
    assert len(layers_of(host)) == 2
    process.terminate()
    process.wait()
    host.tideyard("clean").ok()
    assert contents(host) == set()


def test_a_snapshot_goes_although_its_deletion_met_another_user(host):
    api = serve_with_base_image(host)
    build(on_base())
    source, bare, layers = Sandbox.create("mine"), contents(host), len(layers_of(host))

    def delete_a_snapshot_while(in_use):
        snapshot = source.create_snapshot().snapshot_id
        with using(*in_use()):
            assert Sandbox.delete_snapshot(snapshot)
        assert contents(host) > bare

    def records():
        return store_of(host).glob("records/*")

    delete_a_snapshot_while(records)
    assert Sandbox.delete_snapshot(source.create_snapshot().snapshot_id)
    assert contents(host) == bare

    # Whoever writes next frees the layers.
    delete_a_snapshot_while(lambda: [store_of(host)])
    last = source.create_snapshot().snapshot_id
    assert len(layers_of(host)) == layers + 1
    assert Sandbox.delete_snapshot(last)

    delete_a_snapshot_while(records)
    api.restart()
    wait_until(lambda: contents(host) == bare, "the next server to finish the removal")


def test_a_stored_sandbox_keeps_a_removed_image_to_its_end(host):
    api = serve_with_base_image(host, f"--image={BASE_IMAGE}")
    sandbox = Sandbox.create()
    api.process.kill()
    api.wait()
    for name in BASE_IMAGE, f"docker-archive:{host.root}/base.tar":
        host.tideyard("images", "--remove", name).ok()
    host.tideyard("clean").ok()
    api.restart()
    assert out(sandbox.connect(), "echo $FROM_IMAGE") == "kept"
    sandbox.kill()
    assert contents(host) == set()


def test_a_build_that_fails_at_its_start_command_leaves_only_cached_steps(host):
    serve_with_base_image(host)
    build(on_base())
    assert Template.delete("mine")
    cached = contents(host)
    assert "exited with 3" in build_failure(on_base().set_start_cmd("exit 3", "false"))
    wait_until(lambda: contents(host) == cached, "the build's image to go")
