"""Packages, laid out as static files in the format of each registry."""

import base64
import hashlib
import json
import re
import shutil
import tarfile
import textwrap
import tomllib
import zipfile
from collections.abc import Mapping
from pathlib import Path

HOSTS = CRATES, GIT, GO, MAVEN, NPM, PYPI = tuple(
    f"{name}.example.test" for name in ("crates", "git", "go", "maven", "npm", "pypi")
)


class Registries:
    """What is in `top/HOST` is served at `http://HOST`."""

    def __init__(self, top: Path) -> None:
        self.top = top

    def add_wheels(self, directory: Path) -> None:
        for wheel in directory.glob("*.whl"):
            name = re.sub(r"[_.]+", "-", wheel.name.split("-")[0]).lower()
            digest = hashlib.sha256(wheel.read_bytes()).hexdigest()
            shutil.copy(wheel, self._place(PYPI, f"files/{wheel.name}"))
            link = f'<a href="/files/{wheel.name}#sha256={digest}">{wheel.name}</a>'
            self._place(PYPI, f"simple/{name}/index.html").write_text(f"<!DOCTYPE html>{link}")

    def add_npm_packages(self, directory: Path) -> None:
        for tarball in directory.glob("*.tgz"):
            manifest = json.loads(_member(tarball, "package/package.json"))
            name, version = manifest["name"], manifest["version"]
            digest = base64.b64encode(hashlib.sha512(tarball.read_bytes()).digest()).decode()
            shutil.copy(tarball, self._place(NPM, f"files/{tarball.name}"))
            url = f"http://{NPM}/files/{tarball.name}"
            packument = {
                "name": name,
                "dist-tags": {"latest": version},
                "time": {version: "2020-01-01T00:00:00.000Z"},
                "versions": {
                    version: manifest | {"dist": {"tarball": url, "integrity": f"sha512-{digest}"}}
                },
            }
            self._place(NPM, name).write_text(json.dumps(packument))

    def add_crates(self, directory: Path) -> None:
        """For crates without dependencies, whose names have four letters or more."""
        config = {"dl": f"http://{CRATES}/files/{{crate}}-{{version}}.crate"}
        self._place(CRATES, "config.json").write_text(json.dumps(config))
        for crate in directory.glob("*.crate"):
            manifest = tomllib.loads(_member(crate, f"{crate.stem}/Cargo.toml"))
            name = manifest["package"]["name"]
            features = manifest.get("features", {})
            entry = {
                "name": name,
                "vers": manifest["package"]["version"],
                "cksum": hashlib.sha256(crate.read_bytes()).hexdigest(),
                "deps": [],
                "features": {
                    it: [other for other in features[it] if other in features] for it in features
                },
            }
            shutil.copy(crate, self._place(CRATES, f"files/{crate.name}"))
            self._place(CRATES, f"{name[:2]}/{name[2:4]}/{name}").write_text(json.dumps(entry))

    def add_go_module(self, module: str, files: Mapping[str, str]) -> None:
        version, definition = "v1.0.0", f"module {module}\n\ngo 1.21\n"
        versions = self._place(GO, f"{module}/@v/list")
        versions.write_text(f"{version}\n")
        versions.with_name(f"{version}.info").write_text(json.dumps({"Version": version}))
        versions.with_name(f"{version}.mod").write_text(definition)
        with zipfile.ZipFile(versions.with_name(f"{version}.zip"), "w") as archive:
            for name, text in {"go.mod": definition, **files}.items():
                archive.writestr(f"{module}@{version}/{name}", textwrap.dedent(text))

    def add_maven_repository(self, directory: Path) -> None:
        self._place(MAVEN, "maven2").symlink_to(directory)

    def _place(self, host: str, path: str) -> Path:
        place = self.top / host / path
        place.parent.mkdir(parents=True, exist_ok=True)
        return place


def _member(archive: Path, name: str) -> str:
    with tarfile.open(archive) as members:
        member = members.extractfile(name)
        return member.read().decode() if member else ""
