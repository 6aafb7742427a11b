"""A home with ten toolchains and their caches, laid out as their installers do.

A launch reads only the layout, so the files are empty.
"""

from pathlib import Path

UV_TOOLS = ("ruff", "pre-commit", "mypy")
HOOK_REPOSITORIES = 8
NODE = ".nvm/versions/node/v22.0.0"
SDKS = ".sdkman/candidates"

# Each toolchain's directory on PATH, and its files with those of its caches.
TOOLCHAINS = {
    ".local/bin": [".local/bin/uv", ".cache/uv/archive-v0/a", ".cache/pre-commit/db.db"],
    ".pyenv/shims": [
        ".pyenv/shims/python3",
        ".pyenv/libexec/pyenv",
        ".pyenv/versions/3.12/bin/python3",
        ".cache/pip/http-v2/a",
    ],
    f"{NODE}/bin": [
        f"{NODE}/bin/node",
        f"{NODE}/lib/node_modules/npm/package.json",
        ".npm/_cacache/a",
        ".npm/_logs/a",
        ".cache/ms-playwright/chromium-1/a",
    ],
    ".local/share/pnpm": [".local/share/pnpm/pnpm", ".local/share/pnpm/store/v10/a"],
    ".local/share/mise/shims": [
        ".local/share/mise/shims/ruby",
        ".local/share/mise/installs/ruby/3/a",
    ],
    ".cargo/bin": [
        ".cargo/bin/rustup",
        ".cargo/bin/cargo",
        ".rustup/toolchains/stable/a",
        ".cargo/registry/cache/a",
    ],
    "sdk/go/bin": [
        "sdk/go/bin/go",
        "sdk/go/pkg/tool/a",
        "sdk/go/src/a",
        "go/pkg/mod/cache/download/a",
    ],
    f"{SDKS}/java/21/bin": [
        f"{SDKS}/java/21/bin/java",
        f"{SDKS}/java/21/release",
        ".m2/repository/a",
    ],
    f"{SDKS}/gradle/8/bin": [
        f"{SDKS}/gradle/8/bin/gradle",
        f"{SDKS}/gradle/8/lib/a",
        ".gradle/caches/modules-2/metadata-2.106/module-metadata.bin",
        ".gradle/wrapper/dists/a",
    ],
    ".bun/bin": [".bun/bin/bun", ".bun/install/cache/a"],
}
SETTINGS = {
    ".npmrc": "registry=https://npm.example.test/\n//npm.example.test/:_authToken=secret\n",
    ".config/mise/config.toml": '[tools]\nruby = "3"\n',
}


def install(home: Path) -> list[str]:
    """Returns the directories for PATH."""
    files = {path: "" for paths in TOOLCHAINS.values() for path in paths} | SETTINGS
    for number in range(HOOK_REPOSITORIES):
        config = f'[remote "origin"]\n\turl = https://git.example.test/{number}\n'
        files[f".cache/pre-commit/repo{number}/.git/config"] = config
    for tool in UV_TOOLS:
        files |= {
            f".local/share/uv/tools/{tool}/{path}": "" for path in ("pyvenv.cfg", f"bin/{tool}")
        }
    for path, text in files.items():
        (home / path).parent.mkdir(parents=True, exist_ok=True)
        (home / path).write_text(text)
        (home / path).chmod(0o755)
    for tool in UV_TOOLS:
        (home / ".local/bin" / tool).symlink_to(home / f".local/share/uv/tools/{tool}/bin/{tool}")
    return [str(home / directory) for directory in TOOLCHAINS]
