"""Git repositories, made on the host by the test's user."""

from pathlib import Path

from harness.host import probe, require

AUTHOR = "Tess Tester <tess@example.test>"


def git(host, *arguments, cwd=None):
    return host.outside(["git", *arguments], cwd=cwd).ok()


def make_repository(host, path):
    """Makes a repository with one commit, for a user whose identity is in ~/.gitconfig."""
    require("git")
    if not (host.home / ".gitconfig").exists():
        host.write(
            host.home / ".gitconfig",
            "[user]\nname = Tess Tester\nemail = tess@example.test\n[init]\ndefaultBranch = main\n",
        )
    path = host.mkdir(path)
    host.write(path / "README", "hello\n")
    host.write(path / "src/code.txt", "code\n")
    host.outside("git init -q && git add -A && git commit -qm first", cwd=path).ok()
    return path


def last_commit(host, cwd=None):
    return git(host, "log", "-1", "--format=%s by %an <%ae>", cwd=cwd)


def quarantined(host):
    """The files that Tideyard has taken out of workspaces."""
    return sorted(Path(host.env["XDG_DATA_HOME"]).glob("tideyard/quarantine/*/*"))


def without_listener(argv):
    """Runs a command as WSL2 and some runtimes do: under a seccomp listener that is taken."""
    return probe("hold_listener", *argv)
