"""Runs as root in a virtual machine of its own, and prints a line of JSON for each step."""

import glob
import json
import os
import subprocess
import sys
import time
import traceback

USER, RESERVED_ID = 1000, 65529
CGROUPS = "/sys/fs/cgroup"
# Unmapped, so that only a cgroup can see it.
FILL_MEMORY_FILE = (
    "python3 -S -c 'import os; os.posix_fallocate(os.memfd_create(\"m\"), 0, {} << 20)'"
)


def write(path, text):
    with open(path, "w") as file:
        file.write(text)


def read(path):
    with open(path) as file:
        return file.read().strip()


class Place:
    """A home and a workspace, and a cgroup to start Tideyard in."""

    count = 0

    def __init__(self, uid, owner=None, cgroup=None):
        Place.count += 1
        self.uid, self.top, self.cgroup = uid, f"/var/{Place.count}", CGROUPS
        self.workspace = f"{self.top}/workspace"
        for path in (self.top, f"{self.top}/home", self.workspace):
            os.makedirs(path)
            os.chown(path, uid, uid)
        if owner is not None:
            os.chown(self.workspace, owner, owner)
        if cgroup:
            self.cgroup += f"/{Place.count}"
            os.mkdir(self.cgroup)
            for name in (".", "cgroup.procs", "cgroup.subtree_control"):
                os.chown(f"{self.cgroup}/{name}", uid, uid)
        if cgroup == "delegated":
            os.setxattr(self.cgroup, "user.delegate", b"1")

    def _enter(self):
        write(f"{self.cgroup}/cgroup.procs", "0")
        os.setgid(self.uid)
        os.setuid(self.uid)

    def start(self, *argv):
        env = {"PATH": os.environ["PATH"], "HOME": f"{self.top}/home"}
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return subprocess.Popen(
            argv, cwd=self.workspace, env=env, preexec_fn=self._enter, text=True, **pipes
        )

    def run(self, *argv):
        process = self.start(*argv)
        out, err = process.communicate()
        return {"code": process.returncode, "out": out, "err": err}

    def promises(self, level, *flags):
        probe = ["python3", "-S", "/probes/promises.py", self.top]
        ran = self.run(*probe, "tideyard", f"--isolation={level}", *flags)
        return json.loads(ran["out"]) if ran["code"] == 0 else ran

    def doctor(self, level):
        report = json.loads(self.run("tideyard", "doctor", "--json", f"--isolation={level}")["out"])
        return {check["name"]: check for check in report["checks"]}

    def sandbox_cgroups(self):
        return glob.glob(f"{self.cgroup}/tideyard-*")


class Server:
    def __init__(self, place, *flags):
        self.process = place.start("tideyard", "mcp", "--workspace=.", *flags)
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}}
        self.request("initialize", hello | {"clientInfo": {"name": "test", "version": "1"}})

    def request(self, method, params):
        message = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        print(json.dumps(message), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or self.process.stderr.read())["result"]

    def call(self, tool, **arguments):
        result = self.request("tools/call", {"name": tool, "arguments": arguments})
        return result.get("structuredContent", result)

    def run(self, command):
        return self.call("run_command", command=command)

    def close(self):
        self.process.communicate()


def limits(place, level):
    server = Server(place, "--memory=64m", "--cpus=0.9", f"--isolation={level}")
    (cgroup,) = place.sandbox_cgroups()
    found = {
        "info": server.call("workspace_info"),
        "settings": [
            read(f"{cgroup}/{name}") for name in ("memory.max", "memory.swap.max", "cpu.max")
        ],
        "members": [read(f"/proc/{pid}/comm") for pid in read(f"{cgroup}/cgroup.procs").split()],
        "over": server.run(FILL_MEMORY_FILE.format(100)),
        "under": server.run(FILL_MEMORY_FILE.format(20)),
        "spin": server.run("timeout 1 sh -c 'while :; do :; done'"),
        "cpu": dict(line.split() for line in read(f"{cgroup}/cpu.stat").splitlines()),
    }
    server.close()
    return found | {"left": place.sandbox_cgroups()}


def roots_run():
    place = Place(0, owner=USER)
    ran = place.run(
        "tideyard", "run", "--memory=64m", "--", "sh", "-c", FILL_MEMORY_FILE.format(100)
    )
    return ran | {"left": place.sandbox_cgroups()}


def managed_cgroup():
    place = Place(USER, cgroup="managed")
    ran = place.run("tideyard", "run", "--cpus=0.5", "--", "true")
    return ran | {"made": glob.glob(f"{place.cgroup}/tideyard*")}


def git_guards():
    place = Place(USER)
    layout = "mkdir -p .git/hooks .git/objects .git/refs; echo ref: refs/heads/x > .git/HEAD"
    place.run("sh", "-c", f"{layout}; touch .git/config")
    tries = "touch .git/hooks/x || echo x >> .git/config || mv .git moved || touch .git/index"
    return place.run("tideyard", "run", "--", "sh", "-c", tries) | {
        "files": sorted(glob.glob("**", root_dir=f"{place.workspace}/.git", recursive=True)),
        "config": read(f"{place.workspace}/.git/config"),
    }


def root_in_an_image(uid):
    """Linux 6.1 maps no ids on tmpfs, so root's workspace belongs to the sandbox's id already."""
    place = Place(uid)
    os.chown(place.workspace, *[uid or RESERVED_ID] * 2)
    os.makedirs(f"{place.workspace}/.vscode")
    write(f"{place.workspace}/.vscode/tasks.json", "{}")
    script = """id -u; rm /bin/ping; echo new > /etc/new; cat /etc/new /var/db/rows
        cp /bin/busybox /tool; chmod 4755 /tool; cp /tool tool; chmod 4755 tool
        stat -c %a /tool tool
        for way in 'rm .vscode/tasks.json' 'umount .vscode/tasks.json' 'mount -t tmpfs none /mnt' \\
            'unshare -U true' 'mknod /disk b 8 0' 'cat /proc/1/environ'; do
            if $way; then echo $way; fi
        done"""
    flags = ["--image=docker-archive:/image.tar", "--allow-root"]
    ran = place.run("tideyard", "run", *flags, "--", "sudo", "sh", "-ec", script)
    return ran | {"owners": [os.stat(it).st_uid for it in glob.glob(f"{place.workspace}/*")]}


def runaway(command):
    """With no flag. The workspace has a small disk of its own, as `/` is in memory here."""
    place = Place(USER)
    # The reserve of a much smaller one would not outlast the stalls of an emulator on a busy host.
    options = f"size=384m,uid={USER},gid={USER},mode=755"
    subprocess.run(["mount", "-t", "tmpfs", "-o", options, "disk", place.workspace], check=True)
    outside = place.start("sh", "-c", "read line; head -c 1m /dev/zero > own && wc -c < own")
    kills = kernel_kills()
    ran = place.run("tideyard", "run", "--", "sh", "-c", command)
    ran |= {"outside": outside.communicate("go\n")[0], "kernel kills": kernel_kills() - kills}
    subprocess.run(["umount", "-l", place.workspace], check=True)
    return ran


def kernel_kills():
    return int(dict(line.split() for line in read("/proc/vmstat").splitlines())["oom_kill"])


def forbid_user_namespaces():
    write("/proc/sys/user/max_user_namespaces", "0")
    return Place(USER).run("tideyard", "run", "--", "true")


STEPS = {
    "kernel": lambda: os.uname().release,
    "namespaces as user": lambda: Place(USER).promises("namespaces"),
    "namespaces as root": lambda: Place(0, owner=USER).promises("namespaces"),
    "root inside": lambda: Place(0, owner=USER).promises("namespaces", "--allow-root"),
    "image as user": lambda: root_in_an_image(USER),
    "image as root": lambda: root_in_an_image(0),
    "namespaces doctor": lambda: Place(USER).doctor("namespaces"),
    "namespaces limits": lambda: limits(Place(USER, cgroup="delegated"), "namespaces"),
    "git": git_guards,
    "root's run": roots_run,
    "root's own workspace": lambda: Place(0).run("tideyard", "run", "--", "true"),
    "managed cgroup": managed_cgroup,
    "endless allocation": lambda: runaway(
        "python3 -S -c 'held = [b\"x\" * (1 << 20) for _ in iter(int, 1)]'"
    ),
    "endless log in /tmp": lambda: runaway("/usr/bin/yes > /tmp/log"),
    "endless log": lambda: runaway("/usr/bin/yes > log"),
    "no user namespaces": forbid_user_namespaces,
    "landlock as user": lambda: Place(USER).promises("landlock"),
    "landlock as root": lambda: Place(0).promises("landlock"),
    "landlock doctor": lambda: Place(USER).doctor("landlock"),
    "landlock limits": lambda: limits(Place(USER, cgroup="delegated"), "landlock"),
}

if "tideyard.throwaway" not in read("/proc/cmdline").split():
    sys.exit("this overwrites /etc/shadow, so it runs only in the machine of harness/machine.py")
os.umask(0o022)
write(f"{CGROUPS}/cgroup.subtree_control", "+memory +cpu")
write("/etc/shadow", "root's alone")
os.chmod("/etc/shadow", 0o600)
for name, step in STEPS.items():
    started = time.monotonic()
    try:
        print("step", json.dumps([name, step()]), flush=True)
    except Exception:
        traceback.print_exc(file=sys.stdout)
    print(f"{name} took {time.monotonic() - started:.1f} s", flush=True)
