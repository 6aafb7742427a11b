"""Where `wrap` fetches servers from."""

import base64
import hashlib
import io
import json
import tarfile
import zipfile

from harness.node import NPM_PREFIX, PACKAGES, find_node
from harness.wrap import SOURCE

PORT = 4873
REGISTRY = f"http://localhost:{PORT}"
# Like the probe, but its tools evaluate JavaScript.
NODE_SERVER = """#!/usr/bin/env node
const fs = require("fs");
require("readline").createInterface({ input: process.stdin }).on("line", (line) => {
  const { id, method, params } = JSON.parse(line);
  const text = method === "tools/call" ? JSON.stringify(eval(params.arguments.code)) : "";
  const result = { content: [{ type: "text", text }] };
  if (id) console.log(JSON.stringify({ jsonrpc: "2.0", id, result }));
});
"""


class Registry:
    """An npm registry and a Python index, on the loopback of the test's own network."""

    def __init__(self, host, lab):
        self.site = lab.site(address="127.0.0.1", ports=(PORT,))
        self.versions = {}
        host.write(host.home / ".npmrc", f"registry={REGISTRY}/\nfetch-retries=0\n")
        host.env["PIP_INDEX_URL"] = f"{REGISTRY}/simple/"

    def npm(self, name, version="1.0.0", files=None, **manifest):
        manifest = {"name": name, "version": version, "bin": {"serve": "index.js"}} | manifest
        packed, path = io.BytesIO(), f"/{name}/-/{version}.tgz"
        files = {"package.json": json.dumps(manifest), "index.js": NODE_SERVER} | (files or {})
        with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=1) as archive:
            for file, content in files.items():
                content = content.encode() if isinstance(content, str) else content
                entry = tarfile.TarInfo(f"package/{file}")
                entry.size = len(content)
                archive.addfile(entry, io.BytesIO(content))
        digest = base64.b64encode(hashlib.sha512(packed.getvalue()).digest()).decode()
        dist = {"tarball": REGISTRY + path, "integrity": f"sha512-{digest}"}
        versions = self.versions.setdefault(name, {})
        versions[version] = manifest | {"dist": dist}
        listing = json.dumps({"name": name, "dist-tags": {"latest": version}, "versions": versions})
        self.site.pages[path] = packed.getvalue()
        for slash in ("%2f", "%2F"):
            self.site.pages["/" + name.replace("/", slash)] = listing.encode()

    def mirror(self, name):
        """A real server of tests/npm, with its dependencies bundled, so that it is one file."""
        find_node(20)
        package = PACKAGES / name
        files = {
            str(file.relative_to(package if it == package else NPM_PREFIX)): file.read_bytes()
            for it in with_dependencies(package, set())
            for file in it.rglob("*")
            if file.is_file() and file.suffix not in (".map", ".ts", ".cts", ".md")
        }
        manifest = json.loads(files.pop("package.json"))
        self.npm(**manifest | {"files": files, "bundleDependencies": [*manifest["dependencies"]]})

    def wheel(self, version):
        (file, content), pages = wheel(version), self.site.pages
        pages[f"/{file}"] = content
        link = f'<a href="/{file}">{file}</a>'.encode()
        pages["/simple/notes-server/"] = pages.get("/simple/notes-server/", b"") + link


def wheel(version):
    """The name and the contents of a wheel whose program is the probe."""
    packed, info = io.BytesIO(), f"notes_server-{version}.dist-info"
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr("notes.py", f"VERSION = {version!r}\n{SOURCE}")
        metadata = f"Metadata-Version: 2.1\nName: notes-server\nVersion: {version}\n"
        archive.writestr(f"{info}/METADATA", metadata)
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        archive.writestr(f"{info}/entry_points.txt", "[console_scripts]\nnotes-server = notes:main")
        archive.writestr(f"{info}/RECORD", "")
    return f"notes_server-{version}-py3-none-any.whl", packed.getvalue()


def with_dependencies(directory, found):
    """Adds an installed package, and those that Node would find for it."""
    found.add(directory)
    for name in json.loads((directory / "package.json").read_text()).get("dependencies", {}):
        places = (it / "node_modules" / name for it in (directory, *directory.parents))
        if (place := next(it for it in places if it.exists())) not in found:
            with_dependencies(place, found)
    return found
