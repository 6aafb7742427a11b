"""From a registry to 50 databases. It takes minutes, so only scripts/check-postgresql runs it."""

import hashlib
import json
import re

import pytest

from harness.accounts import with_a_range
from harness.images import ARCHITECTURE, DEBIAN
from harness.lab import PRIVATE, allow, curl
from harness.observe import wait_until
from harness.sandboxes import Launched

PACKAGES = DEBIAN.with_name("postgresql")
REGISTRY = "127.0.0.1:5000"
COPIES = 50
START = "sudo service postgresql start > /dev/null"


def query(sql):
    return f'cd /; sudo -u postgres psql -qAtc "{sql}"'


def publish_debian(host):
    settings = "version: 0.1\nlog: {level: error, accesslog: {disabled: true}}\n"
    settings += f"http: {{addr: '{REGISTRY}'}}\n"
    settings += (
        f"storage: {{filesystem: {{rootdirectory: {host.mkdir(host.root / 'registry')}}}}}\n"
    )
    host.spawn(["docker-registry", "serve", host.write(host.root / "registry.yml", settings)])
    top = f"http://{REGISTRY}/v2/debian"
    wait_until(lambda: host.outside(curl(f"http://{REGISTRY}/v2/")).code == 0, "the registry")

    def upload(kind, content):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        headers = host.outside(curl("-i", "-XPOST", f"{top}/blobs/uploads/")).ok()
        place = re.search(r"(?i)^location: (\S+)", headers, re.MULTILINE)[1]
        host.outside(curl("-T-", f"{place}&digest={digest}"), input=content).ok()
        media_type = f"application/vnd.oci.image.{kind}"
        return {"mediaType": media_type, "digest": digest, "size": len(content)}

    layer = upload("layer.v1.tar", DEBIAN.read_bytes())
    config = {
        "architecture": ARCHITECTURE,
        "os": "linux",
        "config": {"Env": ["PATH=/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [layer["digest"]]},
    }
    kind = "application/vnd.oci.image.manifest.v1+json"
    described = upload("config.v1+json", json.dumps(config).encode())
    manifest = {"schemaVersion": 2, "mediaType": kind, "config": described, "layers": [layer]}
    put = curl("-T-", f"-HContent-Type: {kind}", f"{top}/manifests/12")
    host.outside(put, input=json.dumps(manifest)).ok()
    return f"{REGISTRY}/debian:12"


@with_a_range
@pytest.mark.needs("docker-registry", "curl")
@pytest.mark.timeout(900)
def test_fifty_databases_from_one_snapshot(host, ids, lab):
    pages = lab.site(address=PRIVATE).pages
    pages["/debian/./Packages"] = (PACKAGES / "Packages").read_bytes()
    for content in (path.read_bytes() for path in PACKAGES.glob("*.deb")):
        pages[f"/debian/{hashlib.sha256(content).hexdigest()}"] = content
    image = publish_debian(host)
    host.tideyard("pull", image, timeout=300).ok()

    flags = ["--image", image, "--allow-root", *allow(PRIVATE), f"--max-sandboxes={COPIES + 1}"]
    server = host.mcp(*flags)
    source = Launched(server)
    install = "sudo apt-get update && sudo apt-get install -y --no-install-recommends postgresql"
    done = host.tideyard("exec", source.id, "--", "sh", "-c", install, timeout=600)
    done.ok()
    source.output(START)
    source.output(query("create table notes (text text); insert into notes values ('shared')"))
    assert source.output("ps -o user= -C postgres | sort -u") == "postgres"
    snapshot = source.call("snapshot_sandbox", name="postgresql")["snapshot"]
    assert source.output(query("select text from notes")) == "shared"

    copies = [Launched(server, from_snapshot=snapshot) for _ in range(COPIES)]
    for number, copy in enumerate(copies):
        # Or each start would first flush every file of the cluster, as after a crash.
        copy.output("sudo pg_conftool set fsync off")
        copy.output(START)
        copy.output(query(f"insert into notes values ('{number}')"))
    for number, copy in enumerate(copies):
        assert copy.output(query("select text from notes")).split() == ["shared", str(number)]
    assert server.close() == 0
