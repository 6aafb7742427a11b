"""The program that the host's PATH finds is the one that runs, however it was installed."""

import shutil
import tomllib

import pytest

from harness import toolchains
from harness.toolchains import assert_no_canary, script

# Each row: the PATH entry, the program, the link to it if there is one, the files that mark the
# layout, and the files that hold a token. All are in the home.
LAYOUTS = {
    "uv tool": (
        ".local/bin",
        ".local/share/uv/tools/t/bin/tool",
        ".local/bin/tool",
        [".local/share/uv/tools/t/pyvenv.cfg"],
        [".local/share/uv/tools/t/uv-receipt.toml", ".local/share/uv/credentials/c.toml"],
    ),
    "pipx": (
        ".local/bin",
        ".local/pipx/venvs/t/bin/tool",
        ".local/bin/tool",
        [".local/pipx/venvs/t/pyvenv.cfg"],
        [".local/pipx/venvs/t/pipx_metadata.json", ".local/pipx/venvs/t/pip.conf"],
    ),
    "npm prefix": (
        ".npm-global/bin",
        ".npm-global/lib/node_modules/t/cli.js",
        ".npm-global/bin/tool",
        [],
        [".npm-global/etc/npmrc"],
    ),
    "npm in .local": (
        ".local/bin",
        ".local/lib/node_modules/@a/t/bin/cli.js",
        ".local/bin/tool",
        [".local/lib/node_modules/@a/t/package.json"],
        [".local/lib/node_modules/@a/t/.npmrc", ".local/etc/npmrc"],
    ),
    "mise activate": (
        ".local/share/mise/installs/t/1.0/bin",
        ".local/share/mise/installs/t/1.0/bin/tool",
        None,
        [],
        [
            ".local/share/mise/installs/node/22/etc/npmrc",
            ".local/share/mise/plugins/t/.git/config",
            ".config/mise/age.txt",
        ],
    ),
    "asdf": (
        ".asdf/shims",
        ".asdf/installs/t/1.0/bin/tool",
        ".asdf/shims/tool",
        [],
        [".asdf/plugins/t/.git/config", ".asdf/.git/config", ".asdfrc", ".tool-versions"],
    ),
    "pyenv": (
        ".pyenv/shims",
        ".pyenv/versions/3/bin/tool",
        ".pyenv/shims/tool",
        [".pyenv/libexec/pyenv"],
        [".pyenv/.git/config", ".pyenv/versions/3/pip.conf"],
    ),
    "rbenv": (
        ".rbenv/shims",
        ".rbenv/versions/3/bin/tool",
        ".rbenv/shims/tool",
        [".rbenv/shims/ruby"],
        [".rbenv/vars", ".rbenv/plugins/p/.git/config", ".gem/credentials"],
    ),
    "nvm": (
        ".nvm/versions/node/v22/bin",
        ".nvm/versions/node/v22/lib/node_modules/t/cli.js",
        ".nvm/versions/node/v22/bin/tool",
        [".nvm/versions/node/v22/bin/node"],
        [".nvm/versions/node/v22/etc/npmrc", ".nvm/.git/config"],
    ),
    "volta": (
        ".volta/bin",
        ".volta/tools/image/t/1/bin/tool",
        ".volta/bin/tool",
        [],
        [".volta/hooks.json", ".volta/tools/image/node/22/etc/npmrc"],
    ),
    "sdkman": (
        ".sdkman/candidates/kotlin/2.0/bin",
        ".sdkman/candidates/kotlin/2.0/bin/tool",
        None,
        [],
        [".sdkman/etc/config", ".sdkman/candidates/kotlin/2.0/gradle.properties"],
    ),
    "go": ("go/bin", "go/bin/tool", None, [], ["go/src/private/.env"]),
    "cargo": (".cargo/bin", ".cargo/bin/tool", None, [], [".cargo/credentials.toml"]),
    "bun": (
        ".bun/bin",
        ".bun/install/global/node_modules/t/cli.js",
        ".bun/bin/tool",
        [],
        [".bunfig.toml", ".bun/install/global/bunfig.toml"],
    ),
    "deno": (".deno/bin", ".deno/bin/tool", None, [], [".deno/deployctl/credentials.json"]),
    "pnpm": (".local/share/pnpm", ".local/share/pnpm/tool", None, [], [".config/pnpm/rc"]),
    "conda": (
        "miniconda3/bin",
        "miniconda3/bin/tool",
        None,
        ["miniconda3/conda-meta/history"],
        ["miniconda3/.condarc", "miniconda3/pkgs/urls.txt", "miniconda3/envs/e/conda-meta/state"],
    ),
    "homebrew": (
        ".linuxbrew/bin",
        ".linuxbrew/Cellar/t/1/bin/tool",
        ".linuxbrew/bin/tool",
        [".linuxbrew/bin/brew"],
        [".linuxbrew/etc/my.cnf", ".linuxbrew/Homebrew/Library/Taps/a/b/.git/config"],
    ),
    "shared prefix": (
        "local/bin",
        "local/lib/node_modules/t/cli.js",
        "local/bin/tool",
        ["local/bin/node"],
        ["local/etc/rclone.conf", "local/src/app/.env"],
    ),
    "opt": ("opt/t/bin", "opt/t/bin/tool", None, [], ["opt/t/etc/t.conf", "opt/t/.env"]),
    "link into opt": ("bin", "opt/t/libexec/tool", "bin/tool", [], ["opt/t/var/db", "bin/notes"]),
}
URL = "url = https://me:{}@git.example.test/r\n"


@pytest.mark.as_root_too
@pytest.mark.parametrize("name", LAYOUTS)
def test_tool_runs_without_its_credentials(host, name):
    entry, program, link, marks, secrets = LAYOUTS[name]
    script(host, host.home / program, f"echo {name}")
    if link:
        host.symlink(host.home / link, host.home / program)
    for mark in marks:
        host.write(host.home / mark, "")
    canaries = [host.plant(host.home / path, URL) for path in secrets]
    host.prepend_path(host.home / entry)

    result = host.inside(["tool"])
    assert (result.ok(), result.err) == (name, "")
    assert_no_canary(host, canaries)
    assert host.inside(["tool"], "--no-toolchains").code == 127


def test_links_on_the_way_to_a_version_are_kept(host):
    """As fnm's for each shell, and as a link to one of Nix's profiles."""
    prefix = host.home / ".local/share/fnm/node-versions/v99/installation"
    script(host, prefix / "bin/node", "echo v99")
    host.mkdir(prefix / "lib/node_modules")
    host.prepend_path(host.symlink(host.root / "run/fnm_multishells/1", prefix) / "bin")
    profile = host.symlink(host.home / ".nix-profile", "/usr")
    host.prepend_path(profile / "sbin")
    assert host.inside(f"node && test -d {profile}/sbin").ok() == "v99"


def test_script_that_is_withheld_is_named_where_another_runs(host):
    canary = host.plant(host.home / "bin/deploy", "#!/bin/sh\nTOKEN={}\n")
    canary.path.chmod(0o755)
    own = script(host, host.home / "bin/uname", "echo mine")
    host.prepend_path(own.parent)

    result = host.inside(["uname"])
    assert result.ok() == "Linux"
    assert f"--readable-root {own}" in result.err
    assert "deploy" not in result.err
    assert f"--readable-root {own}" in str(
        host.mcp().call("run_command", command="uname")["warnings"]
    )
    assert_no_canary(host, [canary])
    granted = host.inside(["uname"], "--readable-root", own)
    assert (granted.ok(), granted.err) == ("mine", "")


def test_link_that_leaves_a_toolchain_is_followed_or_named(host):
    node = script(host, host.home / "apps/n22/bin/node", "echo v22")
    host.mkdir(host.home / "apps/n22/lib/node_modules")
    host.prepend_path(host.symlink(host.home / "opt/tools/bin/node", node).parent)
    result = host.inside(["node"])
    assert (result.ok(), result.err) == ("v22", "")

    # As `npm link` leaves it.
    package = script(host, host.home / "src/tool/cli", "echo mine").parent
    host.symlink(host.home / ".npm-global/lib/node_modules/tool", package)
    linked = host.symlink(host.home / ".npm-global/bin/uname", "../lib/node_modules/tool/cli")
    host.prepend_path(linked.parent)
    result = host.inside(["uname"])
    assert (result.ok(), f"--readable-root {linked}," in result.err) == ("Linux", True)
    granted = host.inside(["uname"], "--readable-root", linked)
    assert (granted.ok(), granted.err) == ("mine", "")


def test_workspaces_link_is_warned_of_and_grants_nothing(host):
    prefix = host.home / "pythons/3.99"
    interpreter = script(host, prefix / "bin/python3", "echo 3.99")
    for name in ("lib", "include"):
        host.mkdir(prefix / name)
    link = host.symlink(".venv/bin/python3", interpreter)
    host.prepend_path(link.parent)
    result = host.inside(["test", "-e", interpreter])
    assert (result.code, f"runs in place of {link}," in result.err) == (1, True)
    assert str(prefix) not in result.err
    granted = host.inside(["python3"], "--readable-root", prefix)
    assert (granted.ok(), granted.err) == ("3.99", "")
    link.unlink()
    host.symlink(link, "/usr/bin/python3")
    assert host.inside(["true"]).err == ""


def test_compiled_program_is_shown_alone_and_may_become_a_link(host):
    program = host.home / ".local/bin/say"
    toolchains.link_file(host, shutil.which("echo"), program)
    key = host.plant(host.home / ".ssh/id_ed25519")
    key.path.chmod(0o755)
    host.symlink(program.with_name("key"), key.path)
    host.prepend_path(program.parent)
    assert host.inside(["say", "file"]).ok() == "file"
    assert_no_canary(host, [key])

    version = host.mkdir(host.home / ".local/share/say") / "2.0"
    program.rename(version)
    host.symlink(program, version)
    assert host.inside(["say", "link"]).ok() == "link"


@pytest.mark.needs("cc")
@pytest.mark.parametrize("prefix", [".local", "apps/tool"])
def test_compiled_program_keeps_its_own_libraries(host, prefix):
    """The system has a zlib too, which would be loaded in its place."""
    root = host.home / prefix
    host.write("z.c", 'const char *zlibVersion() { return "mine"; }')
    host.write(
        "main.c", "#include <stdio.h>\nchar *zlibVersion(); int main() { puts(zlibVersion()); }"
    )
    host.outside(
        f"mkdir -p {root}/bin {root}/lib"
        f" && cc -shared -Wl,-soname,libz.so.1 z.c -o {root}/lib/libz.so.1.0"
        f" && ln -s libz.so.1.0 {root}/lib/libz.so.1"
        f" && cc main.c {root}/lib/libz.so.1 '-Wl,-rpath,$ORIGIN/../lib' -o {root}/bin/tool"
    ).ok()
    host.prepend_path(root / "bin")
    names = ["lib/notes", "share/tools/a", "etc/tool/a", "bin/deploy"]
    if prefix == ".local":
        names.append("share/tool/login")
    else:
        modules = host.write(root / "share/tool-4.1/modules", "shown")
        assert host.inside(["cat", modules]).ok() == "shown"
    canaries = [host.plant(root / name) for name in names]
    assert host.inside(["tool"]).ok() == "mine"
    assert_no_canary(host, canaries)


def test_substitute_is_named_in_a_crowded_directory_too(host):
    own = script(host, host.home / "bin/uname", "echo mine")
    for number in range(300):
        host.write(own.with_name(f"script-{number}"), "")
    host.prepend_path(own.parent)
    assert f"--readable-root {own}" in host.inside(["uname"]).err


def test_uv_chooses_the_python_that_it_does_outside(host):
    """No such version is installed, so uv names the one that it was asked for."""
    toolchains.link_file(host, toolchains.find_program("uv"), host.home / ".local/bin/uv")
    host.prepend_path(host.home / ".local/bin")
    find = "uv venv --offline /tmp/venv"
    pin = host.write(host.home / ".config/uv/.python-version", "3.97\n")
    assert "3.97" in host.inside(find).err
    pin.unlink()
    host.inside(find).ok()
    host.write(host.root / ".python-version", "3.98\n")
    assert "3.98" in host.inside(find).err
    assert "3.99" in host.inside(find, env={"UV_PYTHON": "3.99"}).err


def test_what_pip_installed_for_the_user_runs(host):
    site = host.outside("python3 -m site --user-site").out.strip()
    host.write(f"{site}/greeter.py", "def main(): print('hello')\n")
    launcher = (
        "import sys\nfrom greeter import main\nif __name__ == '__main__':\n    sys.exit(main())\n"
    )
    host.write(host.home / ".local/bin/greet", f"#!/usr/bin/python3\n{launcher}", mode=0o755)
    host.prepend_path(host.home / ".local/bin")
    assert host.inside(f"greet && touch {site}/own.py").ok() == "hello"


def test_prefixs_settings_are_empty_also_after_the_host_replaces_them(host):
    prefix = host.home / ".nvm/versions/node/v99"
    host.prepend_path(script(host, prefix / "bin/node", "true").parent)
    host.mkdir(prefix / "lib/node_modules")
    npmrc = host.plant(prefix / "etc/npmrc").path
    server = host.mcp()
    for _ in range(2):
        result = server.call("run_command", command=f"cat {npmrc}")
        assert (result["exit_code"], result["output"]) == (0, "")
        host.plant(npmrc.with_name("new")).path.rename(npmrc)


def test_java_home_is_the_jdk_inside_too(host):
    jdk = host.home / ".jdks/21"
    script(host, jdk / "bin/java", "echo 21")
    host.write(jdk / "release", "")
    assert host.inside("$JAVA_HOME/bin/java", env={"JAVA_HOME": str(jdk)}).ok() == "21"


def test_version_chosen_above_the_workspace_holds(host):
    for path in (".pyenv/libexec/pyenv", ".pyenv/versions/3.9/x", ".pyenv/shims/python3"):
        host.write(host.home / path, "")
    host.prepend_path(host.home / ".pyenv/shims")
    search = 'until cat .python-version 2>/dev/null || [ "$PWD" = / ]; do cd ..; done'
    chooser = host.write(host.home / ".python-version", "3.9\n")
    assert host.inside(search).ok() == "3.9"

    chooser.unlink()
    host.symlink(host.root / ".python-version", host.plant(host.elsewhere / "secret").path)
    assert "canary" in host.outside(search).ok()
    assert host.inside(search).ok() == ""


def test_mise_keeps_its_choices_and_loses_its_variables(host):
    script(host, host.home / ".local/share/mise/shims/node", "true")
    host.prepend_path(host.home / ".local/share/mise/shims")
    config = host.plant(
        host.home / ".config/mise/config.toml",
        '[tools]\nnode = "20"\ngo = "1.22"\n"ubi:a/b" = {{ version = "1", token = "{0}" }}\n'
        '[env]\nKEY = "{0}"\n[settings]\ngithub_token = "{0}"\nexperimental = true\n',
    )
    host.write(host.home / ".tool-versions", "go 1.23 # newer\n")
    assert tomllib.loads(host.inside(["cat", config.path]).ok()) == {
        "tools": {"node": "20", "go": ["1.23"], "ubi:a/b": {"version": "1"}},
        "settings": {"experimental": True},
    }


@pytest.mark.as_root_too
def test_mavens_own_settings_lose_their_passwords(host):
    maven = host.home / "apache-maven"
    script(host, maven / "bin/mvn", f"cat {maven}/conf/settings.xml")
    host.mkdir(maven / "boot")
    host.plant(maven / "conf/settings.xml", toolchains.MAVEN_SETTINGS)
    host.prepend_path(maven / "bin")
    assert "canary" in host.outside(["mvn"]).ok()
    seen = host.inside(["mvn"]).ok()
    assert "https://maven.example.test/" in seen
    assert "canary" not in seen


@pytest.mark.needs("npm")
def test_npm_installs_globally_into_the_sandboxs_home(host):
    host.write("hi/package.json", '{"name": "hi", "version": "1.0.0", "bin": {"hi": "hi.sh"}}')
    script(host, "hi/hi.sh", "echo hi")
    host.inside("npm install --global --offline ./hi").ok()
    assert host.inside(["hi"]).ok() == "hi"
    assert not (host.home / ".local/bin/hi").exists()


def test_uv_installs_a_tool_beside_the_hosts(host):
    toolchains.link_file(host, toolchains.find_program("uv"), host.home / ".local/bin/uv")
    host.prepend_path(host.home / ".local/bin")
    install = "uv tool install --offline --python /usr/bin/python3 {}"
    host.outside(install.format(toolchains.tool_wheel(host, "theirs"))).ok()
    host.inside(install.format(toolchains.tool_wheel(host, "ours"))).ok()
    assert host.inside("theirs && ours").ok().split() == ["theirs", "ours"]
    assert not (host.home / ".local/bin/ours").exists()
