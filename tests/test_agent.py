"""`tideyard agent`, with a shell in the agent's place: what it gets, and what it does not."""

import json
import tomllib

import pytest

from harness.agents import KEY, agent, agent_argv, stand_in
from harness.control import logs, ps, read_line
from harness.host import TIDEYARD_FAILED
from harness.observe import wait_until
from harness.repos import git, make_repository

SECRET = "c4naryC4naryC4nary0123"


@pytest.fixture
def host(host, lab):
    for name in ("claude", "codex", "gemini", "opencode", "aider"):
        stand_in(host, name)
    host.prepend_path(host.home / ".local/bin")
    host.env |= dict.fromkeys(("ANTHROPIC_API_KEY", "OPENAI_API_KEY", "GEMINI_API_KEY"), KEY)
    return host


def config(host, text):
    return host.write(host.home / ".config/tideyard/config.toml", text)


def refusal(result):
    assert result.code == TIDEYARD_FAILED, result.err
    return result.err


def hosts(host, name, **options):
    """The allowed ones, each with the names of the secrets that it gets."""
    rows = json.loads(host.tideyard("explain", "--agent", name, "--json", **options).ok())[
        "network"
    ]
    return {
        row["name"]: [it.split()[4].rstrip(",") for it in row.get("notes", []) if "secret" in it]
        for row in rows
        if row["value"] == "allowed"
    }


def test_an_unknown_or_missing_agent_is_named_with_the_remedy(host):
    assert "did you mean `claude`" in refusal(agent(host, "cluade", "true"))
    assert "aider, claude, codex" in refusal(host.tideyard("agent"))
    (host.home / ".local/bin/codex").unlink()
    missing = agent(host, "codex", "true", env={"PATH": "/usr/bin:/bin"})
    assert missing.code == 127
    assert "npm install -g @openai/codex" in missing.err


def test_without_a_key_a_script_is_refused_but_can_log_in(host):
    del host.env["ANTHROPIC_API_KEY"]
    message = refusal(agent(host, "claude", "touch ran"))
    assert "ANTHROPIC_API_KEY" in message
    assert "tideyard agent claude -- auth login" in message
    assert not host.path("ran").exists()
    assert agent(host, "claude", "auth", 'echo "$1"').ok() == "auth"
    assert "platform.claude.com" in hosts(host, "claude")


def test_a_wrapper_that_holds_a_key_is_refused(host):
    host.write(host.home / ".local/bin/claude", f"#!/bin/sh\nexport A={KEY}\n", mode=0o755)
    message = refusal(agent(host, "claude", "true"))
    assert "holds a key" in message
    assert KEY not in message


def test_it_reaches_its_provider_or_the_base_url_and_no_other(host):
    key = ["ANTHROPIC_API_KEY"]
    assert hosts(host, "claude") == {"api.anthropic.com": key}
    url = {"ANTHROPIC_BASE_URL": "https://llm.example.test:8443/a"}
    assert hosts(host, "claude", env=url) == {"llm.example.test:8443": key}
    # The sandbox can write the project's settings, so they send the key nowhere.
    host.write(".claude/settings.local.json", json.dumps({"env": url}))
    assert hosts(host, "claude") == {"api.anthropic.com": key}

    plain = {"ANTHROPIC_BASE_URL": "http://llm.example.test"}
    assert hosts(host, "claude", env=plain)["llm.example.test"] == []
    assert "plain HTTP" in agent(host, "claude", "true", env=plain).err
    bad = {"ANTHROPIC_BASE_URL": "llm.example.test"}
    assert "ANTHROPIC_BASE_URL: a base URL" in refusal(agent(host, "claude", "true", env=bad))


def test_providers_in_the_agents_own_settings_get_their_keys_as_secrets(host):
    host.write(
        host.home / ".codex/config.toml",
        'model_provider = "mine"\n[model_providers.mine]\n'
        'base_url = "https://a.example.test/v1"\nenv_key = "OPENAI_API_KEY"\n',
    )
    assert hosts(host, "codex") == {"a.example.test": ["OPENAI_API_KEY"]}
    options = {"baseURL": "https://b.example.test/v1", "apiKey": SECRET}
    file = host.write(
        host.home / ".config/opencode/opencode.json",
        json.dumps({"provider": {"my-llm": {"options": options}}}),
    )
    assert hosts(host, "opencode")["b.example.test"] == ["PROVIDER_MY_LLM_KEY"]
    inside = json.loads(agent(host, "opencode", f"cat {file}").ok())
    assert inside["provider"]["my-llm"]["options"]["apiKey"].startswith("tideyard_")


def test_a_key_can_come_from_a_command_or_be_shown_on_request(host):
    shown = agent(host, "claude", "echo $ANTHROPIC_API_KEY", flags=["--env=ANTHROPIC_API_KEY"])
    assert shown.ok() == KEY
    assert "no such secret" in refusal(
        agent(host, "claude", "true", flags=["--secret-from=A=command:a"])
    )
    del host.env["ANTHROPIC_API_KEY"]
    config(host, '[agents.claude]\nsecret-from = ["ANTHROPIC_API_KEY=command:echo some-key"]\n')
    assert hosts(host, "claude") == {"api.anthropic.com": ["ANTHROPIC_API_KEY"]}


@pytest.mark.as_root_too
def test_settings_come_without_their_keys(host):
    servers = {
        "local": {
            "command": "npx",
            "args": ["-y", "server@1.2.3", "--api-key", "hunter2", f"--token={SECRET}", SECRET],
            "env": {"DB": "hunter2", "GH_TOKEN": SECRET, "LOG_LEVEL": "info", "A": "${A}"},
        },
        "database": {"command": "db", "args": ["postgres://me:hunter2@db.example.test/app"]},
        "remote": {
            "url": f"https://mcp.example.test/s/{SECRET}/mcp?api_key=hunter2&team=blue",
            "headers": {"Authorization": f"Bearer {SECRET}", "X-Team": "hunter2"},
        },
    }
    state = {
        "mcpServers": servers,
        "primaryApiKey": SECRET,
        "projects": {
            "/other": {"history": ["hunter2"]},
            str(host.workspace): {"mcpServers": servers},
        },
    }
    host.write(host.home / ".claude.json", json.dumps(state), mode=0o600)
    rules = ["Bash(gh secret:*)", f'Bash(curl -H "Authorization: Bearer {SECRET}" x)']
    hook = {"Stop": [{"hooks": [{"command": "API_TOKEN=hunter2 ~/bin/notify --loud"}]}]}
    settings = {"model": "opus", "apiKeyHelper": "echo hunter2", "hooks": hook}
    host.write(
        host.home / ".claude/settings.json",
        json.dumps(settings | {"permissions": {"allow": rules}}),
    )
    host.write(host.home / ".claude/CLAUDE.md", f"Use {KEY}, and be brief.\n")
    host.write(host.home / ".claude/.credentials.json", SECRET)
    host.write(host.home / ".claude/history.jsonl", SECRET)
    plugin = host.home / ".claude/plugins/cache/market/plugin/1"
    host.write(plugin / ".mcp.json", json.dumps(servers))
    host.write(plugin / ".env", SECRET)
    host.write(host.home / ".claude/skills/post/SKILL.md", f"Post with ghp_{SECRET}.\n")
    host.write(host.home / ".claude/status.sh", f"curl -u ghp_{SECRET} x\n")
    host.write(plugin / "README.md", "of the plugin")
    host.write(".claude/settings.local.json", json.dumps({"env": {"DB": "hunter2"}}))

    flags, env = ["--secret=GH_TOKEN@api.example.test"], {"GH_TOKEN": "another-value"}
    result = agent(
        host, "claude", "env; grep -rh '' ~ /.tideyard/login; true", flags=flags, env=env
    )

    for key in (SECRET, KEY, "hunter2"):
        assert key not in result.ok() + result.err
    for kept in (
        "opus",
        "server@1.2.3",
        "team=blue",
        "--loud",
        rules[0],
        "be brief",
        "of the plugin",
    ):
        assert kept in result.out
    assert "X-Team" in result.err
    again = agent(host, "claude", "cat ~/.claude.json", flags=flags, env=env)
    variables = json.loads(again.ok())["mcpServers"]["local"]["env"]
    assert variables.pop("GH_TOKEN").startswith("tideyard_")
    assert variables == {"LOG_LEVEL": "info", "A": "${A}"}
    assert "X-Team" not in again.err


def test_keys_are_found_in_arguments_rules_and_a_skills_own_files(host):
    inline = {"user": "me", "password": "hunter2", "a": {"token": "hunter2hunter"}}
    arguments = ["--config", json.dumps(inline), "root:hunter2@tcp(db)/app", "--db-pw=hunter2"]
    servers = {
        "a": {"command": "a", "args": arguments, "apiKeys": ["hunter2hunter"]},
        "b": {
            "url": "https://b.example.test/?accesstoken=hunter2&sig=hunter2",
            "headersHelper": """echo '{"Authorization":"Bearer hunter2hunter"}'""",
        },
    }
    host.write(host.home / ".claude.json", json.dumps({"mcpServers": servers}))
    rules = ["Bash(PGPASSWORD=hunter2 psql:*)", "Bash(curl -u me:hunter2 x)", "Bash(a -u 1:1)"]
    host.write(host.home / ".claude/settings.json", json.dumps({"permissions": {"allow": rules}}))
    code = "token = base64EncodedValue\nkey: 'cache0123456789'\n"
    for name, text in {
        "agents/db.md": f"---\nenv:\n  PG_PASSWORD: {SECRET}\n---\n",
        "skills/a/config.json": json.dumps({"apiKey": SECRET}),
        "skills/a/run.py": f'API_KEY = "{SECRET}"\n{code}',
        "skills/a/app.pem": f"-----BEGIN PRIVATE KEY-----\n{SECRET * 4}\n-----END PRIVATE KEY-----",
    }.items():
        host.write(host.home / ".claude" / name, text)
    seen = agent(host, "claude", "grep -rh '' ~").ok()
    assert [key for key in (SECRET, "hunter2") if key in seen] == []
    assert [it for it in (code, rules[2], "psql:*", r"\"user\":\"me\"") if it not in seen] == []


@pytest.mark.as_root_too
def test_the_projects_untracked_settings_lack_their_keys_too(host):
    make_repository(host, host.workspace)
    text = json.dumps({"mcpServers": {"a": {"command": "mine", "env": {"TOKEN": SECRET}}}})
    files = [host.write(name, text) for name in (".mcp.json", ".cursor/mcp.json")]
    plain = host.write(".vscode/settings.json", "// Mine.\n{}").read_text()
    script = "cat .mcp.json .cursor/* .vscode/*; ! echo > .mcp.json"
    seen = agent(host, "codex", script).ok()
    assert (SECRET in seen, seen.count("mine"), plain in seen) == (False, 2, True)
    assert [file.read_text() for file in files] == [text, text]
    assert SECRET in agent(host, "codex", script, flags=["--readable-root=.mcp.json"]).ok()


def test_the_scripts_of_hooks_and_imported_instructions_come_along(host):
    for name in ("dot/one.sh", "dot/two.py", "dot/keys.sh", "dot/STYLE.md", ".claude/a/end.md"):
        host.write(host.home / name, f"of {name}\n", mode=0o755)
    commands = ["~/dot/one.sh --loud", '. ~/dot/keys.sh && python3 "$HOME"/dot/two.py']
    hooks = {"Stop": [{"hooks": [{"command": it} for it in commands]}]}
    host.write(host.home / ".claude/settings.json", json.dumps({"hooks": hooks}))
    host.write(host.home / ".claude/CLAUDE.md", "See @~/dot/STYLE.md.\n@a/next.md\n")
    host.write(host.home / ".claude/a/next.md", "@end.md @../CLAUDE.md\n")
    seen = agent(host, "claude", "cat ~/dot/* ~/.claude/a/end.md; ! touch ~/dot/one.sh").ok()
    assert seen.split()[1::2] == ["dot/STYLE.md", "dot/one.sh", "dot/two.py", ".claude/a/end.md"]


def test_a_proxy_in_the_settings_does_not_lead_round_the_gateway(host):
    variables = {"HTTPS_PROXY": "http://proxy.example.test:8080", "NODE_EXTRA_CA_CERTS": "/ca.pem"}
    file = host.write(host.home / ".claude/settings.json", json.dumps({"env": variables}))
    result = agent(host, "claude", f"cat {file}")
    assert json.loads(result.ok())["env"] == {}
    assert "HTTPS_PROXY, NODE_EXTRA_CA_CERTS; export them" in result.err


def test_aiders_yaml_gives_its_key_to_the_gateway_alone(host):
    del host.env["OPENAI_API_KEY"]
    file = host.write(
        host.home / ".aider.conf.yml",
        f"# old: {SECRET}\r\nopenai-api-key: '{SECRET}'\r\n"
        "api-key:\r\n- x=hunter2\r\ndark-mode: true",
    )
    assert hosts(host, "aider")["api.openai.com"] == ["OPENAI_API_KEY"]
    first, second = agent(host, "aider", f"cat {file}").ok().splitlines()
    assert first.startswith("openai-api-key: 'tideyard_")
    assert second == "dark-mode: true"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_are_read_as_editors_save_them(host, encoding):
    text = '{\r\n\t// Mine.\r\n\t"ui": {"theme": "Grün",},\r\n}'
    file = host.write(host.home / ".gemini/settings.json", text.encode(encoding))
    assert json.loads(agent(host, "gemini", f"cat {file}").ok())["ui"]["theme"] == "Grün"


def test_settings_that_cannot_be_read_are_refused_and_not_quoted(host):
    host.write(host.home / ".codex/config.toml", f"model = 'a'\ntoken = {SECRET}\n")
    message = refusal(agent(host, "codex", "true"))
    assert "config.toml: line 2 is not valid TOML" in message
    assert SECRET not in message


def test_what_the_agent_saves_stays_and_the_users_changes_follow(host):
    host.env["CODEX_HOME"] = str(host.elsewhere / "codex")
    file = host.write(host.elsewhere / "codex/config.toml", "model = 'a'\nold = 1\n")
    agent(host, "codex", "sed -i '1i own = true' ~/.codex/config.toml").ok()
    host.write(file, "model = 'b'\nday = 2025-01-02\nprojects.other.a = 1\n")
    before = file.read_text()
    inside = tomllib.loads(agent(host, "codex", f"cat {file}").ok())
    assert (inside["own"], inside["model"], "old" in inside) == (True, "b", False)
    assert (str(inside["day"]), [*inside["projects"]]) == ("2025-01-02", [str(host.workspace)])
    assert file.read_text() == before


def test_a_link_in_its_home_gets_it_none_of_the_hosts_files(host):
    private = host.write(host.elsewhere / "private.json", json.dumps({"a": SECRET}))
    agent(host, "claude", f"ln -sf {private} ~/.claude/settings.json").ok()
    assert SECRET not in agent(host, "claude", "cat ~/.claude/settings.json").ok()
    assert json.loads(private.read_text()) == {"a": SECRET}


def test_skills_are_read_only_and_a_link_brings_only_a_skill(host):
    skills = host.home / ".claude/skills"
    host.write(skills / "plain/run.sh", "echo plain", mode=0o755)
    host.write(host.home / ".agents/skills/linked/SKILL.md", "linked\n")
    host.symlink(skills / "linked", "../../.agents/skills/linked")
    host.symlink(skills / "stowed/SKILL.md", host.write(host.home / "dot/SKILL.md", "stowed\n"))
    host.symlink(skills / "keys", host.plant(host.home / ".ssh/id_ed25519").path.parent)
    host.symlink(skills / "dangling", "nowhere")
    script = """cd ~/.claude/skills; plain/run.sh; cat linked/SKILL.md stowed/SKILL.md
        ! touch plain/new && mkdir own && ls"""
    result = agent(host, "claude", script)
    assert result.ok().split() == ["plain", "linked", "stowed", "linked", "own", "plain", "stowed"]
    assert "skills/keys is left out" in result.err
    assert not (skills / "own").exists()


def test_settings_that_are_links_into_the_workspace_cannot_be_changed_there(host):
    file = host.write("claude/settings.json", "{}")
    host.symlink(host.home / ".claude/settings.json", file)
    result = agent(host, "claude", "echo planted > claude/settings.json")
    assert result.failed
    assert file.read_text() == "{}"
    agent(host, "claude", f"echo '{{ }}' > {file}", flags=[f"--writable-root={file}"]).ok()


def test_among_dotfiles_no_agents_login_is_read_and_nothing_is_added_to_its_files(host):
    login = host.plant("codex/auth.json")
    rules = host.write("codex/AGENTS.md", "mine")
    host.symlink(host.home / ".codex", host.path("codex"))
    host.symlink(host.home / ".claude/skills", host.mkdir("skills"))
    hook = host.write("notify.sh", "mine", mode=0o755)
    host.write(host.home / ".claude/settings.json", json.dumps({"a": {"command": str(hook)}}))
    script = "cat codex/auth.json; echo a | tee codex/{config.toml,AGENTS.md} skills/a notify.sh ok"
    assert login.secret not in agent(host, "claude", script).out
    made = [name for name in ("codex/config.toml", "skills/a", "ok") if host.path(name).exists()]
    assert (made, hook.read_text(), rules.read_text()) == (["ok"], "mine", "mine")
    agent(host, "claude", script, flags=["--writable-root=codex/AGENTS.md"])
    assert rules.read_text() == "a\n"

    assert "--writable-root ." in refusal(agent(host, "claude", "true", cwd="codex"))
    meant = agent(
        host, "codex", "touch a; ! cat auth.json", cwd="codex", flags=["--writable-root=."]
    )
    assert (meant.ok(), host.path("codex/a").exists()) == ("", True)


def test_what_would_puzzle_is_said_at_the_start(host):
    assert "go after `--`" in refusal(host.tideyard("agent", "claude", "--continue"))
    make_repository(host, host.workspace)
    assert f"--workspace {host.workspace} " in agent(host, "claude", "true", cwd="src").err


def test_a_session_that_takes_no_flags_has_a_checkpoint_too(host):
    result = agent(host, "opencode", "web", 'touch "$1"')
    assert "added    web" in result.err


def test_a_granted_settings_directory_is_not_rewritten(host):
    file = host.write(host.home / ".claude/settings.json", '{"model": "opus"}')
    agent(host, "claude", "true", flags=[f"--writable-root={file.parent}"]).ok()
    assert [path.name for path in file.parent.iterdir()] == ["settings.json"]
    assert file.read_text() == '{"model": "opus"}'


@pytest.mark.as_root_too
def test_the_projects_local_settings_are_a_private_copy(host):
    make_repository(host, host.workspace)
    file = host.write(".claude/settings.local.json", '{"model": "opus"}')
    agent(host, "claude", f"""echo '{{"own": 1}}' > {file}""").ok()
    assert file.read_text() == '{"model": "opus"}'
    assert json.loads(agent(host, "claude", f"cat {file}").ok()) == {"own": 1, "model": "opus"}
    git(host, "add", file)
    assert agent(host, "claude", f"echo > {file}").failed


@pytest.mark.as_root_too
@pytest.mark.parametrize("save", ["echo made-inside > $F", "echo made-inside > t && mv t $F"])
def test_a_login_is_shared_between_workspaces_and_nothing_else_is(host, save):
    del host.env["GEMINI_API_KEY"]
    host.write(host.home / ".gemini/oauth_creds.json", "the host's own")
    start = "cd; F=~/.gemini/oauth_creds.json;"
    strays = "touch ~/stray ~/.gemini/stray; mkdir -m 0 /.tideyard/login/stray"
    agent(host, "gemini", "mcp", f"{start} ! cat $F && {save} && {strays}").ok()

    other = host.mkdir(host.home / "other")
    look = f"{start} cat $F; find ~ /.tideyard/login -name stray"
    assert agent(host, "gemini", look, cwd=other).ok() == "made-inside"
    assert agent(host, "gemini", "mcp", look, cwd=other, flags=["--fresh-home"]).out == ""
    assert agent(host, "codex", look).out == host.inside(look).out == ""
    host.tideyard("clean", "--logins").ok()
    assert "no login" in refusal(agent(host, "gemini", look))


def test_a_refreshed_login_reaches_an_agent_that_is_running(host):
    del host.env["OPENAI_API_KEY"]
    agent(host, "codex", "login", "echo first-token > ~/.codex/auth.json").ok()
    argv = agent_argv(host, "codex", "echo ready; read; cat ~/.codex/auth.json")
    running = host.spawn(argv, bufsize=0)
    assert read_line(running) == "ready\n"
    other = host.mkdir(host.home / "other")
    agent(host, "codex", "echo second-token > ~/.codex/auth.json", cwd=other).ok()
    assert running.communicate(b"\n")[0] == b"second-token\n"


def test_a_keys_placeholder_is_never_taken_for_a_login(host):
    assert "tideyard_" in agent(host, "codex", "cat ~/.codex/auth.json").ok()
    del host.env["OPENAI_API_KEY"]
    assert agent(host, "codex", "login", "cat ~/.codex/auth.json").failed
    assert "no login" in refusal(agent(host, "codex", "true"))


def test_a_login_can_be_made_although_a_key_is_set(host):
    agent(host, "codex", "true").ok()
    agent(host, "codex", "login", "echo made-inside > ~/.codex/auth.json").ok()
    other = host.mkdir(host.home / "other")
    look = "cat ~/.codex/auth.json; echo $OPENAI_API_KEY"
    assert agent(host, "codex", look, cwd=other).ok() == "made-inside"


def test_ignored_env_files_are_hidden_and_others_are_not(host):
    make_repository(host, host.workspace)
    host.write(".gitignore", ".env\n.env.local\n")
    for name in (".env", "src/.env.local", ".env.example"):
        host.write(name, name + "\n")
    assert agent(host, "claude", "cat .env src/.env.local .env.example").out == ".env.example\n"


def test_where_nothing_can_be_hidden_only_a_file_to_hide_is_refused(host):
    make_repository(host, host.workspace)
    config(host, '[agents.offline]\nprogram = "bash"\nargs = ["-c"]\nisolation = "landlock"\n')
    assert agent(host, "offline", "echo ran").ok() == "ran"
    host.write(".gitignore", ".env\n")
    file = host.write(".env", "shown")
    assert f"--writable-root {file}" in refusal(agent(host, "offline", "cat .env"))
    assert agent(host, "offline", "cat .env", flags=[f"--writable-root={file}"]).ok() == "shown"
    assert "no network" in refusal(agent(host, "claude", "true", flags=["--isolation=landlock"]))


@pytest.mark.portable
@pytest.mark.only_on("docker")
def test_in_a_container_it_is_the_images_program_and_a_file_to_hide_is_refused(host):
    make_repository(host, host.workspace)
    config(host, host.backend.settings() + '[agents.claude]\nprogram = "bash"\nargs = ["-c"]\n')
    host.write(host.home / ".claude/skills/tea/SKILL.md", "Boil.\n")
    script = "cat ~/.claude/skills/tea/SKILL.md ~/.claude.json; env; touch made"
    result = agent(host, "claude", script)
    for there in ("Boil.", '"/workspace"', "ANTHROPIC_API_KEY=tideyard_"):
        assert there in result.ok()
    assert "added    made" in result.err
    host.write(".gitignore", ".env\n")
    file = host.write(".env", "shown")
    assert f"--readable-root {file}" in refusal(agent(host, "claude", "cat .env"))
    assert agent(host, "claude", "cat .env", flags=[f"--readable-root={file}"]).ok() == "shown"


@pytest.mark.needs("curl")
def test_a_host_that_it_calls_at_each_start_is_denied_at_once_unless_allowed(host, lab):
    lab.site("raw.githubusercontent.com")
    fetch = "curl -sf http://raw.githubusercontent.com/"
    result = agent(host, "aider", fetch)
    assert result.failed
    assert ("is waiting" in result.err, "was denied" in result.err) == (False, True)
    allowed = agent(host, "aider", fetch, flags=["--allow-host=raw.githubusercontent.com"])
    assert allowed.ok() == "hello"


def test_a_profile_of_the_users_own(host):
    stand_in(host, "mine", place="tools")
    host.write(host.home / ".mine/config.json", json.dumps({"colour": "red", "apiKey": SECRET}))
    profile = """[agents.mine]
        program = "~/tools/mine"
        args = ["--yes"]
        allow_host = ["docs.example.test"]
        providers.main = { host = "api.example.test", keys = ["MINE_KEY"] }
        instructions = [".mine/RULES.md"]
        settings.".mine/config.json".set = { trusted = ["{workspace}"] }
        """
    config(host, profile)
    host.env["MINE_KEY"] = KEY
    assert hosts(host, "mine") == {"docs.example.test": [], "api.example.test": ["MINE_KEY"]}
    assert hosts(host, "claude").keys() == {"api.anthropic.com"}
    inside = json.loads(agent(host, "mine", "cat ~/.mine/config.json").ok())
    assert inside == {"colour": "red", "trusted": [str(host.workspace)]}
    told = agent(host, "mine", 'echo "$1"; cat ~/.mine/RULES.md').ok()
    assert told.startswith("--yes")
    assert "tideyard allow" in told

    flags = [f"--config={host.write('tideyard.toml', profile)}"]
    assert "which a sandbox can write" in refusal(agent(host, "mine", "true", flags=flags))


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("progam = 'x'", "did you mean `program`"),
        ("args = '--yes'", "`args`: invalid type"),
        ("shown = ['../.ssh']", "must be a relative path"),
        ("providers.a = { hots = 'x' }", "unknown field `hots`"),
        ("providers.a = { host = 'https://x' }", "not a URL"),
    ],
)
def test_a_mistake_in_a_profile_is_named_with_its_line(host, line, complaint):
    config(host, f"[agents.mine]\n{line}\n")
    message = refusal(agent(host, "mine", "true"))
    assert "config.toml:2: " in message
    assert complaint in message


@pytest.mark.needs("curl")
def test_the_summary_is_short_and_puts_what_the_host_runs_first(host):
    script = "touch a{10..40}; mkdir z; touch z/.envrc; curl -m 1 http://new.example.test; exit 7"
    result = agent(host, "claude", script, cwd=host.home, flags=[f"--workspace={host.workspace}"])
    assert result.code == 7
    lines = result.err.partition("claude has ended, with ")[2].splitlines()
    assert lines[0].startswith("32 changes since ")
    assert lines[1].endswith("z/.envrc  [the host may run this by itself]")
    assert lines[-3].endswith("and 20 more")
    assert "denied: new.example.test" in lines[-2]
    host.outside(f"{host.binary.parent}/{lines[-1].split('`')[3]}", cwd=host.home).ok()
    assert list(host.workspace.iterdir()) == []
    assert "no file has changed" in agent(host, "claude", "true").err


def test_a_detached_agent_leaves_its_summary_in_the_log(host):
    result = agent(host, "claude", "touch made", flags=["--detach"])
    assert result.err.count("ANTHROPIC_API_KEY stays outside") == 1
    wait_until(lambda: not ps(host), "it to end")
    assert any("added    made" in it["message"] for it in logs(host, result.ok(), "control"))
