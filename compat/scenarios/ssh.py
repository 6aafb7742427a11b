"""A project that deploys over ssh with a key of its own, to a real sshd."""

from contextlib import AbstractContextManager
from pathlib import Path

from compat.lab import Lab
from compat.namespaces import SERVERS
from compat.registries import GIT
from compat.scenario import Known, Scenario, Step

SSHD = "/usr/sbin/sshd"
PORT = 2222
HOST = f"{GIT}:{PORT}"
# The project's key and known hosts, on top of the system's settings.
OPTIONS = f"-o Port={PORT} -i deploy-key -o UserKnownHostsFile=known-hosts -o IdentitiesOnly=yes"
SSHD_CONFIG = """
    AuthorizedKeysFile {0}/authorized-keys
    HostKey {0}/host-key
    PidFile none
    StrictModes no
    Subsystem sftp internal-sftp -d {0}
"""


def prepare(lab: Lab, project: Path) -> None:
    home = lab.home
    # ssh refuses a file here unless root or the user owns it. Most distributions ship one.
    (lab.empty("/etc/ssh/ssh_config.d") / "vendor.conf").write_text("ServerAliveInterval 77\n")
    lab.publish("site", {"index.html": "Welcome\n"})
    home.write(lab.remote / "sshd-config", SSHD_CONFIG.format(lab.remote))
    home.write(project / "sshd-config", SSHD_CONFIG.format(project))
    home.write(project / "remote", str(lab.remote))
    home.write(".ssh/config", f"Host production\nHostName {GIT}\nPort {PORT}\n")
    home.env["SSH_AUTH_SOCK"] = f"{home.env['XDG_RUNTIME_DIR']}/agent"
    home.sh(
        f"""
        for key in deploy-key ~/.ssh/id_ed25519 {lab.remote}/host-key; do
            ssh-keygen -q -t ed25519 -N '' -f $key
        done
        cat deploy-key.pub ~/.ssh/id_ed25519.pub > {lab.remote}/authorized-keys
        echo "[{GIT}]:{PORT} $(< {lab.remote}/host-key.pub)" | tee known-hosts > ~/.ssh/known_hosts
        ssh-agent -a $SSH_AUTH_SOCK && ssh-add ~/.ssh/id_ed25519
        """,
        project,
    )


def serve(lab: Lab) -> AbstractContextManager[None]:
    return lab.serving(
        f"{SSHD} -De -f sshd-config -o ListenAddress={SERVERS}:{PORT}", SERVERS, PORT
    )


STEPS = (
    Step("read the system's settings", f"ssh -TG {GIT} | grep -E '^(user|serveralive)'", "val 77"),
    Step("run a command", f"ssh {OPTIONS} {GIT} 'whoami; tr a-z A-Z' <<< hello", "HELLO", [HOST]),
    Step(
        "`scp` there and back",
        f"seq 100000 > sent; scp {OPTIONS} sent {GIT}:; scp {OPTIONS} {GIT}:sent back; wc back",
        "100000",
        [HOST],
    ),
    Step(
        "`git clone` and `git push`",
        f"""
        export GIT_SSH_COMMAND="cd $PWD && ssh {OPTIONS}"
        git clone -q {GIT}:"$(< remote)"/site.git && cd site
        git commit -q --allow-empty -m Deploy && git push -q && git ls-remote origin main
        """,
        "refs/heads/main",
        [HOST],
    ),
    Step(
        "a tunnel, through a shared connection",
        f"""
        ssh {OPTIONS} -fNM -S /tmp/control -L 8022:{HOST} {GIT}
        head -1 < /dev/tcp/127.0.0.1/8022; ssh -S /tmp/control -O exit {GIT}
        """,
        "SSH-2.0",
        [HOST],
    ),
    Step(
        "start an sshd and an agent, as tests do",
        f"""
        ssh-keygen -q -t ed25519 -N '' -f host-key; cp deploy-key.pub authorized-keys
        {SSHD} -De -f sshd-config -o ListenAddress=127.0.0.1:2200 & trap 'kill $!' EXIT
        ssh-agent sh -c 'ssh-add -q deploy-key && ssh -p 2200 -o ConnectionAttempts=30 \\
            -o StrictHostKeyChecking=no -o UserKnownHostsFile=/dev/null localhost whoami'
        """,
        "dev",
    ),
    Step(
        "log in with the user's key",
        "ssh -o BatchMode=yes production whoami",
        "dev",
        [HOST],
        known=Known("keys stay outside", "production", ["--ssh-agent"]),
    ),
)
NEEDS = {"ssh": "openssh-client", SSHD: "openssh-server"}
SCENARIO = Scenario("ssh", prepare, STEPS, NEEDS, service=serve)
