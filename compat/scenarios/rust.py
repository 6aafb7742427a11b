"""A program with dependencies from a registry and from git, on rustup's toolchain."""

from pathlib import Path

from compat.credentials import SECRET
from compat.downloads import Crates, Rustup
from compat.lab import Lab
from compat.registries import CRATES, GIT
from compat.scenario import Scenario, Step

PACKAGES = Crates("itoa@1.0.15", "semver@1.0.26")
RUSTUP = Rustup("rustup")
CONFIG = f"""
    [source]
    crates-io.replace-with = "company"

    [registries.company]
    index = "sparse+http://{CRATES}/"
    token = "{SECRET}"

    [alias]
    quiet-run = "run --quiet"
"""
LIBRARY = {
    "Cargo.toml": 'package = { name = "answer", version = "1.0.0", edition = "2021" }\n',
    "src/lib.rs": "pub const ANSWER: u8 = 42;\n",
}
PROJECT = {
    ".gitignore": "target\n",
    "Cargo.toml": '[package]\nname = "digits"\nversion = "1.0.0"\nedition = "2021"\n',
    "src/main.rs": """
        fn digits() -> String {
            itoa::Buffer::new().format(answer::ANSWER).to_owned()
        }

        fn main() {
            println!("{}", digits());
        }

        #[test]
        fn has_two() {
            assert_eq!(digits().len(), 2);
        }
    """,
}


def prepare(lab: Lab, project: Path) -> None:
    home = lab.home
    lab.registries.add_crates(PACKAGES.path)
    toolchain = next(RUSTUP.path.glob("stable-*"))
    for part in "bin", "lib":
        home.install(toolchain / part, f".rustup/toolchains/{toolchain.name}/{part}")
    home.write(".rustup/settings.toml", f'version = "12"\ndefault_toolchain = "{toolchain.name}"\n')
    home.prepend_path(home.install(RUSTUP.path / "rustup", ".cargo/bin/rustup").parent)
    home.write(".cargo/config.toml", CONFIG)
    home.write_all(project, PROJECT)
    home.sh(
        f"""
        for proxy in cargo rustc rustdoc; do ln -s rustup ~/.cargo/bin/$proxy; done
        cargo add --git {lab.publish("answer", LIBRARY)} answer
        echo 'itoa = "1"' >> Cargo.toml && cargo fetch
        git init -q && git add -A && git commit -qm 'First version'
        """,
        project,
    )


STEPS = (
    Step("find the tools", "cargo -V; rustc --print=sysroot", r"\.rustup/toolchains"),
    Step("`cargo test` from the cache", "cargo test -q | grep -o '1 passed'", "1 passed"),
    Step("an alias in the user's config", "cargo quiet-run", "42"),
    Step(
        "fetch a new dependency",
        "echo 'semver = \"1\"' >> Cargo.toml; cargo build -q; git diff Cargo.lock",
        r'\+name = "semver"',
        [CRATES],
    ),
    Step("use it offline later", "rm -r target; cargo run -q --offline", "42"),
    Step("`cargo update` from git", "cargo update -q answer; cargo run -q", "42", [CRATES, GIT]),
    Step(
        "`cargo install`", "cargo install -q --offline --locked --debug --path .; echo done", "done"
    ),
    Step("run that tool later", "digits", "42"),
    Step("carry on outside", "cargo run -q", "42", [CRATES], on_host=True),
)
SCENARIO = Scenario("rust", prepare, STEPS, {"cc": "build-essential"}, [PACKAGES, RUSTUP])
