"""Real toolchains, laid out in the test's home as their installers would.

Big files are hard links to the machine's own, so a test must never write to one that exists.
"""

import io
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from harness.host import REPOSITORY, python

PYENV_STAND_IN = '#!/bin/sh\nexec "{0}/versions/$(cat "{0}/version")/bin/python3" "$@"\n'
MAVEN_SETTINGS = """<settings xmlns="http://maven.apache.org/SETTINGS/1.0.0">
  <servers><server><id>corp</id><password>{0}</password></server></servers>
  <mirrors><mirror>
    <id>corp</id><mirrorOf>*</mirrorOf><url>https://me:{0}@maven.example.test/</url>
  </mirror></mirrors>
  <profiles><profile><id>p</id><properties><sonar.token>{0}</sonar.token></properties></profile></profiles>
</settings>
"""


def link_file(host, source, target):
    host.mkdir(target.parent)
    try:
        os.link(Path(source).resolve(), target)
    except OSError:
        shutil.copy(source, target)


def copy_file(host, source, target):
    host.write(target, source.read_bytes(), mode=source.stat().st_mode & 0o777)


def mirror_tree(host, source, target, place=link_file):
    for directory, subdirectories, files in os.walk(source):
        subdirectories[:] = set(subdirectories) - {"__pycache__", "test"}
        for path in (Path(directory, name) for name in files):
            if path.exists():
                place(host, path, target / path.relative_to(source))


def find_program(name):
    path = shutil.which(name, path=f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    if not path:
        pytest.skip(f"needs {name}")
    return Path(path)


def ask(*argv):
    return subprocess.check_output(argv, text=True, cwd=REPOSITORY).strip()


def install_python(host, prefix):
    """Puts the system's Python under `prefix`, in which `{}` stands for its version."""
    where = (
        "import os, platform, sys; print(sys.executable, os.__file__, platform.python_version())"
    )
    executable, landmark, version = host.outside(python(where)).ok().split()
    prefix, library = Path(str(prefix).format(version)), Path(landmark).parent
    link_file(host, executable, prefix / "bin" / library.name)
    host.symlink(prefix / "bin/python3", library.name)
    host.symlink(prefix / "bin/python", library.name)
    mirror_tree(host, library, prefix / library.parent.name / library.name)
    return prefix


def install_pyenv(host):
    """Returns the prefix of its Python. The shims are pyenv's own where the machine has it."""
    root = host.home / ".pyenv"
    prefix = install_python(host, root / "versions/{}")
    host.write(root / "version", f"{prefix.name}\n")
    real = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    if (real / "libexec/pyenv").is_file():
        for part in ("libexec", "pyenv.d"):
            mirror_tree(host, real / part, root / part, copy_file)
        host.symlink(root / "bin/pyenv", "../libexec/pyenv")
        host.outside([root / "bin/pyenv", "rehash"]).ok()
    else:
        host.write(root / "shims/python3", PYENV_STAND_IN.format(root), mode=0o755)
    host.env["PYENV_ROOT"] = str(root)
    host.prepend_path(f"{root}/shims:{root}/bin")
    return prefix


def install_uv(host):
    """Returns the prefix of a Python that uv manages."""
    link_file(host, find_program("uv"), host.home / ".local/bin/uv")
    host.prepend_path(host.home / ".local/bin")
    name = f"cpython-{{}}-linux-{os.uname().machine}-gnu"
    return install_python(host, host.home / ".local/share/uv/python" / name)


def install_conda(host):
    prefix = install_python(host, host.home / "miniconda3")
    host.write(prefix / "conda-meta/history", "")
    host.env["CONDA_PREFIX"] = str(prefix)
    host.prepend_path(prefix / "bin")
    return prefix


def install_nvm(host):
    node = ask(find_program("node"), "-p", "process.execPath")
    root = host.home / ".nvm"
    prefix = root / "versions/node" / ask(node, "--version")
    link_file(host, node, prefix / "bin/node")
    host.mkdir(prefix / "lib/node_modules")
    host.write(root / "nvm.sh", "")
    host.env["NVM_DIR"] = str(root)
    host.prepend_path(prefix / "bin")
    return prefix


def install_rustup(host):
    rustup, rustc = find_program("rustup"), find_program("rustc")
    sysroot, triple = Path(ask(rustc, "--print", "sysroot")), ask(rustc, "--print", "host-tuple")
    toolchain = host.home / f".rustup/toolchains/stable-{triple}"
    for part in ("bin", f"lib/rustlib/{triple}"):
        mirror_tree(host, sysroot / part, toolchain / part)
    for library in (sysroot / "lib").glob("*.so*"):
        link_file(host, library, toolchain / "lib" / library.name)
    settings = f'version = "12"\ndefault_toolchain = "{toolchain.name}"\n'
    host.write(host.home / ".rustup/settings.toml", settings)
    for name in ("downloads", "tmp", "update-hashes"):
        host.mkdir(host.home / ".rustup" / name)
    link_file(host, rustup, host.home / ".cargo/bin/rustup")
    for proxy in ("cargo", "rustc", "rustdoc"):
        host.symlink(host.home / ".cargo/bin" / proxy, "rustup")
    host.prepend_path(host.home / ".cargo/bin")
    return toolchain


def copy_fetched_itoa(host):
    """Copies one of this project's dependencies from Cargo's cache, and returns its version."""
    packages = tomllib.loads((REPOSITORY / "Cargo.lock").read_text())["package"]
    version = next(package["version"] for package in packages if package["name"] == "itoa")
    real = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo")) / "registry"
    crates = list(real.glob(f"cache/*/itoa-{version}.crate"))
    if not crates:
        pytest.skip("needs this project's dependencies fetched")
    index = [*real.glob("index/*/config.json"), *real.glob("index/*/.cache/it/oa/itoa")]
    for path in crates + index:
        copy_file(host, path, host.home / ".cargo/registry" / path.relative_to(real))
    return version


def script(host, path, body):
    return host.write(path, f"#!/bin/sh\n{body}\n", mode=0o755)


def stand_ins(host, *programs):
    """Puts programs on PATH that do nothing."""
    for name in programs:
        script(host, host.home / "opt/stand-ins/bin" / name, "true")
    host.prepend_path(host.home / "opt/stand-ins/bin")


def assert_no_canary(host, canaries, *flags):
    """Not at their own paths, and not in a copy anywhere in the home or in a variable."""
    paths = " ".join(str(canary.path) for canary in canaries)
    search = f"cat {paths}; env; grep -rsah canary- ~ /.tideyard; true"
    outside = host.outside(f"cat {paths}").ok()
    assert all(canary.secret.strip() in outside for canary in canaries)
    assert "canary-" not in host.inside(search, *flags).ok()


def tool_wheel(host, name):
    """A package with a program that prints its name."""
    info = f"{name}-1.0.dist-info"
    files = {
        f"{name}.py": f"def main(): print({name!r})\n",
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{info}/entry_points.txt": f"[console_scripts]\n{name} = {name}:main\n",
        f"{info}/RECORD": "",
    }
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as wheel:
        for path, text in files.items():
            wheel.writestr(path, text)
    return host.write(f"{name}-1.0-py3-none-any.whl", packed.getvalue())
