"""Tasks for Harbor that do what its benchmarks' tasks do."""

from dataclasses import dataclass

from harness.lab import API

FROM = "FROM python:3.13-slim\n"
FETCH = "curl --silent --fail --max-time 20"


@dataclass
class Task:
    check: str
    solution: str = "true"
    dockerfile: str | None = FROM
    environment: str = ""


TASKS = {
    "packages": Task(
        dockerfile=f"""{FROM}ARG ONLY_IN_BUILD=1
ENV PATH=/opt/tools:$PATH GREETING="two words"
COPY files/ /opt/tools/
RUN chmod +x /opt/tools/tool && apt-get update
""",
        environment="cpus = 1\nmemory_mb = 2048\nstorage_mb = 10240",
        solution="apt-get install -y greet",
        check="""greet; test "$(tool)" = "two words"; test -z "$ONLY_IN_BUILD"; test "$PWD" = /
test "$(stat -c %U /usr/bin/greet)" = greet; su greet -c 'test ! -w /etc/passwd' """,
    ),
    "account": Task(
        dockerfile=f"{FROM}RUN useradd --create-home ada\nUSER ada\nWORKDIR /home/ada/work\n",
        solution="echo $HOME > mine",
        check='test "$(stat -c %U mine) $(cat /home/ada/work/mine)" = "ada /home/ada"',
    ),
    "service": Task(
        dockerfile=None,
        environment='docker_image = "python:3.13-slim"\nnetwork_mode = "no-network"',
        solution="nohup python3 -m http.server 80 --directory /etc &",
        check=f"""{FETCH} --retry 20 --retry-delay 1 --retry-connrefused http://localhost/passwd
! {FETCH} http://{API}/""",
    ),
    "allowlist": Task(
        environment=f'network_mode = "allowlist"\nallowed_hosts = ["{API}"]',
        check=f"{FETCH} http://{API}/; ! {FETCH} http://other.example.test/",
    ),
    "public": Task(check=f"{FETCH} http://{API}/; {FETCH} http://other.example.test/"),
    "unsolved": Task(check="test -e /solved"),
}


def write_tasks(host):
    for name, task in TASKS.items():
        score = "bash -ex /tests/check.sh; echo $(($? == 0)) > /logs/verifier/reward.txt"
        files = {
            "task.toml": f"[environment]\n{task.environment}\n",
            "instruction.md": "Solve it.\n",
            "solution/solve.sh": f"#!/bin/bash\n{task.solution}\n",
            "tests/test.sh": f"#!/bin/bash\n{score}\n",
            "tests/check.sh": task.check,
            "environment/files/tool": "#!/bin/sh\necho $GREETING\n",
        }
        if task.dockerfile:
            files["environment/Dockerfile"] = task.dockerfile
        for path, content in files.items():
            host.write(f"tasks/{name}/{path}", content)
