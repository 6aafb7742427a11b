"""The config file and its templates."""

import json
import os
import shlex

import pytest

from harness.sandboxes import Launched

once = pytest.mark.only_as("user")
MIB = 1 << 20
SHOW = "echo $A,$B,$C"


def configure(host, text):
    return host.write(f"{host.env['XDG_CONFIG_HOME']}/tideyard/config.toml", text)


def info(host, *flags):
    return host.mcp(*flags).call("workspace_info")


def memory_of(target):
    return target.call("workspace_info")["limits"]["memory"]["value"] // MIB


def refusal(host, *flags):
    """What `run` says as it refuses to start, which `mcp` must do too."""
    run = host.tideyard("run", *flags, "--", "touch", "ran")
    mcp = host.tideyard("mcp", *flags)
    assert (run.code, run.out, mcp.code, mcp.out) == (125, "", 2, ""), run.err + mcp.err
    assert not host.path("ran").exists()
    assert "unexpected argument" not in run.err
    assert "\x1b" not in run.err
    return run.err


@once
class TestLoading:
    def test_default_file_serves_run_and_mcp(self, host):
        assert host.inside(SHOW).ok() == ",,"
        configure(host, 'env = ["A=file"]')
        assert host.inside(SHOW).ok() == host.mcp().output(SHOW) == "file,,"

    def test_default_file_is_in_the_home_without_xdg(self, host):
        configure(host, 'env = ["A=file"]')
        del host.env["XDG_CONFIG_HOME"]
        assert host.inside(SHOW).ok() == "file,,"

    def test_named_file_replaces_the_default(self, host):
        configure(host, 'env = ["A=default"]')
        named = host.write(host.elsewhere / "named.toml", 'env = ["B=named"]')
        assert host.inside(SHOW, "--config", named).ok() == ",named,"

    @pytest.mark.parametrize("name", ["missing.toml", "directory", "closed.toml"])
    def test_named_file_must_be_readable(self, host, name):
        host.mkdir("directory")
        host.write("closed.toml", "", mode=0)
        assert name in refusal(host, "--config", name)

    def test_keys_are_the_flags_names(self, host, canary):
        configure(
            host,
            f"""
            workspace = "{host.workspace}"
            sandbox-mode = "read-only"
            readable-root = ["{host.elsewhere}"]
            allow-host = ["api.example.test"]
            audit-log = "{host.root}/audit.jsonl"
            git = "read-only"
            no-toolchains = true
            fresh-home = true
            memory = "128m"
            disk = "1G"
            cpus = 1
            max-processes = 64
            lifetime = 999
            max-sandboxes = 1
            volume = ["models"]
            """,
        )
        server = host.connect([host.binary, "mcp"])
        found = server.call("workspace_info")
        assert (found["workspace"], found["sandbox_mode"]) == (str(host.workspace), "read-only")
        assert "api.example.test" in str(found["allowed_hosts"])
        values = [limit["value"] for limit in found["limits"].values()]
        assert sorted(values) == [1, 64, 999, 128 * MIB, 1024 * MIB]
        assert server.output(f"cat {canary.path}") == canary.secret
        Launched(server, volumes={"/models": "models"})
        assert server.error("launch_sandbox").code == "limit_reached"
        assert "launch_sandbox" in host.read(host.root / "audit.jsonl")
        assert host.inside(["cat", canary.path]).ok() == canary.secret

    @pytest.mark.parametrize(
        "text",
        [
            'allow_host = ["a.example.test"]',
            'allow-host = "a.example.test"',
            '\ufeffallow-host = ["a.example.test"]\n',
            '# é\r\nallow-host = [\r\n  "a.example.test",\r\n]\r\n',
            "\"allow-host\" = ['a.example.test'] # why",
            'allow-host = ["a.example.test"]\r\n'.encode("utf-16"),
        ],
        ids=["underscore", "string-for-a-list", "bom", "crlf", "quoted", "utf-16"],
    )
    def test_spellings(self, host, text):
        expected = info(host, "--allow-host", "a.example.test")["allowed_hosts"]
        configure(host, text)
        assert info(host)["allowed_hosts"] == expected != []

    @pytest.mark.parametrize("text", ["", "\ufeff", "# nothing\n", "allow-host = []\n[templates]"])
    def test_empty_file_grants_nothing(self, host, text):
        expected = info(host)
        configure(host, text)
        assert info(host) == expected

    def test_relative_paths_start_at_the_file_and_tilde_is_the_home(self, host):
        host.mkdir("data")
        roots = [host.mkdir(host.elsewhere / "data"), host.mkdir(host.home / "notes")]
        file = host.write(host.elsewhere / "config.toml", 'readable-root = ["data", "~/notes"]')
        check = f"test -d {roots[0]} && test -d {roots[1]}"
        assert host.inside(check).failed
        assert host.inside(check, "--config", os.path.relpath(file, host.workspace)).code == 0

    def test_printed_config_finds_the_file_from_anywhere(self, host):
        host.write("mine.toml", '[templates.t]\nenv = ["A=template"]')
        printed = host.tideyard("mcp", "--config=mine.toml", "--template=t", "--print-config").ok()
        (entry,) = json.loads(printed)["mcpServers"].values()
        assert host.connect([entry["command"], *entry["args"]]).output(SHOW) == "template,,"

    @pytest.mark.parametrize("words", [["mcp"], ["wrap", "--", "cat"]], ids=["mcp", "wrap"])
    def test_printed_config_has_the_variables_that_it_passes_on(self, host, words):
        configure(host, '[templates.t]\nenv = ["A"]')
        flags = ["--template=t", "--print-config"]
        printed = host.tideyard(words[0], *flags, *words[1:], env={"A": "ours"}).ok()
        (entry,) = json.loads(printed)["mcpServers"].values()
        assert entry["env"]["A"] == "ours"

    def test_wheel_is_looked_for_beside_the_file(self, host):
        file = host.write(host.root / "other/c.toml", 'package = ["w/moss-1.0-py3-none-any.whl"]')
        assert f"{file.parent}/w/moss" in host.tideyard("run", "--config", file, "--", "true").err

    def test_character_from_a_word_processor_is_named(self, host):
        configure(host, 'memory =\u00a0"1G"')
        assert "no-break space" in refusal(host)


@once
class TestPrecedence:
    def test_flags_beat_the_template_which_beats_the_file(self, host):
        configure(host, 'memory = "100m"\n[templates.t]\nmemory = "200m"\n[templates.other]')
        assert memory_of(host.mcp()) == 100
        assert memory_of(host.mcp("--template", "other")) == 100
        assert memory_of(host.mcp("--template", "t")) == 200
        assert memory_of(host.mcp("--memory", "300m", "--template", "t")) == 300

    def test_flag_wins_even_with_the_default_value(self, host):
        configure(host, 'sandbox-mode = "read-only"\nnetwork = true')
        found = info(host)
        assert (found["sandbox_mode"], found["network_access"]) == ("read-only", True)
        found = info(host, "--sandbox-mode", "workspace-write", "--no-network")
        assert (found["sandbox_mode"], found["network_access"]) == ("workspace-write", False)

    def test_no_network_closes_the_hosts_that_the_file_allows(self, host):
        configure(host, 'allow-host = ["a.example.test"]')
        assert info(host)["allowed_hosts"]
        found = info(host, "--no-network")
        assert (found["network_access"], found["allowed_hosts"]) == (False, [])

    def test_template_can_turn_off_what_the_file_turned_on(self, host):
        configure(host, "network = true\n[templates.offline]\nnetwork = false")
        assert info(host)["network_access"]
        assert not info(host, "--template", "offline")["network_access"]

    def test_lists_add_up_and_the_strongest_value_of_a_variable_wins(self, host):
        configure(
            host,
            """
            env = ["A=file", "B=file", "C=file"]
            allow-host = ["file.test"]
            [templates.t]
            env = ["B=template", "C=template"]
            allow-host = ["template.test"]
            [templates.unused]
            allow-host = ["unused.test"]
            """,
        )
        flags = ["--template=t", "--env=C=flag", "--allow-host=flag.test"]
        assert host.inside(SHOW, *flags).ok() == "file,template,flag"
        hosts = {entry.split(":")[0] for entry in info(host, *flags)["allowed_hosts"]}
        assert hosts == {"file.test", "template.test", "flag.test"}

    def test_file_can_choose_a_template_and_a_flag_another(self, host):
        configure(host, 'template = "a"\n[templates.a]\nenv = "A=a"\n[templates.b]\nenv = "B=b"')
        assert host.inside(SHOW).ok() == "a,,"
        assert host.inside(SHOW, "--template", "b").ok() == ",b,"


@once
class TestErrors:
    @pytest.mark.parametrize(
        ("text", "line", "named"),
        [
            ('\n# note\nalow-host = ["a"]', 3, "allow-host"),
            ('git = "write"\nreadable-roots = ["."]', 2, "readable-root"),
            ('[templates.unused]\n\nmemroy = "1G"', 3, "memory"),
            ('\n[tempaltes.t]\nmemory = "1G"', 2, "templates"),
            ('\ufeff# é\r\n\r\nnetwrok = true\r\ngit = "write"\r\n', 3, "network"),
            ('\nmemory = "lots"', 2, "memory"),
            ('\nnetwork = "yes"', 2, "network"),
            ('\nsandbox-mode = "everything"', 2, "workspace-write"),
            ('\nallow-host = ["a.test", 7]', 2, "allow-host"),
            ('\nallow-host = ["not a host"]', 2, "not a host"),
            ("\nmax-processes = -1", 2, "max-processes"),
            ("\nlifetime = nan", 2, "lifetime"),
            ("\ntemplates = 7", 2, "templates"),
            ('git = "write"\ngit = "protect"', 2, ""),
            ('\n\nmemory = "1G', 3, ""),
            ("\n\n= 1", 3, ""),
            ('\n"\\u001b[2J" = 1', 2, ""),
        ],
        ids=lambda value: ascii(value) if isinstance(value, str) else "",
    )
    def test_error_gives_the_line_and_a_way_forward(self, host, text, line, named):
        file = configure(host, text)
        message = refusal(host)
        assert f"{file}:{line}" in message
        assert named in message

    @pytest.mark.parametrize(
        "content",
        [b"# \xff\n", b"\0" * 99, b"env = " + b"[" * 500_000],
        ids=["latin-1", "nul", "nested"],
    )
    def test_file_that_is_no_toml_is_named(self, host, content):
        file = configure(host, content)
        message = refusal(host)
        assert str(file) in message
        assert len(message) < 2000

    def test_file_may_be_1_mib_and_no_more(self, host):
        text = 'env = "A=file"\n#'.ljust(MIB, "x")
        configure(host, text)
        assert host.inside(SHOW).ok() == "file,,"
        configure(host, text + "x")
        assert "1 MiB" in refusal(host)
        assert "/dev/zero" in refusal(host, "--config", "/dev/zero")

    def test_unknown_template_is_refused_with_a_known_one(self, host):
        configure(host, "[templates.frontend]")
        assert "frontend" in refusal(host, "--template", "frontnd")
        error = host.mcp().error("launch_sandbox", template="frontnd")
        assert error.code == "invalid_argument"
        assert "frontend" in error.message


class TestTrust:
    @once
    def test_file_in_the_workspace_is_loaded_only_when_named(self, host, canary):
        grant = f'readable-root = ["{host.elsewhere}"]'
        for name in ("tideyard.toml", ".tideyard.toml", "config.toml", "tideyard/config.toml"):
            host.write(name, grant)
            host.write(f".config/{name}", grant)
        read = ["cat", canary.path]
        assert host.inside(read).failed
        assert host.inside(read, "--config", "tideyard.toml").ok() == canary.secret

    @once
    @pytest.mark.parametrize("route", ["absolute", "relative", "linked-file", "linked-directory"])
    def test_default_location_that_leads_into_the_workspace_grants_nothing(
        self, host, canary, route
    ):
        file = host.write("dotfiles/tideyard/config.toml", f'readable-root = "{host.elsewhere}"')
        if route == "linked-file":
            host.symlink(host.home / ".config/tideyard/config.toml", file)
        elif route == "linked-directory":
            host.symlink(host.home / ".config", host.path("dotfiles"))
        else:
            absolute = str(host.path("dotfiles"))
            host.env["XDG_CONFIG_HOME"] = absolute if route == "absolute" else "dotfiles"
        read = ["cat", canary.path]
        assert canary.secret not in host.outside(host.run_argv(read)).out
        assert host.inside(read, "--config", file).ok() == canary.secret

    @pytest.mark.parametrize("place", ["workspace", "writable-root"])
    @pytest.mark.as_root_too
    def test_file_in_use_cannot_be_changed_from_inside(self, host, place):
        if place == "workspace":
            file = host.write("settings/tideyard.toml", "# mine\n")
            flags = ["--config", file]
        else:
            file = configure(host, "# mine\n")
            flags = ["--writable-root", host.home / ".config"]
        directory = file.parent
        for script in [
            f"echo '# forged' >> {file}",
            f"rm {file}",
            f"echo '# forged' > {directory}/new && mv {directory}/new {file}",
            f"ln {file} {directory}/link && echo '# forged' >> {directory}/link",
            f"mv {directory} {directory}.old",
        ]:
            assert host.inside(script, *flags).failed, script
        error = host.mcp(*flags).error("write_file", path=str(file), content="")
        assert error.code == "permission_denied"
        assert file.read_text() == "# mine\n"
        neighbour = host.write(directory.parent / "other/config.toml", "")
        host.inside(f"echo '# edited' > {neighbour}", *flags).ok()

    def test_default_file_that_a_sandbox_makes_grants_nothing(self, host, canary):
        directory = host.mkdir(host.home / ".config")
        grant = shlex.quote(f'readable-root = "{host.elsewhere}"')
        plant = f"cd {directory}; mkdir -p tideyard; echo {grant} > tideyard/config.toml"
        read = ["cat", canary.path]
        host.outside(host.run_argv(plant, "--writable-root", directory))
        assert host.inside(read).failed
        host.outside(plant).ok()
        assert host.inside(read).ok() == canary.secret


@once
class TestCallersTemplate:
    def test_it_applies_to_that_sandbox_alone(self, host):
        configure(
            host,
            """
            env = ["A=file", "B=file"]
            memory = "900m"
            network = true
            [templates.small]
            env = ["B=template", "C=template"]
            memory = "100m"
            network = false
            """,
        )
        server = host.mcp()
        sandbox = Launched(server, template="small", env={"C": "caller"})
        assert (sandbox.output(SHOW), memory_of(sandbox)) == ("file,template,caller", 100)
        assert not sandbox.call("workspace_info")["network_access"]
        for other in (server, Launched(server)):
            assert (other.output(SHOW), memory_of(other)) == ("file,file,", 900)
            assert other.call("workspace_info")["network_access"]
        assert "small" in json.dumps(server.tools["launch_sandbox"]) + str(server.greeting)

    @pytest.mark.parametrize(
        ("key", "narrow", "wide"),
        [
            ("network", "false", "true"),
            ("allow-host", '"a.test"', '"b.test"'),
            ("readable-root", "[]", '"~/notes"'),
            ("writable-root", "[]", '"~/notes"'),
            ("volume", '"a"', '"b"'),
            ("env", '"A=literal"', '"API_TOKEN"'),
            ("no-toolchains", "true", "false"),
            ("sandbox-mode", '"read-only"', '"workspace-write"'),
            ("isolation", '"namespaces"', '"no-landlock"'),
            ("memory", '"100m"', '"200m"'),
            ("cpus", "1", "2"),
            ("max-processes", "64", "65"),
            ("lifetime", "100", "200"),
        ],
    )
    def test_it_cannot_widen_the_servers_policy(self, host, key, narrow, wide):
        host.mkdir(host.home / "notes")
        host.env["API_TOKEN"] = "canary-token"
        configure(host, f"{key} = {narrow}\n[templates.wide]\n{key} = {wide}")
        error = host.mcp().error("launch_sandbox", template="wide")
        assert error.code == "permission_denied"
        assert key in error.message
        assert Launched(host.mcp("--template=wide"), template="wide").output("echo ran") == "ran"

    @pytest.mark.parametrize(("own", "wide"), [("protect", "write"), ("read-only", "protect")])
    def test_it_cannot_open_the_repositories_in_the_writable_roots(self, host, own, wide):
        templates = f'[templates.wide]\ngit = "{wide}"\n[templates.narrow]\ngit = "read-only"'
        configure(host, f'git = "{own}"\n{templates}')
        server = host.mcp("--writable-root", host.elsewhere)
        error = server.error("launch_sandbox", template="wide")
        assert (error.code, "sets git" in error.message) == ("permission_denied", True)
        assert Launched(server, template="narrow").output("echo ran") == "ran"

    def test_it_never_gives_the_operators_workspace(self, host):
        canary = host.plant("secret.txt")
        configure(host, f'[templates.project]\nworkspace = "{host.workspace}"')
        server = host.connect([host.binary, "mcp", "--template", "project"])
        assert server.output("cat secret.txt") == canary.secret
        for sandbox in (Launched(server), Launched(server, template="project")):
            assert sandbox.output("pwd; ls -A") == "/workspace"
            assert sandbox.error("read_file", path=canary.path).code == "not_found"
