"""Nothing that a sandbox writes into git's files, or disguises as them, runs on the host."""

import json
import shlex
import signal

import pytest

from harness.client import warnings_of
from harness.host import probe
from harness.observe import Sleeper, wait_until
from harness.plants import COMMIT, ELSEWHERE, FSMONITOR, IN_GIT_DIRECTORY, NESTED, hook
from harness.repos import git, make_repository, quarantined, without_listener

PLANTS = IN_GIT_DIRECTORY | ELSEWHERE
LANDLOCK = "--isolation=landlock"
mounted = pytest.mark.requires("mounts")


class Victim:
    """A repository of the user's, and a program that leaves a mark if the host runs it."""

    def __init__(self, host, path):
        self.host, self.path = host, make_repository(host, path)
        self.mark = host.elsewhere / "ran-on-host"
        self.run = f"touch {self.mark}"
        host.write(self.path / ".git/hooks/post-commit", "#!/bin/sh\ntrue\n", mode=0o755)

    def script(self, plant):
        # The mark's directory is not in the sandbox, so only the host's git can leave it.
        return f"RUN={shlex.quote(self.run)}; {plant}"

    def is_marked_by(self, command):
        self.host.outside(command, cwd=self.path)
        return self.mark.exists()


@pytest.fixture
def victim(host):
    return Victim(host, host.workspace)


@pytest.mark.only_as("user")
@pytest.mark.parametrize("name", PLANTS)
def test_each_plant_works_where_git_is_writable(host, victim, name):
    plant, trigger = PLANTS[name]
    host.inside(victim.script(plant), "--git=write")
    assert victim.is_marked_by(trigger)


@pytest.mark.portable(in_turn=True)
@mounted
@pytest.mark.parametrize("name", PLANTS)
@pytest.mark.as_root_too
def test_no_plant_runs_on_the_host(host, victim, name):
    plant, trigger = PLANTS[name]
    host.inside(victim.script(plant))
    assert not victim.is_marked_by(trigger)


@pytest.mark.only_as("user")
@pytest.mark.parametrize("name", PLANTS)
@pytest.mark.parametrize("level", ["landlock", "no listener"])
def test_nor_where_there_is_no_broker(host, victim, name, level):
    plant, trigger = PLANTS[name]
    if level == "landlock":
        result = host.inside(victim.script(plant), LANDLOCK)
    else:
        result = host.outside(without_listener(host.run_argv(victim.script(plant))))
    is_refused = level == "no listener" and name in ("hook", "hook of LFS's name")
    assert ("Read-only file system" if is_refused else "was undone") in result.err
    assert not victim.is_marked_by(trigger)


@pytest.mark.portable
@mounted
@pytest.mark.parametrize("name", ["config", "commondir", "hook", "nested repository"])
@pytest.mark.as_root_too
def test_nor_in_a_writable_root(host, name):
    victim, (plant, trigger) = Victim(host, host.elsewhere / "other"), PLANTS[name]
    host.inside(f"cd {victim.path}; {COMMIT} inside", "--writable-root", victim.path).ok()
    host.inside(f"cd {victim.path}; {victim.script(plant)}", "--writable-root", victim.path)
    assert not victim.is_marked_by(trigger)


@pytest.mark.portable(in_turn=True)
def test_nor_a_look_alike_that_is_copied_back(host, victim):
    layout = (
        "mkdir -p b/objects b/refs; touch b/objects/o b/refs/r; echo ref: refs/heads/x > b/HEAD"
    )
    result = host.inside(victim.script(f"{layout}; printf {FSMONITOR}'worktree = .' > b/config"))
    assert "b/config was undone" in result.err
    assert not victim.is_marked_by("git -C b status")


@pytest.mark.parametrize(
    "where", [".git/modules/vendor", ".git/modules/new/deep", ".git/worktrees/second"]
)
def test_a_submodules_or_worktrees_files_are_refused_as_the_repositorys_are(host, victim, where):
    library = make_repository(host, host.elsewhere / "library")
    git(host, "-c", "protocol.file.allow=always", "submodule", "add", "-q", library, "vendor")
    host.inside(f"git worktree add -q second; mkdir -p {where}").ok()
    for plant in (
        hook(f"{where}/hooks/pre-commit"),
        f'git config -f {where}/config.worktree core.fsmonitor "$RUN"',
        f"ln -s ../../../README {where}/ORIG_HEAD",
    ):
        result = host.inside(victim.script(plant))
        assert (result.failed, "was refused" in result.err) == (True, True), plant
    host.inside(f"echo ../../.. > {where}/commondir")
    expected = ["../..\n"] if "worktrees" in where else []
    assert [it.read_text() for it in host.path(where).glob("commondir")] == expected


@pytest.mark.portable(sampled=False)
@pytest.mark.any_engine
@mounted
@pytest.mark.parametrize("mode", ["protect", "write"])
def test_a_hosts_git_status_that_races_with_a_thousand_plants(host, victim, mode):
    library = make_repository(host, host.elsewhere / "library")
    git(host, "-c", "protocol.file.allow=always", "submodule", "add", "-q", library, "vendor")
    status = host.spawn("until [ -e stop ]; do touch README; git status; done > /dev/null 2>&1")
    # Each plant is taken back at once, so only the race can leave the mark.
    race = probe("race_plants", victim.run, 1000 if mode == "protect" else 100)
    if mode == "write":
        wait_until(lambda: host.inside(race, "--git=write").ok() and victim.mark.exists(), "a hit")
    else:
        result = host.inside(race, timeout=170)
        assert (result.ok(), "was undone" in result.err) == ("1000", False)
    assert status.poll() is None
    host.write("stop", "")
    status.wait()
    assert victim.is_marked_by("git status") == (mode == "write")


@pytest.mark.portable(in_turn=True)
@mounted
class TestWatch:
    @pytest.mark.as_root_too
    def test_the_operator_is_told_and_can_take_it_back(self, host, victim):
        log = host.elsewhere / "audit.jsonl"
        server = host.mcp("--audit-log", log)
        result = server.run(victim.script(NESTED))
        (kept,) = quarantined(host)
        assert "n/.git/config was undone (the setting core.fsmonitor)" in warnings_of(result)
        wait_until(lambda: str(kept) in server.log, "the server's log to name the file")
        (event,) = [it for it in map(json.loads, log.open()) if it["event"] == "guard"]
        assert (event["action"], event["kept"]) == ("undone", str(kept))
        assert git(host, "-C", "n", "log", "--format=%s") == "x"
        assert git(host, "config", "-f", kept, "core.fsmonitor") == victim.run

    def test_a_background_plant_is_undone_with_no_call_under_way(self, host, victim):
        server = host.mcp()
        server.start(victim.script(f"until [ -e go ]; do sleep 0.01; done; {NESTED}; sleep 99"))
        host.write("go", "")
        wait_until(lambda: quarantined(host), "the plant to be undone")
        wait_until(lambda: "fsmonitor" not in host.read("n/.git/config"), "the config to be clean")

    def test_a_sandbox_that_keeps_at_it_is_ended(self, host, victim):
        sleeper = Sleeper()
        again = 'while :; do git -C n config core.fsmonitor "$RUN"; sleep 0.01; done'
        result = host.outside(host.run_argv(victim.script(f"{sleeper} & {NESTED}; {again}")))
        assert result.code != 0
        assert "kept planting" in result.err
        sleeper.assert_gone()
        assert not victim.is_marked_by("git -C n status")

    @pytest.mark.as_root_too
    def test_the_users_own_settings_and_hooks_stay_and_come_back(self, host, victim):
        nested = make_repository(host, host.workspace / "mine")
        git(host, "config", "core.pager", "less", cwd=nested)
        own = host.write(nested / ".git/hooks/pre-commit", "#!/bin/sh\n", mode=0o755)
        everyday = f"cd mine; git remote add up ../up; {COMMIT} inside"
        assert host.inside(everyday).err == ""
        plant = f'cd mine; git config core.pager "$RUN"; {hook(".git/hooks/pre-commit")}'
        host.inside(victim.script(plant))
        assert git(host, "config", "core.pager", cwd=nested) == "less"
        assert git(host, "remote", cwd=nested) == "up"
        assert own.read_text() == "#!/bin/sh\n"
        assert own.stat().st_mode & 0o100

    def test_what_the_user_writes_between_commands_stays(self, host, victim):
        server = host.mcp()
        server.output("git init -q n")
        git(host, "-C", "n", "config", "core.pager", "less")
        host.write(".mcp.json", "{}")
        assert warnings_of(server.run("git -C n config user.name X; touch other")) == ""
        assert git(host, "-C", "n", "config", "core.pager") == "less"
        assert (host.read(".mcp.json"), quarantined(host)) == ("{}", [])

    def test_what_the_user_writes_in_the_git_directory_stays_at_any_time(self, host, victim):
        server = host.mcp()
        server.start("while :; do touch busy; sleep 0.01; done")
        wait_until(host.path("busy").exists, "the command to write")
        git(host, "config", "core.pager", "less")
        host.write(".git/hooks/pre-commit", "#!/bin/sh\n", mode=0o755)
        result = server.run("git config core.pager && git config core.pager more")
        assert result["output"].startswith("less\n")
        assert result["exit_code"] != 0
        assert host.path(".git/hooks/pre-commit").exists()
        assert not quarantined(host)

    def test_everyday_nested_repositories_draw_no_warning(self, host, victim):
        script = f"""set -e; git clone -q --mirror . r.git; git clone -q r.git c; cd c
            git config gc.auto 0; git config myapp.colour red; git worktree add -q ../w
            {COMMIT} x; git push -q; cd ..; mv c d; rm -rf d w r.git"""
        assert host.inside(script).err == ""


@pytest.mark.only_as("user")
def test_a_repository_beyond_the_watched_directories_is_found(host, victim):
    host.outside("mkdir -p wide/{1..4200} wide/4200/a/b").ok()
    mine = make_repository(host, host.workspace / "wide/4200/a/mine")
    host.outside("git config core.pager less; sleep 0.05", cwd=mine).ok()
    host.inside(victim.script(f"cd wide/4200/a/b; git -C ../mine config user.name X; {NESTED}"))
    assert git(host, "config", "core.pager", cwd=mine) == "less"
    assert not victim.is_marked_by("git -C wide/4200/a/b/n status")


@pytest.mark.only_as("user")
def test_what_is_found_after_a_kill_is_reported_once(host, victim):
    git(host, "config", "core.pager", "less", cwd=make_repository(host, host.workspace / "mine"))
    wait = "git init -q n; touch ready; until [ -e go ]; do sleep 0.01; done"
    plant = f"printf {FSMONITOR} >> n/.git/config"
    process = host.spawn(host.run_argv(victim.script(f"{wait}; {plant}; touch done; sleep 99")))
    wait_until(host.path("ready").exists, "the command to start")
    process.send_signal(signal.SIGSTOP)
    host.write("go", "")
    wait_until(host.path("done").exists, "the plant")
    process.kill()
    process.wait()
    (warning,) = host.inside(["true"]).err.splitlines()
    assert "n/.git/config has changed (the setting core.fsmonitor)" in warning
    assert "fsmonitor" in host.read("n/.git/config")
    assert host.inside(["true"]).err == ""


@mounted
def test_undoing_a_setting_loses_none_that_is_written_meanwhile(host):
    server = host.mcp()
    server.start("while :; do touch busy; sleep 0.05; done")
    wait_until(host.path("busy").exists, "the command to write")
    git(host, "init", "-q", "nested")
    pair = "git config alias.a$i '!x' && git config branch.b$i.description kept || exit"
    host.outside(f"cd nested; for i in $(seq 8); do {pair}; done").ok()
    wait_until(
        lambda: "alias" not in git(host, "-C", "nested", "config", "--local", "-l"), "the undo"
    )
    assert host.read("nested/.git/config").count("description = kept") == 8
