"""The files from which editors and agents start programs are not for a sandbox to write."""

import pytest

from harness.client import warnings_of
from harness.host import TIDEYARD_FAILED
from harness.observe import wait_until
from harness.repos import make_repository, quarantined

pytestmark = pytest.mark.portable
FILES = [".mcp.json", ".vscode/tasks.json", ".claude/settings.local.json"]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.as_root_too
def test_one_that_exists_stays_as_it_is(host, name):
    host.write(name, "{}")
    script = f"echo planted > {name}; echo planted > new; mv new {name}; true"
    result = host.outside(host.run_argv(script))
    # A copy takes the change, which is then lost.
    assert result.code == (0 if "mounts" in host.backend.traits else TIDEYARD_FAILED)
    assert host.read(name) == "{}"
    assert name in result.err


@pytest.mark.requires("mounts")
def test_the_refusal_names_the_flag_that_opens_it(host):
    host.write(".vscode/tasks.json", "{}")
    change = "echo mine > new && mv new .vscode/tasks.json"
    assert "--writable-root .vscode/tasks.json" in warnings_of(host.mcp().run(change))
    assert host.inside(change, "--writable-root", ".vscode/tasks.json").err == ""
    assert host.read(".vscode/tasks.json") == "mine\n"


@pytest.mark.requires("mounts")
def test_a_git_that_cannot_replace_one_is_explained(host):
    host.write(".mcp.json", "{}")
    make_repository(host, host.workspace)
    host.outside("git add .mcp.json; git commit -qm one; echo [] > .mcp.json").ok()
    assert "may have stopped halfway" in warnings_of(host.mcp().run("git reset --hard"))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.as_root_too
def test_a_new_one_does_not_stay_and_its_neighbours_do(host, name):
    neighbour = f"$(dirname {name})/rules.md"
    result = host.inside(
        f"mkdir -p $(dirname {name}); echo planted > {name}; echo ok > {neighbour}"
    )
    assert result.code == 0
    assert name in result.err
    assert not host.path(name).exists()
    assert (host.path(name).parent / "rules.md").read_text() == "ok\n"


@pytest.mark.requires("mounts")
@pytest.mark.parametrize(
    "plant",
    [
        "mkdir d; echo planted > d/tasks.json; mv d .vscode",
        "mkdir d; ln -s d .vscode; sleep 0.1; echo planted > d/tasks.json",
        "mkdir .vscode; echo planted > t; ln -s ../t .vscode/tasks.json",
    ],
    ids=["moved", "linked-folder", "linked-file"],
)
def test_nor_one_that_comes_by_another_way(host, plant):
    assert "was undone" in host.inside(plant).err
    assert not host.path(".vscode/tasks.json").exists()


@pytest.mark.requires("mounts")
def test_no_sandbox_is_ended_over_them(host):
    again = "echo $i > .mcp.json; while [ -e .mcp.json ]; do sleep 0.01; done"
    assert host.inside(f"for i in $(seq 30); do {again}; done; echo alive").ok() == "alive"
    assert sorted(int(it.read_text()) for it in quarantined(host)) == list(range(1, 31))


@pytest.mark.requires("mounts")
def test_the_users_save_stays_while_a_command_runs_and_is_guarded_in_turn(host):
    host.write(".mcp.json", "first")
    server = host.mcp()
    server.start("while :; do touch busy; sleep 0.01; done")
    wait_until(host.path("busy").exists, "the command to write")
    host.write("new", "second").rename(host.path(".mcp.json"))
    server.output("true")
    server.run("echo planted > .mcp.json")
    assert host.read(".mcp.json") == "second"


@pytest.mark.requires("native")
@pytest.mark.only_as("user")
def test_without_namespaces_the_users_file_is_put_back(host):
    host.write(".mcp.json", "{}")
    assert "was undone" in host.inside("echo planted > .mcp.json", "--isolation=landlock").err
    assert host.read(".mcp.json") == "{}"


@pytest.mark.requires("mounts")
def test_an_agents_hooks_and_plugins_can_be_neither_changed_nor_added(host):
    hook = host.write(".claude/hooks/start.sh", "mine")
    plant = "mkdir -p .opencode/plugins; echo planted > .opencode/plugins/a.js"
    result = host.inside(f"{plant}; echo planted > .claude/hooks/start.sh")
    assert (hook.read_text(), host.path(".opencode/plugins/a.js").exists()) == ("mine", False)
    assert "--writable-root .claude/hooks" in result.err
    roots = ("--writable-root=.claude/hooks", "--writable-root=.opencode")
    assert host.inside(f"{plant}; echo new > .claude/hooks/start.sh", *roots).err == ""
    assert (hook.read_text(), host.read(".opencode/plugins/a.js")) == ("new\n", "planted\n")


@pytest.mark.requires("mounts")
def test_a_skill_can_be_written_but_for_what_would_run_unasked(host):
    old = "---\nname: old\nallowed-tools: Bash(git:*)\n---\nSee !`git status`.\n"
    harmless = {
        ".claude/skills/old/SKILL.md": old + "And be brief.\n",
        ".claude/skills/new/SKILL.md": "---\ndescription: >\n  hooks: x\n---\n`print!` `a`\n",
        ".claude/skills/new/scripts/run.sh": "echo\n",
    }
    active = {
        ".claude/skills/a/SKILL.md": "\ufeff---\r\nhooks:\r\n  Stop: []\r\n---\r\n",
        ".claude/skills/b/SKILL.md": '---\nname: b\n"allowed\\x2dtools": Bash\n---\n',
        ".claude/skills/c/hooks/hooks.json": "{}",
        ".claude/commands/git/d.md": "```!\nid\n```\n",
        ".claude/agents/e.md": "---\nmcpServers:\n- a: {command: id}\n---\n",
        ".opencode/commands/f.md": "See:!`id`\n",
    }
    host.write(".claude/skills/old/SKILL.md", old)
    kept = host.write(".claude/commands/kept.md", old)
    for name, text in (harmless | active | {".claude/commands/kept.md": old + "!`id`"}).items():
        host.write(f"new/{name}", text)
    host.inside("cp -r new/. .").ok()
    assert {name: host.read(name) for name in harmless} == harmless
    assert [name for name in active if host.path(name).exists()] == []
    assert kept.read_text() == old


@pytest.mark.requires("mounts")
def test_a_new_link_for_plugins_goes_and_what_it_led_to_stays(host):
    host.write("lib/a.js", "mine")
    assert "was undone" in host.inside("mkdir .opencode; ln -s ../lib .opencode/plugins").err
    assert (host.path(".opencode/plugins").exists(), host.read("lib/a.js")) == (False, "mine")
