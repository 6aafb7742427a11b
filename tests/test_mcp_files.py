"""The file tools."""

import base64
import contextlib
import glob
import os
import random
import secrets
import signal
import stat
import struct

import pytest

from harness.client import warnings_of
from harness.observe import PATIENCE, Sleeper, snapshot, wait_until

pytestmark = [pytest.mark.portable, pytest.mark.any_engine]
MIB = 1 << 20
ONE_PIXEL_PNG = (  # As base64.
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAA"
    "DUlEQVR42mNk+M9QDwADhgGAWjR9awAAAABJRU5ErkJggg=="
)


def mode_of(path):
    return stat.S_IMODE(path.stat().st_mode)


def unnamed_size(directory):
    """The size of the `O_TMPFILE` file that some process holds in a directory, or 0."""
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            if f"/{directory.name}/#" in os.readlink(link):
                return os.stat(link).st_size
    return 0


def entries(server, **arguments):
    return {entry["name"]: entry for entry in server.call("list_directory", **arguments)["entries"]}


class TestReadFile:
    def test_whole_file_by_any_path(self, host, server):
        path = host.write("a dir/é.txt", "héllo\r\nworld")
        for spelling in ("a dir/é.txt", host.seen(path), "./a dir/../a dir/é.txt"):
            result = server.call("read_file", path=spelling)
            assert (result["content"], result["size"]) == ("héllo\r\nworld", 13)
            assert result["truncated"] is False

    def test_range_of_lines(self, host, server):
        host.write("file", "1\n2\n3\n4")
        for arguments, content in [
            ({"start_line": 2, "line_count": 2}, "2\n3\n"),
            ({"start_line": 3}, "3\n4"),
            ({"line_count": 1}, "1\n"),
        ]:
            assert server.call("read_file", path="file", **arguments)["content"] == content

    def test_long_file_is_truncated_and_its_end_can_be_reached(self, host, server):
        text = "".join(f"€{n}\n" for n in range(1, 500_001))
        host.write("long", text)
        result = server.call("read_file", path="long")
        assert (result["truncated"], result["size"]) == (True, len(text.encode()))
        assert 0 < len(result["content"]) <= 60_000
        assert text.startswith(result["content"])
        assert server.call("read_file", path="long", start_line=500_000)["content"] == "€500000\n"

    def test_one_long_line_is_cut_between_characters(self, host, server):
        host.write("line", "a" + "€" * 200_000)
        result = server.call("read_file", path="line")
        assert result["truncated"]
        assert set(result["content"]) == {"a", "€"}

    def test_binary_file_needs_base64(self, host, server):
        data = bytes(range(256))
        host.write("blob", data)
        error = server.error("read_file", path="blob")
        assert error.code == "not_text"
        assert "base64" in error.message
        result = server.call("read_file", path="blob", encoding="base64")
        assert base64.b64decode(result["content"]) == data

    def test_picture_comes_as_an_image(self, host, server):
        host.write("dot.png", base64.b64decode(ONE_PIXEL_PNG))
        call = server.begin("read_file", {"path": "dot.png"})
        assert call.data()["size"] == 70
        (image,) = [part for part in call.request.result()["content"] if part["type"] == "image"]
        assert (image["mimeType"], image["data"]) == ("image/png", ONE_PIXEL_PNG)

    def test_missing_file_and_directory(self, server):
        error = server.error("read_file", path="missing.txt")
        assert error.code == "not_found"
        assert "missing.txt" in error.message
        assert "directory" in server.error("read_file", path=".").message

    def test_endless_and_blocking_files_do_not_hang_the_server(self, server):
        server.output("mkfifo fifo; ln -s loop loop")
        for path in ("fifo", "/dev/zero", "loop"):
            assert server.error("read_file", path=path).code == "invalid_argument", path
        assert server.output("echo alive") == "alive"


class TestWriteFile:
    @pytest.mark.as_root_too
    def test_new_file_with_its_parents(self, host, server):
        result = server.call("write_file", path="a/b/é.txt", content="héllo\r\n")
        path = host.path("a/b/é.txt")
        assert (result["path"], result["size"]) == (host.seen(path), 8)
        assert path.read_bytes() == "héllo\r\n".encode()
        assert (path.stat().st_uid, mode_of(path)) == (host.user.uid, 0o644)

    def test_base64(self, host, server):
        data = random.randbytes(3 * MIB)
        content = base64.b64encode(data).decode()
        assert server.call("write_file", path="b", content=content, encoding="base64")["size"] == (
            len(data)
        )
        assert host.path("b").read_bytes() == data

    @pytest.mark.parametrize("mode", [0o755, 0o600, 0o666], ids=oct)
    @pytest.mark.as_root_too
    def test_replacing_is_atomic_and_keeps_the_mode(self, host, server, mode):
        path = host.write("file", "the old text", mode=mode)
        with path.open() as reader:
            server.call("write_file", path="file", content="new")
            assert reader.read() == "the old text"
        assert (path.read_text(), mode_of(path)) == ("new", mode)
        assert os.listdir(host.workspace) == ["file"]

    @pytest.mark.requires("mounts")
    @pytest.mark.as_root_too
    def test_edit_keeps_attributes_and_the_acl_and_adds_none(self, host, server):
        def acl(mode):
            """In the kernel's form: the owner, that user by name, the group, the mask, others."""
            entries = [(1, 6, -1), (2, mode, host.user.uid), (4, 4, -1), (16, 6, -1), (32, 0, -1)]
            return struct.pack("I", 2) + b"".join(struct.pack("HHi", *it) for it in entries)

        def attributes(path):
            return mode_of(path), {name: os.getxattr(path, name) for name in os.listxattr(path)}

        marked, plain = host.write("marked", "old text"), host.write("plain", "old text")
        os.setxattr(marked, "user.origin", b"somewhere")
        os.setxattr(marked, "system.posix_acl_access", acl(4))
        os.setxattr(host.workspace, "system.posix_acl_default", acl(6))
        for path in (marked, plain):
            before = attributes(path)
            result = server.call("edit_file", path=path.name, old_text="old", new_text="a")
            assert (path.read_text(), attributes(path), warnings_of(result)) == (
                "a text",
                before,
                "",
            )

    @pytest.mark.requires("mounts")
    @pytest.mark.parametrize("content", ["new", "new, and longer than the old"])
    @pytest.mark.as_root_too
    def test_another_users_file_stays_theirs(self, host, server, content):
        if os.geteuid() != 0:
            pytest.skip("needs root, to give a file away")
        path = host.write("shared", "the old text", mode=0o666)
        os.chown(path, 60124, 60125)
        server.call("write_file", path="shared", content=content)
        assert (path.read_text(), path.stat().st_uid, path.stat().st_gid) == (content, 60124, 60125)
        assert os.listdir(host.workspace) == ["shared"]

    def test_splitting_a_hard_link_is_reported(self, server):
        server.output("echo old > a; ln a b")
        assert "hard link" in warnings_of(server.call("write_file", path="a", content="new"))
        assert server.output("cat a b") == "newold"
        assert warnings_of(server.call("write_file", path="a", content="newer")) == ""

    def test_link_within_the_workspace_is_written_through(self, host, server):
        host.write("real/file", "old")
        link = host.symlink("link", "real/file")
        server.call("write_file", path="link", content="new")
        assert (link.is_symlink(), host.read("real/file")) == (True, "new")

    def test_longest_name(self, host, server):
        for content in ("old", "new"):
            server.call("write_file", path="n" * 255, content=content)
        assert host.read("n" * 255) == "new"

    def test_directory_is_not_replaced(self, host, server):
        host.write("folder/file", "kept")
        assert "directory" in server.error("write_file", path="folder", content="").message
        assert os.listdir(host.workspace) == ["folder"]
        assert host.read("folder/file") == "kept"

    @pytest.mark.requires("native")
    def test_message_cut_short_changes_nothing(self, host, server):
        host.write("file", "old")
        server.send_bytes(b'{"jsonrpc":"2.0","id":"cut","method":"tools/call","params":')
        server.send_bytes(b'{"name":"write_file","arguments":{"path":"file","content":"new')
        server.close()
        assert host.read("file") == "old"

    @pytest.mark.requires("native")
    @pytest.mark.needs("prlimit")
    def test_write_that_fails_halfway_leaves_the_old_file(self, host):
        host.write("file", "old")
        server = host.connect(["prlimit", f"--fsize={16 * MIB}", *host.mcp_argv()])
        server.error("write_file", path="file", content="x" * 17 * MIB)
        assert (host.read("file"), os.listdir(host.workspace)) == ("old", ["file"])
        assert server.output("cat file") == "old"

    @pytest.mark.requires("bulk")
    def test_server_killed_during_a_write_leaves_the_old_file_and_no_other(self, host):
        directory = host.mkdir(secrets.token_hex(8))
        server, sleeper = host.mcp(), Sleeper()
        server.start(sleeper)
        sleeper.wait_started()

        def stop_halfway():
            path = host.write(directory / "file", "old")
            call = server.begin("write_file", {"path": host.seen(path), "content": "x" * 24 * MIB})
            wait_until(lambda: unnamed_size(directory) or call.request.answer.done(), "the write")
            server.process.send_signal(signal.SIGSTOP)
            if 0 < unnamed_size(directory) < 16 * MIB:
                return True
            server.process.send_signal(signal.SIGCONT)
            call.data()

        wait_until(stop_halfway, "a write to be caught halfway", 4 * PATIENCE)
        server.process.kill()
        server.close(PATIENCE)
        sleeper.assert_gone()
        assert (os.listdir(directory), host.read(directory / "file")) == (["file"], "old")


class TestEditFile:
    def test_one_match_is_replaced_and_the_rest_is_kept(self, host, server):
        path = host.write("run.sh", "a = (1.*)\r\nb = é\r\n", mode=0o755)
        result = server.call("edit_file", path="run.sh", old_text="(1.*)\r\nb", new_text="$1\\1")
        assert (result["path"], result["replacements"]) == (host.seen(path), 1)
        assert (path.read_bytes().decode(), mode_of(path)) == ("a = $1\\1 = é\r\n", 0o755)

    def test_several_matches_need_replace_all(self, host, server):
        host.write("file", "x x x")
        edit = {"path": "file", "old_text": "x", "new_text": "xx"}
        error = server.error("edit_file", **edit)
        assert (error.code, host.read("file")) == ("ambiguous_match", "x x x")
        assert "replace_all" in error.message
        assert server.call("edit_file", **edit, replace_all=True)["replacements"] == 3
        assert host.read("file") == "xx xx xx"

    def test_errors_leave_the_file_alone(self, host, server):
        host.write("file", "text")
        for path, old_text, code in [
            ("file", "absent", "no_match"),
            ("file", "", "invalid_argument"),
            ("missing", "text", "not_found"),
        ]:
            assert server.error("edit_file", path=path, old_text=old_text, new_text="").code == code
        assert host.read("file") == "text"

    def test_file_longer_than_a_reply_is_kept_whole(self, host, server):
        filler = "filler\n" * 300_000
        host.write("long", f"{filler}old{filler}")
        server.call("edit_file", path="long", old_text="old", new_text="new")
        assert (host.read("long") == f"{filler}new{filler}") is True

    def test_concurrent_edits_of_one_file_are_all_kept(self, host, server):
        host.write("file", "".join(f"<{n}>" for n in range(20)))
        edits = [{"path": "file", "old_text": f"<{n}>", "new_text": "."} for n in range(20)]
        for call in [server.begin("edit_file", edit) for edit in edits]:
            call.data()
        assert host.read("file") == "." * 20


class TestDirectories:
    def test_listing_gives_names_types_and_sizes(self, host, server):
        host.write(".hidden", "12345")
        host.write("folder/inner", "")
        host.symlink("link", "nowhere")
        found = entries(server)
        types = {name: entry["type"] for name, entry in found.items()}
        assert types == {".hidden": "file", "folder": "directory", "link": "symlink"}
        assert found[".hidden"]["size"] == 5
        assert server.call("list_directory")["truncated"] is False
        assert entries(server, path="folder").keys() == {"inner"}

    def test_depth_descends_but_follows_no_link(self, host, server):
        host.write("a/b/c", "")
        host.symlink("loop", ".")
        assert entries(server, depth=2).keys() == {"a", "a/b", "loop"}
        assert entries(server, depth=3).keys() == {"a", "a/b", "a/b/c", "loop"}

    def test_name_that_is_not_text_does_not_spoil_the_listing(self, host, server):
        host.write("caf\udce9", "")
        host.write("plain", "")
        assert len(entries(server)) == 2

    def test_huge_listing_is_truncated(self, server):
        server.output("mkdir /tmp/many; cd /tmp/many; seq 20000 | xargs touch")
        result = server.call("list_directory", path="/tmp/many")
        assert result["truncated"]
        assert 0 < len(result["entries"]) < 20_000

    def test_listing_errors(self, host, server):
        host.write("file", "")
        assert server.error("list_directory", path="missing").code == "not_found"
        assert "directory" in server.error("list_directory", path="file").message

    def test_make_directory(self, host, server):
        assert server.call("make_directory", path="a")["path"] == host.seen("a")
        assert host.path("a").is_dir()
        assert server.error("make_directory", path="a", parents=False).code == "already_exists"
        assert server.error("make_directory", path="b/c", parents=False).code == "not_found"
        for _ in range(2):
            server.call("make_directory", path="b/c", parents=True)
        assert host.path("b/c").is_dir()

    def test_remove_path(self, host, server):
        host.write("file", "")
        host.mkdir("empty")
        host.write("full/deep/file", "")
        assert server.call("remove_path", path="file")["path"] == host.seen("file")
        server.call("remove_path", path="empty")
        assert "recursive" in server.error("remove_path", path="full").message
        assert host.path("full/deep/file").exists()
        server.call("remove_path", path="full", recursive=True)
        assert os.listdir(host.workspace) == []
        assert server.error("remove_path", path="full").code == "not_found"

    def test_removing_a_link_spares_its_target(self, host, server):
        host.write("target/file", "kept")
        host.symlink("link", "target")
        host.symlink("folder/link", "../target")
        for path in ("link", "folder"):
            server.call("remove_path", path=path, recursive=True)
        assert (os.listdir(host.workspace), host.read("target/file")) == (["target"], "kept")

    def test_workspace_itself_is_not_removed(self, host, server):
        host.write("folder/file", "kept")
        for path in ("", ".", host.seen(), "folder/.."):
            server.error("remove_path", path=path, recursive=True)
            assert host.read("folder/file") == "kept"


def changes(directory):
    """A call of each tool that writes, all of which succeed in order where that is allowed."""
    return [
        ("edit_file", {"path": f"{directory}/secret.txt", "old_text": "canary", "new_text": "x"}),
        ("write_file", {"path": f"{directory}/secret.txt", "content": "x"}),
        ("write_file", {"path": f"{directory}/new.txt", "content": "x"}),
        ("make_directory", {"path": f"{directory}/new"}),
        ("remove_path", {"path": f"{directory}/secret.txt"}),
    ]


class TestConfinement:
    @pytest.mark.requires("mounts")
    @pytest.mark.as_root_too
    def test_reading_outside_needs_a_grant(self, host, server, canary, way_out):
        assert server.error("read_file", path=f"{way_out}/secret.txt").code == "not_found"
        assert server.error("list_directory", path=way_out).code == "not_found"
        granted = host.mcp("--readable-root", host.elsewhere)
        assert granted.call("read_file", path=f"{way_out}/secret.txt")["content"] == canary.secret
        assert entries(granted, path=way_out).keys() == {"secret.txt"}

    @pytest.mark.requires("mounts")
    @pytest.mark.usefixtures("canary")
    @pytest.mark.as_root_too
    def test_writing_outside_needs_a_writable_grant(self, host, server, way_out):
        before = snapshot(host.elsewhere)
        readable = host.mcp("--readable-root", host.elsewhere)
        for tool, arguments in changes(way_out):
            # The directory is not there. Only `write_file` tries to make it, unless behind a link.
            is_tried = tool == "write_file" and way_out != "link"
            code = "permission_denied" if is_tried else "not_found"
            assert server.error(tool, **arguments).code == code, tool
            assert readable.error(tool, **arguments).code == "permission_denied", tool
        assert snapshot(host.elsewhere) == before
        writable = host.mcp("--writable-root", host.elsewhere)
        for tool, arguments in changes(way_out):
            writable.call(tool, **arguments)
        assert sorted(os.listdir(host.elsewhere)) == ["new", "new.txt"]

    @pytest.mark.requires("mounts")
    def test_read_only_mode_refuses_every_change(self, host):
        canary = host.plant("secret.txt")
        server = host.mcp("--sandbox-mode", "read-only")
        for tool, arguments in changes("."):
            error = server.error(tool, **arguments)
            assert error.code == "permission_denied"
            assert "read-only" in error.message.lower()
        assert server.call("read_file", path="secret.txt")["content"] == canary.secret

    def test_tools_and_commands_see_the_same_files(self, server):
        server.call("write_file", path="/tmp/by-tool", content="tool")
        assert server.output("cat /tmp/by-tool; echo command > /tmp/by-command") == "tool"
        assert server.call("read_file", path="/tmp/by-command")["content"] == "command\n"

    @pytest.mark.as_root_too
    def test_tools_cannot_read_the_servers_environment(self, host):
        host.env["API_TOKEN"] = "canary-token"
        server = host.mcp()
        for path in ("/proc/self/environ", "/proc/1/environ"):
            assert "canary-token" not in str(
                server.begin("read_file", {"path": path}).request.result()
            )


@pytest.mark.requires("native")
@pytest.mark.only_as("user")
@pytest.mark.parametrize(
    ("tool", "arguments", "named"),
    [
        ("read_file", {}, "path"),
        ("read_file", {"path": "a\0b"}, "path"),
        ("read_file", {"path": "file", "encoding": "latin-1"}, "encoding"),
        ("read_file", {"path": "file", "start_line": -1}, "start_line"),
        ("write_file", {"path": "file"}, "content"),
        ("write_file", {"path": "file", "content": "!!", "encoding": "base64"}, "base64"),
        ("list_directory", {"depth": "deep"}, "depth"),
    ],
)
def test_bad_argument_is_named(host, server, tool, arguments, named):
    host.write("file", "old")
    error = server.error(tool, **arguments)
    assert error.code == "invalid_argument"
    assert named in error.message
    assert host.read("file") == "old"
