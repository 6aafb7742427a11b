"""Distributions that keep parts of /usr and /etc elsewhere, laid out in a mount namespace."""

import os
import subprocess

import pytest

from harness.host import SYSTEM_PATH
from harness.lab import API, allow, curl
from harness.mocks import authority

levels = pytest.mark.parametrize("level", ["--isolation=namespaces", "--isolation=landlock"])


@pytest.fixture
def lay_out(host, lab):
    """Runs a script as root, with an empty /var/lib and /etc/ssl, and a link as /usr/local."""
    if os.geteuid() != 0:
        pytest.skip("needs root")

    def run(script, local="../var/lib/usrlocal"):
        layer = host.symlink(host.root / "usr/local", local).parent
        start = f"""
            mount -t tmpfs -o mode=755 none /var/lib
            mount -t tmpfs -o mode=755 none /etc/ssl
            mount -t overlay -o lowerdir={layer}:/usr none /usr
        """
        argv = [*lab.command_prefix(), "sh", "-ec", start + script]
        subprocess.run(argv, env={"PATH": SYSTEM_PATH}, check=True)

    return run


@pytest.fixture
def opensuse(host, lay_out):
    bundle = host.write(host.elsewhere / "ca.pem", authority().bundle)
    lay_out(f"""
        mkdir -p /var/lib/ca-certificates/pem && cd /var/lib/ca-certificates
        for name in ca-bundle.pem java-cacerts pem/ca-certificates.crt; do cp {bundle} $name; done
        ln -s ../../var/lib/ca-certificates/pem /etc/ssl/certs
        ln -s ../../var/lib/ca-certificates/ca-bundle.pem /etc/ssl/ca-bundle.pem
        echo > /var/lib/other
    """)


@pytest.mark.needs("curl")
@pytest.mark.usefixtures("opensuse")
def test_https_works_with_opensuses_certificates(host, lab):
    lab.site(API, ports=(443,))
    assert host.inside(curl(f"https://{API}/"), *allow(API)).ok() == "hello"


@levels
@pytest.mark.usefixtures("opensuse")
def test_certificates_are_readable_and_nothing_beside_them(host, level):
    host.inside("cmp /etc/ssl/ca-bundle.pem /var/lib/ca-certificates/java-cacerts", level).ok()
    host.outside("cat /var/lib/other").ok()
    assert host.inside("cat /var/lib/other", level).failed


@levels
def test_programs_in_fedora_atomics_usr_local_run_and_cannot_be_changed(host, lay_out, level):
    lay_out("""
        mkdir -p /var/lib/usrlocal/bin && cd /var/lib/usrlocal
        echo 'echo local' > bin/tool && chmod 777 bin/tool
    """)
    assert host.inside("tool", level).ok() == "local"
    assert host.inside("echo >> /usr/local/bin/tool", level).failed


@levels
def test_bundle_that_alone_lies_elsewhere_is_followed_and_other_links_are_not(host, lay_out, level):
    lay_out("""
        echo bundle > /var/lib/bundle && ln -s /var/lib/bundle /etc/ssl/cert.pem
        echo key > /var/lib/key && ln -s /var/lib/key /etc/ssl/key.pem
    """)
    assert host.outside("cat /etc/ssl/cert.pem /etc/ssl/key.pem").ok() == "bundle\nkey"
    assert host.inside("cat /etc/ssl/cert.pem /etc/ssl/key.pem", level).out == "bundle\n"


@levels
@pytest.mark.parametrize("way", ["planted link", "above the home", "private"])
def test_link_shows_nothing_that_is_not_the_systems(host, lay_out, canary, way, level):
    shared = host.mkdir(host.root / "shared")
    target = {
        "planted link": host.symlink(shared / "local", host.elsewhere),
        "above the home": host.root,
        "private": host.elsewhere,
    }[way]
    host.elsewhere.chmod(0o700 if way == "private" else 0o755)
    lay_out("", local=target)
    assert host.outside(["cat", canary.path]).ok() == canary.secret
    assert host.inside(["cat", canary.path], level, "--writable-root", shared).failed
