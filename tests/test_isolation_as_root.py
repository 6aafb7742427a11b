"""The tests of test_isolation.py again, with every command as root inside."""

import pytest

from test_isolation import (  # noqa: F401
    test_abstract_host_socket_is_unreachable,
    test_host_loopback_is_unreachable,
    test_host_process_cannot_be_seen_or_signalled,
    test_host_socket_in_a_readable_root_is_unreachable,
    test_host_socket_is_unreachable_by_path,
    test_inherited_descriptor_is_closed,
    test_mounts_cannot_be_rearranged_from_a_nested_namespace,
    test_namespace_is_the_sandboxs_own,
    test_no_block_device_is_visible,
    test_proc_offers_no_path_to_the_hosts_root,
    test_session_keyring_is_out_of_reach,
    test_store_is_not_writable_through_a_grant_around_it,
    test_the_sandboxs_first_process_cannot_be_tampered_with,
    test_tideyards_own_binary_cannot_be_changed_even_in_the_workspace,
)

pytestmark = pytest.mark.only_on("image", "image-one-id", "image-root")


@pytest.fixture(autouse=True)
def as_root(host):
    """With one id, the commands of tools are root's too."""
    host.config(f"{host.env['XDG_CONFIG_HOME']}/tideyard/config.toml", "allow-root = true\n")
    host.prefix = ["sudo"]
    assert host.inside(["id", "-u"]).ok() == "0"
