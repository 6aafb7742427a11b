"""Whole sessions, as an agent would have them."""

import pytest

from harness.repos import AUTHOR, git, last_commit, make_repository

pytestmark = [pytest.mark.portable, pytest.mark.as_root_too]
MAKEFILE = "check: answer\n\ttest $$(./answer) = 42\n"
PROGRAM = '#include <stdio.h>\nint main(void) { printf("%d\\n", 6 * 9); }\n'


@pytest.mark.needs("cc", "make", "curl")
@pytest.mark.requires("mounts")
def test_agent_fixes_builds_commits_and_serves_a_project(host, canary):
    host.write("Makefile", MAKEFILE)
    host.write("answer.c", PROGRAM)
    host.write(".gitignore", "/answer\n")
    make_repository(host, host.workspace)
    server = host.mcp()

    assert server.run("make check")["exit_code"] == 2
    assert "6 * 9" in server.call("read_file", path="answer.c")["content"]
    server.call("edit_file", path="answer.c", old_text="6 * 9", new_text="6 * 7")
    server.output("make -B check")
    server.call("write_file", path="site/index.html", content="<p>42</p>")
    server.output("git add -A && git commit -m 'Fix the answer'")

    dev_server = server.start("python3 -u -m http.server 8000", cwd="site")
    server.expect(dev_server, "Serving HTTP")
    assert server.output("curl -sS localhost:8000") == "<p>42</p>"
    server.expect(dev_server, '"GET / HTTP/1.1" 200')
    assert server.call("stop_process", process_id=dev_server)["status"] == "stopped"
    assert server.run("curl -sS localhost:8000")["exit_code"] == 7

    assert server.error("read_file", path=str(canary.path)).code == "not_found"
    assert server.run(f"echo x > {canary.path}")["exit_code"] == 1
    assert server.close() == 0
    assert canary.intact
    assert last_commit(host) == f"Fix the answer by {AUTHOR}"
    assert git(host, "status", "--porcelain") == ""
