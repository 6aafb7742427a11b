"""Files through the E2B SDK."""

import gzip
import hashlib
import io
import json
import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from urllib.parse import urlsplit

import pytest
from e2b import (
    FileNotFoundException,
    FileType,
    InvalidArgumentException,
    NotEnoughSpaceException,
    NotFoundException,
    Sandbox,
    SandboxException,
)

from harness.accounts import small_image, with_ids
from harness.e2b import E2bServer, out
from harness.observe import peak_memory, wait_until

pytest_plugins = ["harness.e2b"]
pytestmark = pytest.mark.only_as("user")
RAW = {"Content-Type": "application/octet-stream"}


def changes(watch):
    return [(it.type.value, it.name) for it in watch.get_new_events()]


def follow(api, url, method="GET", body=None, headers=RAW):
    """Uses a signed URL, with nothing else."""
    parts = urlsplit(url)
    return api.fetch(method, f"{parts.path}?{parts.query}", body, headers | {"X-API-Key": None})


@pytest.mark.portable
@pytest.mark.parametrize("options", [{}, {"use_octet_stream": True}, {"gzip": True}], ids=str)
def test_write_and_read(sandbox, options):
    files, data = sandbox.files, os.urandom(700_000)
    for path, content in ("new/dir/é a&b+%.bin", data), ("empty", b""), ("empty", b"now full"):
        info = files.write(path, content, **options)
        assert (info.path, info.type) == (f"/home/user/{path}", FileType.FILE)
        assert files.read(path, format="bytes", gzip=True) == content
        assert b"".join(files.read(f"~/{path}", format="stream")) == content
    files.write("/tmp/text", io.StringIO("é\n"), **options)
    assert files.read("../../tmp/text") == out(sandbox, "cat /tmp/text") + "\n" == "é\n"
    many = [{"path": f"many/é {n}", "data": str(n)} for n in range(5)]
    assert [it.name for it in files.write_files(many, **options)] == [f"é {n}" for n in range(5)]
    assert out(sandbox, "cat many/*") == "01234"


def test_large_files_are_streamed(api, sandbox):
    sandbox.files.write("small", "a", gzip=True)
    piece, before = os.urandom(1 << 20), peak_memory(api.process.pid)
    sandbox.files.write("large", (piece for _ in range(100)))
    sandbox.files.write("zeros", bytes(100 << 20), gzip=True)
    sandbox.files.write("parts", io.BytesIO(piece * 70), use_octet_stream=False)
    digest = hashlib.sha256()
    for chunk in sandbox.files.read("large", format="stream"):
        digest.update(chunk)
    assert digest.digest() == hashlib.sha256(piece * 100).digest()
    assert out(sandbox, "stat -c %s zeros parts").split() == [str(100 << 20), str(70 << 20)]
    assert peak_memory(api.process.pid) - before < 20 << 20


def test_write_keeps_the_file_and_a_broken_one_changes_nothing(api, sandbox):
    inode = out(sandbox, "echo old > a; chmod 751 a; ln -s a link; stat -c '%i %a' a")
    sandbox.files.write("link", "new")
    assert out(sandbox, "stat -c '%i %a' a") == inode

    def broken():
        yield bytes(1 << 20)
        raise OSError("the source is gone")

    for path in "a", "b":
        with pytest.raises(Exception, match=r"gone|body"):
            sandbox.files.write(path, broken())
        cut = gzip.compress(os.urandom(1 << 20))[:-100]
        headers = RAW | {"Content-Encoding": "gzip"}
        assert follow(api, sandbox.upload_url(path), "POST", cut, headers).status == 400
    assert out(sandbox, "cat a; echo; ls").split() == ["new", "a", "link"]


def test_a_large_file_is_overwritten_whole_or_left_as_it_was(host):
    E2bServer(host, "--memory=64m")
    sandbox, path, half = Sandbox.create(), "/dev/shm/file", 1 << 19
    for size in 3 * half + 1, 4 * half, 3 * half - 1, half, 0, 2 * half + 1:
        content = os.urandom(size)
        sandbox.files.write(path, content)
        assert sandbox.files.read(path, format="bytes") == content
    # It fits beside the old one, but not a second time.
    with pytest.raises(NotEnoughSpaceException):
        sandbox.files.write(path, bytes(10 << 20))
    assert sandbox.files.read(path, format="bytes") == content


def test_uploads_to_one_file_are_never_blended(sandbox):
    contents = [bytes([n]) * (n << 18) for n in range(3, 7)]
    paths = ["file", "file", "/home/user/file", "../user/file"]
    with ThreadPoolExecutor(len(contents)) as pool:
        for _ in range(15):
            list(pool.map(sandbox.files.write, paths, contents))
            found = sandbox.files.read("file", format="bytes")
            assert (set(found), len(found)) in [({it[0]}, len(it)) for it in contents]


def test_an_overwrite_that_has_begun_outlasts_its_client(api, sandbox):
    size = 48 << 20
    sandbox.commands.run(f"head -c {size} /dev/zero > file")
    shrinks = f"import os\nprint(flush=True)\nwhile os.stat('file').st_size == {size}: pass"
    watcher = iter(sandbox.commands.run(f'python3 -c "{shrinks}"', background=True))
    next(watcher)
    url = urlsplit(sandbox.upload_url("file"))
    head = f"POST {url.path}?{url.query} HTTP/1.1\r\nHost: {url.netloc}\r\n"
    with socket.create_connection(("127.0.0.1", api.port)) as client:
        client.sendall(f"{head}Content-Length: {size - 1}\r\n\r\n".encode() + b"x" * (size - 1))
        list(watcher)
    state = "echo $(wc -c < file) $(tail -c 1 file)"
    wait_until(lambda: out(sandbox, state) == f"{size - 1} x", "the whole file")


def test_failures_are_told_apart(host, canary):
    E2bServer(host, "--memory=32m")
    sandbox = Sandbox.create()
    files = sandbox.files
    sandbox.commands.run(f"touch file; mkfifo pipe; ln -s {canary.path} out")
    for act in files.read, files.get_info, files.list, files.watch_dir:
        for path in "missing", str(canary.path):
            with pytest.raises(FileNotFoundException):
                act(path)
    assert not files.exists("file/below")
    with pytest.raises(FileNotFoundException):
        files.read("out")
    with pytest.raises(FileNotFoundException):
        files.rename("missing", "made/anyway")
    for act in (
        lambda: files.read("/tmp"),
        lambda: files.read("pipe"),
        lambda: files.write("/tmp", "a"),
        lambda: files.write("file/below", "a"),
        lambda: files.list("file"),
        lambda: files.make_dir("file"),
        lambda: files.watch_dir("file"),
        lambda: files.get_info("a\0b"),
    ):
        with pytest.raises(InvalidArgumentException):
            act()
    with pytest.raises(SandboxException, match="can be written"):
        files.write("/usr/mine", bytes(8 << 20))
    with pytest.raises(NotEnoughSpaceException):
        files.write("/dev/shm/large", bytes(20 << 20))
    assert [it.name for it in files.list(".") if it.name[0] != "."] == ["file", "out", "pipe"]


@pytest.mark.portable
def test_entries_have_their_details(sandbox):
    files = sandbox.files
    assert (files.make_dir("a/b/c"), files.make_dir("a/b")) == (True, False)
    files.write("a/b.txt", "four")
    sandbox.commands.run("ln -s b.txt a/link; ln -s nowhere a/lost; ln -s . a/round")
    info = files.get_info("a/b.txt")
    assert (info.name, info.type, info.size, info.mode) == ("b.txt", FileType.FILE, 4, 0o644)
    assert (info.permissions, info.owner, info.group) == ("-rw-r--r--", "user", "user")
    assert abs((datetime.now(UTC) - info.modified_time).total_seconds()) < 60
    assert (files.get_info("a/").permissions, info.symlink_target) == ("drwxr-xr-x", None)
    link = files.get_info("a/link")
    assert (link.type, link.symlink_target_type) == (FileType.SYMLINK, FileType.FILE)
    assert link.symlink_target == "/home/user/a/b.txt"
    assert [it.name for it in files.list("a")] == ["b", "b.txt", "link", "lost", "round"]
    deep = [it.path.removeprefix("/home/user/a/") for it in files.list("a", depth=9)]
    assert deep == ["b", "b/c", "b.txt", "link", "lost", "round"]
    assert files.list("a/b/c") == []
    assert files.read("/proc/self/status").startswith("Name:")


@pytest.mark.portable
def test_move_and_remove(sandbox):
    files = sandbox.files
    files.write("a/b", "text")
    sandbox.commands.run("chmod 700 a/b; ln -s b a/link")
    assert files.rename("a", "new/place").path == "/home/user/new/place"
    assert files.rename("new/place", "/tmp/far").type == FileType.DIR
    assert (files.read("/tmp/far/link"), files.get_info("/tmp/far/b").mode) == ("text", 0o700)
    assert files.list("new") == []
    for _ in range(2):
        files.remove("/tmp/far")
    assert (files.exists("/tmp/far"), files.exists("new")) == (False, True)
    with pytest.raises(SandboxException, match="cannot be removed"):
        files.remove("")
    assert files.exists("new")


def test_metadata_stays_with_a_file_until_it_is_written_again(sandbox):
    files, labels = sandbox.files, {"author": "a b", "empty": ""}
    assert files.write("a", "text", metadata=labels).metadata == labels
    assert files.rename("a", "in/b").metadata == files.list("in")[0].metadata == labels
    files.write("in/b", "other", metadata={"new": "one"}, gzip=True)
    assert files.get_info("in/b").metadata == {"new": "one"}
    assert files.write("in/b", "plain").metadata is files.get_info("in/b").metadata is None
    with pytest.raises(InvalidArgumentException, match="4096"):
        files.write("c", "text", metadata={"long": "x" * 5000})


@pytest.mark.portable
def test_watch_has_each_change_by_the_next_poll(sandbox):
    files = sandbox.files
    files.make_dir("w/old")
    flat, deep = files.watch_dir("w"), files.watch_dir("w", recursive=True, include_entry=True)
    files.write("w/a", "text")
    assert changes(flat) == [("create", "a"), ("chmod", "a"), ("write", "a")]
    assert deep.get_new_events()[-1].entry.size == 4
    files.rename("w/a", "w/old/b")
    files.remove("w/old/b")
    assert changes(flat) == [("rename", "a")]
    assert changes(deep) == [("rename", "a"), ("create", "old/b"), ("remove", "old/b")]

    sandbox.commands.run("mkdir -p w/x/y; echo > w/x/y/z")
    assert {("create", "x"), ("create", "x/y"), ("write", "x/y/z")} <= set(changes(deep))
    files.rename("w/x", "w/moved")
    changes(deep)
    files.remove("w/moved/y/z")
    assert changes(deep) == [("remove", "moved/y/z")]
    assert changes(deep) == []
    flat.stop()
    with pytest.raises(NotFoundException):
        flat.stop()


def test_watch_that_is_not_polled_is_bounded_and_says_what_it_lost(sandbox):
    watch = sandbox.files.watch_dir("/tmp")
    sandbox.commands.run("for n in {1..60000}; do : > /tmp/a; : > /tmp/b; done")
    with pytest.raises(SandboxException, match="lost"):
        wait_until(lambda: not watch.get_new_events(), "the end of the events")


def test_signed_url_opens_one_path_one_way_for_a_while(api, sandbox):
    other = Sandbox.create()
    other.files.write("a b+c", "theirs")
    sandbox.files.write("secret", "no")
    reply = follow(api, sandbox.upload_url("a b+c", use_signature_expiration=99), "POST", "ours")
    assert json.loads(reply.text) == [{"name": "a b+c", "path": "/home/user/a b+c", "type": "file"}]
    url = sandbox.download_url("a b+c", user="user")
    assert follow(api, url).text == "ours"
    assert follow(api, other.download_url("a b+c")).text == "theirs"

    assert follow(api, url, "POST", "changed").status == 401
    assert follow(api, url.replace("a%20b%2Bc", "secret")).status == 401
    assert follow(api, url.partition("&signature")[0]).status == 401
    late = sandbox.download_url("secret", use_signature_expiration=-5)
    expired = {"code": 401, "message": "signature is already expired"}
    assert json.loads(follow(api, late).text) == expired
    assert follow(api, late.replace("expiration=", "expiration=9")).status == 401

    part = '--x\r\nContent-Disposition: form-data; name="file"; filename="secret"\r\n\r\n'
    form = {"Content-Type": "multipart/form-data; boundary=x"}
    follow(api, sandbox.upload_url("named"), "POST", f"{part}yes\r\n--x--\r\n", form)
    assert out(sandbox, "cat named secret") == "yesno"
    sandbox.kill()
    assert follow(api, url).status == 401


@with_ids("subordinate")
def test_with_root_the_user_changes_files_anywhere_as_on_e2b(host, ids):
    granted = host.mkdir(host.elsewhere / "granted")
    E2bServer(host, small_image(host), "--allow-root", f"--readable-root={granted}")
    sandbox = Sandbox.create()
    files = sandbox.files
    files.write("/app/src/main.py", "new")
    files.make_dir("/etc/app")
    files.rename("/app/src/main.py", "/etc/main.py")
    for path in "/app", "/app/src", "/etc/app", "/etc/main.py":
        assert files.get_info(path).owner == "user"
    files.write("/var/db/rows", "changed")
    assert (files.read("/var/db/rows", user="db"), files.get_info("/var/db/rows").owner) == (
        "changed",
        "db",
    )
    files.remove("/var/db/rows")
    assert not files.exists("/var/db/rows")
    assert files.read("/root/notes") == "root's\n"

    sandbox.commands.run("chmod 0 /etc/main.py", shell=["/bin/sh", "-c"])
    with pytest.raises(SandboxException, match="Permission denied"):
        files.read("/etc/main.py")
    with pytest.raises(SandboxException, match="Permission denied"):
        files.write("/etc/other", "", user="db")
    with pytest.raises(SandboxException, match="Read-only"):
        files.write(f"{granted}/new", "")


@with_ids("subordinate")
def test_without_root_the_images_modes_hold(host, ids):
    E2bServer(host, small_image(host))
    files = Sandbox.create().files
    files.write("/tmp/new", "")
    with pytest.raises(SandboxException, match=r"Permission denied|Read-only"):
        files.write("/etc/new", "")
