"""`push_file` and `pull_file`, whose host side is confined to what the default sandbox may do."""

import contextlib
import hashlib
import os
import random
import stat

import pytest

from harness.client import warnings_of
from harness.observe import PATIENCE, peak_memory, snapshot, wait_until
from harness.repos import git, make_repository
from harness.sandboxes import Launched, data_of

once = pytest.mark.only_as("user")
MIB = 1 << 20
SETID = stat.S_ISUID | stat.S_ISGID
ODD_NAMES = ["with space", "quo'te\"s", "-rf", "new\nline", "é漢字", "$x;*", "..dots", "n" * 255]


@pytest.fixture
def sandbox(server):
    return Launched(server)


def push(sandbox, local, remote):
    return sandbox.begin("push_file", local_path=local, sandbox_path=remote)


def pull(sandbox, remote, local):
    return sandbox.begin("pull_file", local_path=local, sandbox_path=remote)


def contents(directory):
    """Each path below `directory`, with a file's bytes or a link's target."""

    def content(path):
        if path.is_symlink():
            return os.readlink(path)
        return None if path.is_dir() else path.read_bytes()

    return {str(path.relative_to(directory)): content(path) for path in directory.rglob("*")}


def mode(path):
    return stat.S_IMODE(path.lstat().st_mode)


def digest(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@pytest.mark.portable
def test_default_sandbox_needs_no_id(host, server):
    server.output("mkdir /tmp/made && echo plot > /tmp/made/a")
    assert server.call("pull_file", sandbox_path="/tmp/made", local_path="out")["size"] == 5
    assert host.read("out/a") == "plot\n"
    server.call("push_file", local_path="out/a", sandbox_path="/tmp/b")
    assert server.output("cat /tmp/b out/a") == "plot\nplot"


@once
def test_default_sandbox_copies_nothing_onto_or_into_itself(host, server, canary):
    inode = host.write("tree/a", "a").stat().st_ino
    for tool, arguments in (
        ("push_file", {"local_path": "tree", "sandbox_path": "tree/inner"}),
        ("pull_file", {"sandbox_path": ".", "local_path": "tree/inner"}),
    ):
        assert "into itself" in server.error(tool, **arguments).message
        assert server.call(tool, local_path="tree/a", sandbox_path="./tree/a")["size"] == 0
        assert server.error(tool, local_path="gone", sandbox_path="gone").code == "not_found"
        outside = server.error(tool, local_path=str(canary.path), sandbox_path="tree/a")
        assert outside.code == "permission_denied"
    assert (contents(host.path("tree")), host.path("tree/a").stat().st_ino) == ({"a": b"a"}, inode)


@pytest.mark.any_engine
@pytest.mark.portable
class TestCopying:
    @pytest.mark.parametrize("data", [b"", bytes(range(256)) * 1000], ids=["empty", "binary"])
    def test_file_goes_in_and_comes_back(self, host, sandbox, data):
        source = host.write("source", data)
        assert push(sandbox, "source", "new/parents/in").data()["size"] == len(data)
        assert sandbox.output("sha256sum < /workspace/new/parents/in").split()[0] == digest(source)
        sandbox.output("printf x >> new/parents/in")
        assert pull(sandbox, "new/parents/in", "more/parents/out").data()["size"] == len(data) + 1
        assert host.path("more/parents/out").read_bytes() == data + b"x"
        assert source.read_bytes() == data
        for path in ("more", "more/parents/out"):
            assert host.path(path).stat().st_uid == host.user.uid

    def test_absolute_paths_and_replacing_a_longer_file(self, host, sandbox):
        target = host.write("target", "a much longer text")
        sandbox.output("echo another long text > /tmp/file")
        push(sandbox, host.write("short", "short"), "/tmp/file").data()
        pull(sandbox, "/tmp/file", target).data()
        assert target.read_text() == "short"
        assert sorted(os.listdir(host.workspace)) == ["short", "target"]

    @pytest.mark.as_root_too
    def test_directory_goes_in_and_comes_back(self, host, sandbox):
        host.write("tree/a", "123")
        host.write("tree/.hidden/deep/er/b", "4567")
        host.write("tree/empty-file", "")
        host.mkdir("tree/empty-directory")
        assert push(sandbox, "tree", "copy").data()["size"] == 7
        assert sandbox.output("cat copy/a copy/.hidden/deep/er/b") == "1234567"
        assert pull(sandbox, "copy", "back").data()["size"] == 7
        assert contents(host.path("back")) == contents(host.path("tree"))

    def test_directories_merge(self, host, sandbox):
        host.write("tree/sub/both", "host")
        host.write("tree/sub/host-only", "host")
        sandbox.output("mkdir -p tree/sub; cd tree/sub; echo in > both; echo in > sandbox-only")
        push(sandbox, "tree", "tree").data()
        assert sandbox.output("cat tree/sub/{both,host-only,sandbox-only}") == "hosthostin"
        sandbox.output("cd tree/sub; rm host-only; printf changed > both")
        pull(sandbox, "tree", "tree").data()
        assert contents(host.path("tree/sub")) == {
            "both": b"changed",
            "host-only": b"host",
            "sandbox-only": b"in\n",
        }

    @once
    def test_whole_workspaces(self, host, sandbox):
        host.write("a", "a")
        push(sandbox, ".", ".").data()
        sandbox.output("cp a b")
        pull(sandbox, "/workspace", host.workspace).data()
        assert contents(host.workspace) == {"a": b"a", "b": b"a"}

    @once
    def test_path_names_the_destination_and_not_a_directory_to_copy_into(self, host, sandbox):
        host.write("file", "host")
        host.write("directory/kept", "host")
        sandbox.output("mkdir directory; echo in > directory/kept; echo in > file")
        before = contents(host.workspace)
        for source, target in [("file", "directory"), ("directory", "file")]:
            assert target in push(sandbox, source, target).error().message
            assert target in pull(sandbox, source, target).error().message
        assert contents(host.workspace) == before
        assert sandbox.output("cat file directory/*; ls -A directory") == "in\nin\nkept"

    @once
    def test_missing_source_is_named_and_nothing_is_made(self, host, sandbox):
        for transfer in (push, pull):
            error = transfer(sandbox, "missing", "parent/copy").error()
            assert error.code == "not_found"
            assert "missing" in error.message
        assert (os.listdir(host.workspace), sandbox.output("ls -A")) == ([], "")

    @once
    def test_odd_names(self, host, sandbox):
        for name in [*ODD_NAMES, os.fsdecode(b"latin-\xe9")]:
            host.write(f"tree/{name}/{name}", os.fsencode(name))
        push(sandbox, "tree", "tree").data()
        pull(sandbox, "tree", "back").data()
        assert contents(host.path("back")) == contents(host.path("tree"))
        for name in ODD_NAMES:
            push(sandbox, f"tree/{name}/{name}", name).data()
            pull(sandbox, name, name).data()
            assert host.read(name) == name

    @pytest.mark.requires("native")
    @once
    def test_more_files_and_directories_than_descriptors(self, host):
        for number in range(600):
            host.write(f"tree/{number}/file", str(number))
        limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh"]
        sandbox = Launched(host.connect([*limited, *host.mcp_argv()]))
        push(sandbox, "tree", "tree").data()
        pull(sandbox, "tree", "back").data()
        assert contents(host.path("back")) == contents(host.path("tree"))

    @once
    @pytest.mark.requires("bulk")
    def test_big_file_is_streamed(self, host, server, sandbox):
        source, block = host.write("big", b""), random.randbytes(MIB + 1)
        with source.open("wb") as file:
            file.writelines([block] * 200)
        before = peak_memory(server.process.pid)
        assert push(sandbox, "big", "big").data()["size"] == 200 * len(block)
        assert pull(sandbox, "big", "back").data()["size"] == 200 * len(block)
        assert digest(host.path("back")) == digest(source)
        assert peak_memory(server.process.pid) - before < 64 * MIB

    @pytest.mark.requires("native")
    @once
    @pytest.mark.parametrize("argument", ["local_path", "sandbox_path"])
    def test_nul_in_a_path_is_refused(self, host, sandbox, argument):
        host.write("a", "")
        sandbox.output("touch a")
        arguments = {"local_path": "a", "sandbox_path": "a", argument: "a\0b"}
        for tool in ("push_file", "pull_file"):
            assert sandbox.error(tool, **arguments).code == "invalid_argument"


@pytest.mark.any_engine
@pytest.mark.portable
class TestModes:
    @pytest.mark.as_root_too
    def test_permissions_are_kept_both_ways(self, host, sandbox):
        modes = {"script": 0o755, "private": 0o600, "plain": 0o644, "frozen": 0o444}
        for name, bits in modes.items():
            host.write(f"tree/{name}", "#!/bin/sh\necho ran\n", mode=bits)
        push(sandbox, "tree", "tree").data()
        push(sandbox, "tree/script", "alone").data()
        assert sandbox.output("tree/script; ./alone; stat -c %a tree/private") == "ran\nran\n600"
        pull(sandbox, "tree", "back").data()
        assert {name: mode(host.path("back") / name) for name in modes} == modes

    @pytest.mark.as_root_too
    def test_read_only_directory_arrives_with_its_files(self, host, sandbox):
        sandbox.output("mkdir -p tree/frozen; printf x > tree/frozen/file; chmod 555 tree/frozen")
        pull(sandbox, "tree", "tree").data()
        assert host.read("tree/frozen/file") == "x"
        host.path("tree/frozen").chmod(0o555)
        push(sandbox, "tree", "again").data()
        assert sandbox.output("cat again/frozen/file") == "x"

    @pytest.mark.as_root_too
    def test_push_drops_setuid_and_setgid(self, host, sandbox):
        assert mode(host.write("tree/program", "", mode=0o6755)) == 0o6755
        push(sandbox, "tree", "tree").data()
        push(sandbox, "tree/program", "alone").data()
        assert sandbox.output("stat -c %a tree/program alone") == "755\n755"

    @pytest.mark.requires("mounts")
    @pytest.mark.as_root_too
    def test_pull_drops_setuid_and_setgid(self, host):
        # A sandbox may be unable to set these bits, but it can name a file that has them.
        program = host.write(host.elsewhere / "tree/program", "", mode=0o6755)
        sandbox = Launched(host.mcp("--readable-root", host.elsewhere))
        assert sandbox.output(f"stat -c %a {program}") == "6755"
        pull(sandbox, program.parent, "tree").data()
        pull(sandbox, program, "alone").data()
        assert (mode(host.path("tree/program")), mode(host.path("alone"))) == (0o755, 0o755)

    @pytest.mark.as_root_too
    def test_pull_over_a_setuid_file_does_not_inherit_the_bit(self, host, sandbox):
        program = host.write("program", "old", mode=0o6755)
        sandbox.output("printf new > program")
        pull(sandbox, "program", "program").data()
        assert (program.read_text(), mode(program) & SETID) == ("new", 0)


class TestLinks:
    @pytest.mark.portable
    def test_links_in_a_directory_are_copied_as_links(self, host, sandbox):
        host.write("tree/sub/file", "text")
        links = {"to-file": "sub/file", "to-directory": "sub", "dangling": "no", "loop": "loop"}
        for name, target in links.items():
            host.symlink(f"tree/{name}", target)
        push(sandbox, "tree", "tree").data()
        assert sandbox.output("readlink tree/to-file; cat tree/to-file") == "sub/file\ntext"
        for _ in range(2):
            assert not warnings_of(pull(sandbox, "tree", "back").data())
            assert contents(host.path("back")) == contents(host.path("tree"))

    def test_pushed_directory_brings_nothing_that_its_links_point_at(self, host, sandbox, canary):
        host.symlink("tree/to-file", canary.path)
        host.symlink("tree/to-directory", host.elsewhere)
        push(sandbox, "tree", "tree").data()
        assert sandbox.output("readlink tree/to-file") == str(canary.path)
        assert canary.secret not in sandbox.run("cat tree/to-file tree/to-directory/*")["output"]

    def test_push_follows_a_named_link_only_as_far_as_the_grants(self, host, sandbox, canary):
        host.write("file", "inside")
        host.symlink("in", "file")
        host.symlink("out", canary.path)
        push(sandbox, "in", "copy").data()
        assert sandbox.output("cat copy") == "inside"
        assert push(sandbox, "out", "copy").error().code == "permission_denied"
        assert sandbox.output("cat copy") == "inside"

    def test_pull_leaves_out_links_that_could_lead_away(self, host, sandbox, canary):
        unsafe = {"absolute": canary.path, "upward": "../../x", "hidden": "sub/../../x"}
        sandbox.output("mkdir -p tree/sub; touch tree/a..b; ln -s a..b tree/safe; mkfifo tree/pipe")
        sandbox.output("ln -s ../a..b tree/sub/up-but-inside")
        for name, target in unsafe.items():
            sandbox.output(f"ln -s {target} tree/{name}")
        warnings = warnings_of(pull(sandbox, "tree", "tree").data())
        assert sorted(os.listdir(host.path("tree"))) == ["a..b", "safe", "sub"]
        assert os.readlink(host.path("tree/sub/up-but-inside")) == "../a..b"
        for name in (*unsafe, "pipe"):
            assert name in warnings

    def test_pulled_links_cannot_climb_out_through_each_other(self, host, sandbox):
        # Read as text, `second` ends at tree/sub. Followed, it ends above the tree.
        sandbox.output("mkdir -p tree/sub; cd tree; ln -s .. sub/first; ln -s sub/first/.. second")
        assert sandbox.output("realpath tree/second") == "/workspace"
        pull(sandbox, "tree", "tree").data()
        tree = host.path("tree")
        assert [path for path in tree.rglob("*") if not path.resolve().is_relative_to(tree)] == []

    @pytest.mark.portable
    def test_named_link_in_the_sandbox_is_never_resolved_on_the_host(self, host, sandbox, canary):
        sandbox.output(f"ln -s {canary.path} out; printf inside > file; ln -s /workspace/file in")
        assert pull(sandbox, "out", "copy").error().code == "not_found"
        assert os.listdir(host.workspace) == []
        host.write("file", "changed")
        push(sandbox, "file", "out").request.result()
        assert canary.intact
        pull(sandbox, "in", "copy").data()
        assert contents(host.workspace)["copy"] == b"inside"

    @pytest.mark.parametrize("named", ["tree", "tree/to-file", "tree/to-directory/secret.txt"])
    @pytest.mark.as_root_too
    def test_pull_does_not_write_through_a_link_on_the_host(self, host, sandbox, canary, named):
        host.symlink("tree/to-file", canary.path)
        host.symlink("tree/to-directory", host.elsewhere)
        sandbox.output("mkdir -p tree/to-directory; cd tree; touch to-file to-directory/secret.txt")
        before = snapshot(host.elsewhere)
        # Refusing and replacing the link are both safe.
        pull(sandbox, named, named).request.result()
        assert snapshot(host.elsewhere) == before
        pull(sandbox, named, "fresh").data()
        assert host.path("fresh").exists()

    @pytest.mark.as_root_too
    def test_pull_does_not_write_through_a_hard_link(self, host, sandbox, canary):
        os.link(canary.path, host.path("file"))
        sandbox.output("printf new > file")
        pull(sandbox, "file", "file").data()
        assert (host.read("file"), canary.intact) == ("new", True)

    @pytest.mark.portable
    @once
    def test_pipes_and_devices_do_not_hang_a_transfer(self, host, sandbox):
        host.write("tree/file", "")
        os.mkfifo(host.path("tree/pipe"), 0o666)
        host.user.own(host.path("tree/pipe"))
        sandbox.output("mkfifo pipe")
        push(sandbox, "tree/pipe", "copy").error()
        pull(sandbox, "pipe", "copy").error()
        pull(sandbox, "/dev/zero", "copy").error()
        assert os.listdir(host.workspace) == ["tree"]
        assert "pipe" in warnings_of(push(sandbox, "tree", "tree").data())
        assert sandbox.output("ls tree") == "file"


class TestConfinement:
    @pytest.mark.requires("mounts")
    @pytest.mark.portable
    def test_push_from_outside_needs_a_grant(self, host, sandbox, canary, way_out):
        for source in (way_out, f"{way_out}/secret.txt"):
            assert push(sandbox, source, "copy").error().code == "permission_denied"
        assert sandbox.output("ls -A") == ""
        granted = Launched(host.mcp("--readable-root", host.elsewhere))
        push(granted, f"{way_out}/secret.txt", "copy").data()
        assert granted.output("cat copy") == canary.secret

    @pytest.mark.usefixtures("canary")
    def test_pull_to_outside_needs_a_writable_grant(self, host, way_out):
        def pulls(*flags):
            sandbox = Launched(host.mcp(*flags))
            sandbox.output("printf new > file")
            names = ("secret.txt", "new", "parent/new")
            return [pull(sandbox, "file", f"{way_out}/{name}") for name in names]

        before = snapshot(host.elsewhere)
        assert {call.error().code for call in pulls()} == {"permission_denied"}
        readable = pulls("--readable-root", host.elsewhere)
        assert {call.error().code for call in readable} == {"permission_denied"}
        assert snapshot(host.elsewhere) == before
        assert [call.data()["size"] for call in pulls("--writable-root", host.elsewhere)] == [3] * 3
        assert host.read(host.elsewhere / "parent/new") == "new"

    def test_sibling_whose_name_starts_like_the_workspaces_is_outside(self, host, sandbox):
        canary = host.plant(f"{host.workspace}-other/secret.txt")
        sandbox.output("touch file")
        assert push(sandbox, canary.path, "copy").error().code == "permission_denied"
        assert pull(sandbox, "file", canary.path).error().code == "permission_denied"
        assert canary.intact

    def test_the_users_real_home_and_the_servers_environment_are_outside(self, host):
        key = host.plant(host.home / ".ssh/id_ed25519")
        host.env["API_TOKEN"] = key.secret
        sandbox = Launched(host.mcp())
        sources = [key.path, "~/.ssh/id_ed25519", "..", "/proc/self/environ"]
        for number, source in enumerate([*sources, f"/proc/self/root{key.path}"]):
            push(sandbox, source, f"copy{number}").request.result()
        assert sandbox.run(f"grep -r {key.secret} .")["exit_code"] == 1
        push(sandbox, host.write("allowed", key.secret), "allowed").data()
        assert sandbox.output(f"grep -rl {key.secret} .") == "./allowed"

    @pytest.mark.only_as("root")
    def test_push_cannot_read_what_only_root_may_in_a_readable_root(self, host):
        closed = host.write(host.elsewhere / "closed", "secret", mode=0o600)
        server = host.mcp("--readable-root", host.elsewhere)
        sandbox = Launched(server)
        assert server.run(f"cat {closed}")["exit_code"] == 1
        assert push(sandbox, closed, "copy").error().code == "permission_denied"
        closed.chmod(0o644)
        assert push(sandbox, closed, "copy").data()["size"] == 6

    @pytest.mark.portable
    def test_read_only_mode_pushes_but_does_not_pull(self, host):
        host.write("file", "old")
        sandbox = Launched(host.mcp("--sandbox-mode", "read-only"))
        push(sandbox, "file", "/tmp/file").data()
        assert sandbox.output("cat /tmp/file; echo new > /tmp/file") == "old"
        for target in ("file", "new"):
            error = pull(sandbox, "/tmp/file", target).error()
            assert error.code == "permission_denied"
            assert "read-only" in error.message.lower()
        assert contents(host.workspace) == {"file": b"old"}

    @pytest.mark.requires("mounts")
    @pytest.mark.portable
    @pytest.mark.as_root_too
    def test_push_writes_only_what_a_command_in_the_sandbox_could(self, host, canary):
        host.write("file", "changed")
        sandbox = Launched(host.mcp("--readable-root", host.elsewhere))
        assert push(sandbox, "file", canary.path).error().code == "permission_denied"
        assert canary.intact
        assert push(sandbox, "file", "~/file").data()["size"] == 7

    @pytest.mark.portable
    @pytest.mark.as_root_too
    def test_pull_reads_only_what_a_command_in_the_sandbox_could(self, host, sandbox, canary):
        for source in (canary.path, host.write("operators-file", "")):
            assert pull(sandbox, source, "copy").error().code == "not_found"
        assert not host.path("copy").exists()


class TestProtectedPaths:
    @pytest.mark.parametrize(
        ("source", "target"),
        [
            ("file", ".git/hooks/pre-commit"),
            ("file", ".git/config"),
            ("file", "src/../.git/config"),
            ("file", "link-to-hooks/pre-commit"),
            ("tree/.git/hooks", ".git/hooks"),
            ("tree/.git", ".git"),
            ("tree", "."),
        ],
    )
    def test_pull_cannot_plant_what_git_would_run(self, host, source, target):
        make_repository(host, host.workspace)
        host.symlink("link-to-hooks", ".git/hooks")

        def attempt(*flags):
            sandbox = Launched(host.mcp(*flags))
            sandbox.output(
                "mkdir -p tree/.git/hooks; echo '#' | tee file tree/.git/hooks/pre-commit"
            )
            return pull(sandbox, source, target)

        before = contents(host.path(".git"))
        assert attempt().error().code == "permission_denied"
        assert contents(host.path(".git")) == before
        attempt("--git", "write").data()
        assert contents(host.path(".git")) != before

    @pytest.mark.portable
    def test_hooks_path_in_effect_is_protected(self, host):
        make_repository(host, host.workspace)
        host.mkdir(".husky")
        git(host, "config", "core.hooksPath", ".husky")
        sandbox = Launched(host.mcp())
        sandbox.output("touch file")
        assert pull(sandbox, "file", ".husky/pre-commit").error().code == "permission_denied"
        assert os.listdir(host.path(".husky")) == []
        assert pull(sandbox, "file", ".husky-notes").data()["size"] == 0

    def test_pulled_commondir_is_refused(self, host):
        make_repository(host, host.workspace)
        sandbox = Launched(host.mcp())
        sandbox.output("echo ../other > file")
        call = pull(sandbox, "file", ".git/commondir")
        assert call.error().code == "permission_denied"
        assert not host.path(".git/commondir").exists()

    @pytest.mark.as_root_too
    def test_tideyards_own_files_are_protected(self, host):
        host.env["XDG_DATA_HOME"] = str(host.mkdir(host.elsewhere / "data"))
        log, config = host.path("audit.jsonl"), host.write("settings.toml", "# mine\n")
        flags = ["--audit-log", log, "--config", config, "--writable-root", host.elsewhere]
        sandbox = Launched(host.mcp(*flags))
        sandbox.output("printf '# for%s\\n' ged > file")
        for target in (log, config, data_of(host) / "FORMAT"):
            assert pull(sandbox, "file", target).error().code == "permission_denied"
            assert "forged" not in target.read_text()
        assert pull(sandbox, "file", host.elsewhere / "data/other").data()["size"] == 9


@pytest.mark.any_engine
@pytest.mark.portable
@pytest.mark.parametrize("interruption", ["cancel", "terminate", "SIGKILL"])
def test_interrupted_pull_leaves_the_old_file(host, server, sandbox, interruption):
    def bytes_written():
        """By the server and by the sandboxes below it, any of which may do the writing."""
        total, pending = 0, [server.process.pid]
        for pid in pending:
            with contextlib.suppress(OSError):
                for task in os.listdir(f"/proc/{pid}/task"):
                    pending += host.read(f"/proc/{pid}/task/{task}/children").split()
                total += int(host.read(f"/proc/{pid}/io").split()[3])
        return total

    target = host.write("target", "old")
    sandbox.output("truncate -s 16G huge")
    before = bytes_written()
    call = pull(sandbox, "huge", "target")
    wait_until(lambda: bytes_written() > before + 8 * MIB, "the pull to get going")
    assert target.stat().st_size == 3
    if interruption == "cancel":
        call.request.cancel()
        assert sandbox.output("echo alive") == "alive"
    elif interruption == "terminate":
        sandbox.call("terminate_sandbox")
        assert call.error().code == "sandbox_not_running"
    else:
        server.process.kill()
        server.process.wait(PATIENCE)
    wait_until(lambda: os.listdir(host.workspace) == ["target"], "the partial file to go")
    server.close()
    assert (target.stat().st_size, target.read_text()) == (3, "old")
