"""What the steps of an E2B template do, and what its sandboxes get."""

import shlex

import pytest
from e2b import (
    AuthenticationException,
    Sandbox,
    SandboxException,
    Template,
    wait_for_file,
    wait_for_port,
    wait_for_process,
    wait_for_timeout,
    wait_for_url,
)

from harness import debs
from harness.accounts import every_id_map, with_a_range, with_ids
from harness.e2b import E2bServer, failure, listed, out, stored_files
from harness.e2b_templates import build, build_failure, on_base, serve_with_base_image
from harness.images import DEBIAN_NAME
from harness.index import Index, wheel
from harness.lab import PRIVATE

RANDOM = "cat /proc/sys/kernel/random/uuid"


@every_id_map
def test_a_sandbox_has_what_the_steps_have_made(host, ids):
    serve_with_base_image(host)
    host.write("app/main.sh", "#!/bin/sh\necho main\n", mode=0o755)
    literal = """{"a": 'b\\n'} `id` $(id) $"""
    template = (
        on_base(host.workspace)
        .run_cmd(["echo $HOME $PWD > first", "sudo touch /etc/by-sudo", "echo kept > /tmp/note"])
        .set_envs({"PATH": "/srv/app:$PATH", "LITERAL": literal, "CACHE": "${HOME}/cache"})
        .set_workdir("/srv")
        .set_workdir("app")
        .copy("app", ".")
        .run_cmd(["main.sh > said", 'echo "$CACHE $LITERAL" > ~/variables'])
        .make_dir(["a/b", "gone"], mode=0o750)
        .make_symlink("said", "link")
        .rename("a", "c")
        .remove("gone", recursive=True)
    )
    made = Template.build(template, "mine")
    sandbox = Sandbox.create("mine", envs={"FROM_IMAGE": "replaced"})
    assert out(sandbox, "echo $(whoami) $PWD $FROM_IMAGE $(main.sh)") == (
        "user /srv/app replaced main"
    )
    assert sandbox.files.read("variables") == f"/home/user/cache {literal}\n"
    assert out(sandbox, "ls; cat link; stat -c %a c/b").split() == (
        ["c", "link", "main.sh", "said", "main", "750"]
    )
    assert sandbox.files.read("first") == "/home/user /home/user\n"
    assert out(sandbox, "cat /tmp/note; ls /etc/by-sudo") == "kept\n/etc/by-sudo"
    assert f"TEMPLATE_ID={made.template_id}\nBUILD_ID={made.build_id}" in out(sandbox, "cat /.e2b")
    info = sandbox.get_info()
    assert (info.template_id, info.name) == (made.template_id, "mine")

    out(sandbox, "touch own ~/own /usr/local/bin/own /code/own")
    assert "--allow-root" in failure(sandbox, "sudo true").stderr
    other = Sandbox.create("mine")
    assert out(other, "echo $FROM_IMAGE; find . ~ /usr/local /code -name own") == "kept"


@with_ids("subordinate")
def test_a_builds_variables_do_not_reach_commands(host, ids):
    serve_with_base_image(host)
    template = on_base().set_envs({"TOKEN": "secret", "FROM_IMAGE": "changed"})
    Template.build(template.set_start_cmd("echo $TOKEN > started", "test -s started"), "parent")
    build(Template().from_template("parent").run_cmd("echo $TOKEN $FROM_IMAGE > built"))
    for name in "parent", "mine":
        sandbox = Sandbox.create(name)
        assert out(sandbox, "echo ${TOKEN-unset} $FROM_IMAGE; cat started") == "unset kept\nsecret"
    assert sandbox.files.read("built") == "secret changed\n"


@with_ids("subordinate")
def test_copy(host, ids):
    serve_with_base_image(host)
    for name in "src/a.txt", "src/b.txt", "src/c.md", "src/deep/d.txt", "src/secret", "é f":
        host.write(name, name)
    host.symlink("src/link", "a.txt")
    host.write(".dockerignore", "src/secret\n")
    template = (
        on_base(host.workspace)
        .copy("src", "whole")
        .copy("src/*.txt", "/out/glob", gzip=False)
        .copy(["é f", "src/c.md"], "/out/several/")
        .copy("src/link", "/out/resolved", resolve_symlinks=True)
        .copy("src/link", "/out/several")
        .copy_items([{"src": "src/deep", "dest": "/out/owned", "user": "db", "mode": 0o755}])
        .copy(".", "/out/all", force_upload=True)
    )
    build(template)
    sandbox = Sandbox.create("mine")

    def files(directory):
        return sorted(out(sandbox, f"cd {directory}; find * ! -type d").splitlines())

    assert (
        files("whole") == files("/out/all/src") == ["a.txt", "b.txt", "c.md", "deep/d.txt", "link"]
    )
    assert files("/out/glob") == ["a.txt", "b.txt"]
    assert files("/out/several") == ["c.md", "link", "é f"]
    assert out(sandbox, "cat /out/resolved; readlink whole/link") == "src/a.txta.txt"
    owners = out(sandbox, "stat -c '%u:%g %a' whole/a.txt /out/owned/d.txt")
    assert owners == "1000:1000 644\n70:70 755"


@with_a_range
def test_users(host, ids):
    api = serve_with_base_image(host, "--allow-root")
    host.write("note", "text")
    template = (
        on_base(host.workspace)
        .run_cmd("echo $(whoami) $PWD > /tmp/log", user="root")
        .run_cmd("echo $(whoami) $PWD > /tmp/second")
        .set_user("ann")
        .copy("note", "note")
        .set_workdir("/srv/anns")
        .run_cmd("echo $(whoami) $HOME > who")
    )
    build(template)
    sandbox = Sandbox.create("mine")
    assert out(sandbox, "cat /tmp/log /tmp/second who").splitlines() == (
        ["root /root", "user /home/user", "ann /home/ann"]
    )
    assert sandbox.files.write("new", "").path == "/home/ann/new"
    assert out(sandbox, "whoami; stat -c %U . ~/note ~/new").split() == ["ann"] * 4
    assert out(sandbox, "whoami", user="user") == "user"

    api.restart()
    assert any("refused as its user 'ann'; the operator can add" in it for it in build(template))
    with pytest.raises(AuthenticationException, match="--allow-root"):
        Sandbox.create("mine").commands.run("true")


def test_a_step_is_done_again_only_when_its_inputs_change(host):
    serve_with_base_image(host)

    def marks(*, from_here=False, **options):
        template = on_base(host.workspace).run_cmd(f"{RANDOM} > first").copy("input", "input")
        template = template.skip_cache() if from_here else template
        log = build(template.run_cmd(f"{RANDOM} > second; echo at work"), **options)
        return *out(Sandbox.create("mine"), "cat first second input").split(), log

    host.write("input", "one")
    first, second, _, log = marks()
    assert {"at work", "Uploaded 'input'", "[2/3] COPY input input"} <= {*log}
    assert "CACHED" not in log
    *again, log = marks()
    assert (again, log.count("CACHED")) == ([first, second, "one"], 3)
    assert "Skipping upload of 'input', already cached" in log
    host.write("input", "two")
    changed = marks()
    assert (changed[0], changed[1] != second, changed[2]) == (first, True, "two")
    forced = marks(from_here=True)
    assert (forced[0], forced[1] != changed[1]) == (first, True)
    assert marks(skip_cache=True)[0] != first


def test_a_failure_names_its_cause(host):
    serve_with_base_image(host)
    for template, words in [
        (on_base().run_cmd("echo the cause >&2; exit 3"), "it exited with 3: the cause"),
        (on_base().run_cmd("id", user="ghost"), "invalid username: 'ghost'"),
        (on_base().remove("nothing"), "failed to run command 'rm nothing'"),
        (on_base().set_workdir("/etc/passwd"), "/etc/passwd"),
        (on_base().set_user("ann"), "takes subordinate ids"),
        (on_base().set_envs({"A=B": "c"}), "cannot be empty or hold `=`"),
        (on_base().set_user("; exit 1"), "is no user's name"),
        (Template().from_template("nothing"), "template 'nothing' not found"),
        (Template().from_template("mcp-gateway").add_mcp_server("exa"), "'mcp-gateway' not found"),
        (Template().from_template("devcontainer").beta_dev_container_prebuild("."), "not found"),
        (Template().from_template("devcontainer").beta_set_dev_container_start("."), "not found"),
        (Template().from_image("no image"), "is no image"),
        (on_base().set_start_cmd("echo oh; exit 4", "false"), "exited with 4; the last output"),
        (on_base().set_start_cmd("sleep 99", wait_for_url("http://localhost")), "takes `curl`"),
    ]:
        assert words in build_failure(template)
    assert (Template.exists("broken"), listed(), stored_files(host)) == (False, [], set())
    with pytest.raises(SandboxException, match="tag 'default' does not exist"):
        Sandbox.create("broken")


@with_ids("subordinate")
def test_the_start_command_runs_at_each_start(host, ids):
    api = serve_with_base_image(host)
    start = f"sleep 0.2; {RANDOM} >> starts; exec httpd -f -p 8000"
    build(on_base().set_workdir("/srv").set_start_cmd(start, wait_for_port(8000)))
    sandbox = Sandbox.create("mine")

    def starts(sandbox):
        return len(api.visit(sandbox, 8000, "/starts").text.split())

    assert (starts(sandbox), sandbox.commands.list()) == (1, [])
    assert starts(sandbox.fork()[0]) == 2
    assert starts(Sandbox.create(sandbox.create_snapshot().snapshot_id)) == 2
    sandbox.pause()
    assert starts(sandbox.connect()) == 1
    sandbox.pause(mode="filesystem")
    assert starts(sandbox.connect()) == 2
    build(Template().from_template("mine").run_cmd("echo child > starts"), "child")
    assert starts(Sandbox.create("child")) == 2

    # Its files must stay in reach when the command no longer works.
    out(sandbox, "chmod 0 /srv")
    sandbox.pause(mode="filesystem")
    assert "/srv" in sandbox.connect().commands.run("true", cwd="/").stderr


def test_ready_commands(host):
    serve_with_base_image(host)
    for start, ready in [
        ("sleep 0.2; touch done; sleep 99", wait_for_file("done")),
        ("touch done", wait_for_timeout(600_000)),
        ("sleep 0.2; touch done; exec httpd -f -p 8000", "netstat -ltn | grep -q :8000"),
    ]:
        build(on_base().set_start_cmd(start, ready))
        assert Sandbox.create("mine").files.exists("done")
    build(on_base().set_ready_cmd("touch checked"))
    assert Sandbox.create("mine").files.exists("checked")


@pytest.mark.needs("curl", "pgrep")
def test_a_template_without_steps_needs_no_image(host):
    api = E2bServer(host)
    url = wait_for_url("http://127.0.0.1:8000")
    build(Template().from_template("base").set_start_cmd("python3 -m http.server 8000", url))
    assert api.visit(Sandbox.create("mine"), 8000).status == 200
    build(
        Template()
        .from_template("mine")
        .set_start_cmd("exec tail -f /etc/passwd", wait_for_process("tail"))
    )
    assert out(Sandbox.create("mine"), "pgrep -c tail; pgrep -c python3 || true") == "1\n0"


@with_ids("subordinate")
def test_a_dockerfile(host, ids):
    serve_with_base_image(host)
    host.write("note", "copied\n")
    text = """FROM e2bdev/base
ARG WHO=you
ENV GREETING="hello $WHO"
WORKDIR /app
COPY note .
RUN echo "$(whoami): $GREETING" >> note
CMD ["sleep", "infinity"]
"""
    template = Template(file_context_path=host.workspace).from_dockerfile(text)
    assert "COPY note ." in Template.to_dockerfile(template)
    assert '"startCmd": "sleep infinity"' in Template.to_json(template)
    build(template)
    assert out(Sandbox.create("mine"), "whoami; cat note") == "user\ncopied\nroot: hello you"


@with_ids("subordinate")
def test_the_installers_run_as_the_sdk_asks(host, ids):
    serve_with_base_image(host)
    stub = shlex.quote('#!/bin/sh\necho "$(whoami) ${0##*/} $*" >> /calls\n')
    stubs = f"for it in npm bun git; do echo {stub} > /bin/$it; chmod +x /bin/$it; done"
    template = (
        on_base()
        .run_cmd([stubs, "touch /calls", "chmod 666 /calls"], user="root")
        .npm_install("a")
        .bun_install("b", g=True)
        .git_clone("/repository", "copy")
    )
    build(template)
    assert out(Sandbox.create("mine"), "cat /calls").splitlines() == (
        ["user npm install a", "root bun install -g b", "user git clone /repository copy"]
    )


@pytest.mark.only_on("image")
def test_real_packages_on_the_operators_template(host, lab):
    lab.site(address=PRIVATE).pages |= debs.repository("greeter")
    index = Index(lab, address=PRIVATE).add(wheel("pebble"), wheel("stone"))
    host.env |= {"PIP_INDEX_URL": index.url, "PIP_TRUSTED_HOST": PRIVATE}
    settings = f'[templates.rocks]\nimage = "{DEBIAN_NAME}"\npackage = ["pebble"]\n'
    config = host.config(host.elsewhere / "c.toml", settings)
    hosts = [f"--allow-host={PRIVATE}:{port}" for port in (80, 8099)]
    E2bServer(host, f"--config={config}", *hosts)
    template = Template().from_template("rocks").apt_install("greeter").run_cmd("pebble")
    build(template.pip_install(["--index-url", index.url, "stone"]))
    sandbox = Sandbox.create("mine")
    assert out(sandbox, "greeter; pebble; stone") == "greeter is installed\npebble 1.0\nstone 1.0"
