"""Usage errors, Tideyard's own messages, and `mcp --print-config`."""

import json
import os
import re
import shlex

import pytest

from harness.observe import PATIENCE

USAGE_CODES = [("run", 125), ("mcp", 2)]
ESCAPES = "\x1b]0;title\x07\x1b[2J\x9b"


def start(host, command, *flags):
    tail = ["--", "touch", "ran"] if command == "run" else []
    return host.tideyard(command, *flags, *tail)


def assert_no_escapes(text):
    assert not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", text), repr(text)


@pytest.mark.parametrize("arguments", ["--help", "--version", "mcp", "wrap -- cat"])
def test_output_that_cannot_be_written_is_a_failure(host, arguments):
    with open("/dev/full", "wb") as full:
        process = host.spawn([host.binary, *arguments.split()], stdout=full)
    if not arguments.startswith("-"):
        process.stdin.write(b"not JSON, which gets an answer\n")
        process.stdin.flush()
    assert process.wait(PATIENCE) == 1
    assert b"no space left" in process.stderr.read().lower()


@pytest.mark.parametrize("arguments", ["mcp", "wrap -- cat"])
def test_input_that_cannot_be_read_is_a_failure(host, arguments):
    result = host.outside(f"{host.binary} {arguments} < /")
    assert (result.code, "cannot read from the client" in result.err) == (1, True), result.err


def test_reader_that_has_left_does_not_kill_us(host):
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "wb") as abandoned:
        assert host.tideyard("completions", "bash", stdout=abandoned).code == 0
        assert host.tideyard("run", "--no-such-flag", stderr=abandoned).code == 125


@pytest.mark.only_as("user")
def test_help_and_version(host):
    assert {"run", "mcp", "doctor"} <= set(host.tideyard("--help").ok().split())
    assert "--workspace" in host.tideyard("run", "--help").ok()
    assert re.match(r"tideyard \d+\.\d+\.\d+", host.tideyard("--version").ok())


@pytest.mark.only_as("user")
def test_short_help_fits_on_a_screen_and_is_true(host):
    def help_of(*arguments):
        return host.tideyard(*arguments, env={"COLUMNS": "80"}).ok()

    commands = re.findall(r"^  (?!help)([a-z]+)  ", help_of("-h"), re.MULTILINE)
    assert {"run", "explain", "completions"} <= set(commands)
    examples = []
    for command in [[], *([it] for it in commands)]:
        short, long = help_of(*command, "-h"), help_of(*command, "--help")
        assert len(short.splitlines()) <= 24, short
        assert max(map(len, short.splitlines())) <= 80, short
        assert "--help" in short
        for flag in re.findall(r"^  (--[a-z-]+)", short, re.MULTILINE):
            assert re.search(rf"^ +{flag}\b", long, re.MULTILINE), (command, flag)
        examples += re.findall(r"^  tideyard (.*)", short, re.MULTILINE)
    assert len(examples) >= 15
    for example in examples:
        # Flags and values are checked in order, so a mistake is found before this one.
        flags = shlex.split(example.split(" -- ")[0])
        assert "Usage:" in help_of(*flags, "-h"), example


@pytest.mark.only_as("user")
@pytest.mark.parametrize("command", ["run", "explain", "wrap", "serve"])
def test_long_help_is_grouped_and_lists_no_refused_flag(host, command):
    text = host.tideyard(command, "--help").ok()
    assert {"Git:", "Network:", "Limits:", "Kubernetes:", "Modal:"} <= set(text.splitlines())
    listed = set(re.findall(r"^ {6}(--[a-z-]+)", text, re.MULTILINE))
    assert "--memory" in listed
    assert not listed & {"--allow-install", "--max-gpus"}
    assert ("--workspace" in listed, "--warm" in listed) == (command != "serve", command == "serve")


@pytest.mark.only_as("user")
@pytest.mark.parametrize("arguments", [[], ["frobnicate"], ["doctor", "--frobnicate"]])
def test_bad_usage_is_2(host, arguments):
    result = host.tideyard(*arguments)
    assert (result.code, result.out) == (2, "")
    assert "usage" in result.err.lower()


@pytest.mark.only_as("user")
@pytest.mark.parametrize(("command", "code"), USAGE_CODES)
@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--frobnicate"], "--frobnicate"),
        (["--sandbox-mode", "everything"], "workspace-write"),
        (["--git", "sometimes"], "protect"),
        (["--env", "=value"], "env"),
        (["--workspace", ""], "workspace"),
        (["--workspace", "missing"], "missing"),
        (["--workspace", "file.txt"], "file.txt"),
        (["--readable-root", "missing"], "missing"),
        (["--readable-root", ""], "readable"),
        (["--writable-root", "missing"], "missing"),
        (["--writable-root", ""], "writable"),
        (["--no-network", "--network"], "contradicts"),
        (["--network", "--no-network"], "contradicts"),
    ],
    ids=lambda value: "=".join(value) if isinstance(value, list) else "",
)
def test_bad_flag_is_named_and_nothing_runs(host, command, code, flags, named):
    host.write("file.txt", "")
    result = start(host, command, *flags)
    assert (result.code, result.out) == (code, "")
    assert named in result.err
    assert os.listdir(host.workspace) == ["file.txt"]


@pytest.mark.only_as("user")
@pytest.mark.parametrize("value", ["soon", "-1", "nan", "1e999"])
def test_bad_duration_is_named(host, value):
    for command, flag, code in [("run", "--timeout", 125), ("mcp", "--yield-after", 2)]:
        result = start(host, command, f"{flag}={value}")
        assert result.code == code
        assert flag in result.err


@pytest.mark.parametrize(("command", "code"), USAGE_CODES)
@pytest.mark.parametrize("path", ["/", "~", "~/..", "~/project/..", "link-to-home"])
def test_home_and_its_ancestors_are_refused_as_the_workspace(host, command, code, path):
    host.symlink("link-to-home", host.home)
    result = start(host, command, "--workspace", path)
    assert result.code == code
    assert "workspace" in result.err


def test_run_refuses_to_default_to_the_home(host):
    result = host.tideyard("run", "--", "touch", "ran", cwd=host.home)
    assert result.code == 125
    assert "--workspace" in result.err
    assert not (host.home / "ran").exists()


def test_missing_command_is_named_without_its_escape_sequences(host):
    result = host.inside([f"missing{ESCAPES}"])
    assert "missing" in result.err
    assert_no_escapes(result.err)


def test_bad_path_is_named_without_its_escape_sequences(host):
    result = start(host, "run", "--workspace", f"missing{ESCAPES}")
    assert "missing" in result.err
    assert_no_escapes(result.err)


def test_server_log_carries_no_escape_sequences(server):
    server.run(f"echo '{ESCAPES}' >&2; mkdir '{ESCAPES}'")
    server.error("read_file", path=ESCAPES)
    server.request(ESCAPES).response()
    server.send_bytes(f"{ESCAPES}\n".encode())
    assert server.close() == 0
    assert_no_escapes(server.log)


def printed_server(host, *flags, **options):
    config = json.loads(host.tideyard("mcp", *flags, "--print-config", **options).ok())
    (entry,) = config["mcpServers"].values()
    return entry


def test_printed_config_has_absolute_paths_and_this_shells_path(host):
    host.mkdir(host.home / "notes")
    host.prepend_path(host.mkdir(host.home / "bin"))
    entry = printed_server(host, "--workspace", ".", "--readable-root=~/notes")
    assert entry["command"] == str(host.binary)
    assert entry["env"]["PATH"] == host.env["PATH"]
    assert entry["args"][0] == "mcp"
    assert "--print-config" not in entry["args"]
    for path in (host.workspace, host.home / "notes"):
        assert any(argument.endswith(str(path)) for argument in entry["args"])


def test_printed_config_starts_the_same_server_from_anywhere(host, canary):
    flags = ["--workspace", ".", "--readable-root", "../../elsewhere", "--env", "COLOUR=sea green"]
    entry = printed_server(host, *flags, "--sandbox-mode", "read-only", "--tools", "terminal")
    host.env = {"HOME": str(host.home)}
    server = host.connect([entry["command"], *entry["args"]], env=entry["env"])
    info = server.call("workspace_info")
    assert (info["workspace"], info["sandbox_mode"]) == (str(host.workspace), "read-only")
    assert server.output(f"echo $COLOUR; cat {canary.path}") == f"sea green\n{canary.secret}"
    assert "read_file" not in server.tools


@pytest.mark.only_as("user")
@pytest.mark.parametrize(
    ("words", "named"),
    [
        ("mcp --print-config --workspace missing", "missing"),
        ("mcp --print-config --runtime runsc", "--runtime"),
        ("mcp --print-config --isolation landlock --network", "--network"),
        ("mcp --print-config --stateless --tools files", "--stateless"),
        ("wrap --print-config --runtime runsc -- cat", "--runtime"),
    ],
)
def test_print_config_prints_nothing_that_could_not_start(host, words, named):
    result = host.tideyard(*words.split())
    assert (result.code, result.out) == (2, "")
    assert named in result.err


@pytest.mark.only_as("user")
@pytest.mark.parametrize(("command", "code"), [("run", 125), ("wrap", 2)])
@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("--network true -- touch ran", "--network=false"),
        ("--network no", "value of --network"),
        ("--checkpoint false touch ran", "value of --checkpoint"),
        ("--env A=1 touch -- ran", "`touch` stands before `--`"),
    ],
)
def test_a_stray_value_does_not_become_the_command(host, command, code, words, said):
    result = host.tideyard(command, *words.split())
    assert (result.code, host.path("ran").exists()) == (code, False)
    assert said in result.err


@pytest.mark.only_as("user")
@pytest.mark.parametrize("words", ["touch ran", "--fresh-home touch ran", "-- touch -- ran"])
def test_the_dashes_may_be_left_out_where_nothing_is_in_doubt(host, words):
    host.tideyard("run", *words.split()).ok()
    assert host.path("ran").exists()


@pytest.mark.only_as("user")
@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("run {} -- true", "--allow-install --max-gpus=1 --max-sandboxes=2 --volume=v --warm=1"),
        ("wrap {} -- cat", "--allow-install --max-gpus=1 --preload=a --volume=v --warm=1"),
        ("serve {} --listen 0", "--allow-install --max-gpus=1"),
        ("mcp {} --tools code", "--max-gpus=1 --volume=v --warm=1"),
        ("mcp {}", "--max-gpus=1"),
        ("mcp {} --tools files", "--allow-install --max-sandboxes=2 --preload=a"),
        ("mcp {} --writable-root .", "--git=read-only --git=protect"),
    ],
)
def test_a_flag_that_could_have_no_effect_is_refused(host, command, flags):
    for flag in flags.split():
        result = host.tideyard(*command.format(flag).split())
        assert result.code == (125 if command.startswith("run") else 2)
        assert flag.split("=")[0] in result.err


@pytest.mark.only_as("user")
def test_a_flag_that_asks_for_nothing_is_taken(host):
    flags = ["--max-gpus=0", "--warm=0", "--allow-install=false"]
    assert host.inside("echo ran", *flags).ok() == host.mcp(*flags).output("echo ran") == "ran"


@pytest.mark.only_as("user")
@pytest.mark.parametrize("flag", ["--runtime=runsc", "--guest-binary=/bin/true"])
def test_native_refuses_a_container_flag_and_names_the_back_ends_that_can(host, flag):
    result = host.tideyard("run", flag, "--", "touch", "ran")
    assert (result.code, host.path("ran").exists()) == (125, False)
    assert all(word in result.err for word in (flag.partition("=")[0], "docker", "podman"))
