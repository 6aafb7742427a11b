"""Dockerfiles of ten styles give the files, modes and owners that Podman's builds of them have."""

import gzip
import io
import json
import subprocess
import tarfile

import pytest

from harness.accounts import small_image
from harness.oci import entry, hard_link, layer, store_of, stored, symlink

pytestmark = pytest.mark.only_on("podman")
# What one of the two mounts into a container.
RUNTIME = ("dev", "proc", "run", "sys", "etc/hostname", "etc/hosts", "etc/mtab", "etc/resolv.conf")
BUNDLE = layer(
    entry("pkg", type=tarfile.DIRTYPE, mode=0o750),
    entry("pkg/tool", b"tool", mode=0o4755, uid=70, gid=71),
    entry("pkg/data", b"data", mode=0o640),
    hard_link("pkg/same", "pkg/data", mode=0o640),
    symlink("pkg/link", "tool"),
)
CONTEXT = {
    "app/main.py": (b"print(1)\n", 0o644),
    "app/run.sh": (b"#!/bin/sh\necho ran > /ran\n", 0o755),
    "app/lib/deep/util.py": (b"", 0o600),
    "app/lib/debug.log": (b"log", 0o644),
    "app/lib/keep.log": (b"keep", 0o644),
    "package.json": (b"{}", 0o644),
    "package-lock.json": (b"{ }", 0o664),
    "with space.txt": (b"space", 0o644),
    "node_modules/a/index.js": (b"", 0o644),
    "bundle.tar": (BUNDLE, 0o644),
    "bundle.tgz": (gzip.compress(BUNDLE), 0o644),
    "plain.gz": (gzip.compress(b"no archive"), 0o644),
    ".dockerignore": (b"node_modules\n**/*.log\n!app/lib/keep.log\n", 0o644),
}
# Podman 4.3 has no heredocs and, unlike Docker, makes no WORKDIR that no later step uses.
STYLES = {
    "web-app": """FROM localhost/small:1
        WORKDIR /usr/src/app
        COPY package*.json ./
        RUN mkdir node_modules && cat package*.json > node_modules/.lock
        COPY . .
        EXPOSE 8080
        CMD ["node", "main.js"]""",
    "stages": """FROM localhost/small:1 AS build
        COPY app /src
        RUN mkdir -p /out/bin && cp /src/run.sh /out/bin && chown -R db:keys /out/bin
        FROM build AS test
        RUN touch /out/tested && ln -s bin /out/sbin
        FROM localhost/small:1
        COPY --from=test /out /opt/out
        COPY --from=0 /src/main.py /src/lib /opt/both/""",
    "scratch": """FROM localhost/small:1 AS tools
        FROM scratch
        COPY --from=tools /bin/busybox /bin/sh
        COPY --from=tools /etc/passwd /etc/group /etc/
        RUN echo made > /made
        USER db""",
    "accounts": """FROM localhost/small:1
        RUN echo app:x:1000:1000::/home/app:/bin/sh >> /etc/passwd && echo app:x:1000: >> /etc/group
        RUN mkdir -p /home/app && chown app: /home/app && mkdir -m 1777 /scratch
        COPY --chown=app:app app /home/app/code
        COPY --chown=70:71 --chmod=640 package.json /srv/new/
        USER app
        RUN id -u > ~/id && touch /scratch/mine && mkdir ~/code/build
        USER db:keys
        RUN id -u > /scratch/db && id -g >> /scratch/db""",
    "arguments": """ARG TAG=1
        ARG NAME=small
        FROM localhost/${NAME}:$TAG
        ARG TAG
        ARG DIR=/opt/v$TAG
        ENV HOME_DIR=$DIR/home MODE="a b" \\
            FALLBACK=${UNSET:-none}
        ENV OLD form with spaces
        WORKDIR $HOME_DIR
        RUN pwd > here
        WORKDIR ../next
        RUN echo "$TAG|$NAME|$DIR|$MODE|$FALLBACK|$OLD|$PWD" > values
        COPY package.json ${DIR}/${MODE:+set}.json""",
    "shells": """FROM localhost/small:1
        RUN echo first > /lines; \\
            # a comment in between
            echo 'a  b' >> /lines
        RUN ["touch", "/$not expanded"]
        COPY ["with space.txt", "/a b/"]
        COPY app/run.sh /usr/local/bin/
        RUN /usr/local/bin/run.sh
        SHELL ["/bin/sh", "-eu", "-o", "pipefail", "-c"]
        RUN echo $- > /flags""",
    "archives": """FROM localhost/small:1
        ADD bundle.tar /opt/plain/
        ADD bundle.tgz /opt/packed
        ADD plain.gz app/main.py /opt/files/
        COPY bundle.tgz /opt/""",
    "deletions": """FROM localhost/small:1
        RUN mkdir -p /a/b /c && touch /a/b/old /c/old /d && rm /bin/vi
        RUN rm -r /a/b /c /d && mkdir /a/b /d && touch /a/b/new /c && mv /root/notes /a
        RUN chmod 4711 /a/notes && ln /a/notes /a/hard && mkfifo /a/pipe && chmod 0 /d
        COPY package.json /a/b/new""",
    "links": """FROM localhost/small:1
        RUN mkdir -p /usr/lib /data && ln -s usr/lib /lib && ln -s /data /current && chmod 770 /data
        COPY package.json /lib/
        COPY app /current/app
        COPY alias /followed
        COPY app/*.sh app/*.p? /var/db/
        WORKDIR /current/work
        COPY package.json .""",
    "windows": """# escape=`
        from localhost/small:1
        maintainer Tess
        label a="b c" d=e
        run echo 'C:\\dir' `
            > /path
        run mkdir -p /tmp /home/user /workspace && touch /tmp/a /home/user/b /workspace/c /root/d
        healthcheck --interval=5s CMD true
        stopsignal SIGTERM
        entrypoint exec true""",
}


def listing(tar, owner=int):
    """Each path's type, mode, owners and contents. A hard link is the file that it names."""
    found = {}
    with tarfile.open(fileobj=io.BytesIO(tar)) as archive:
        for it in archive:
            name = it.name.removeprefix("./")
            if name != "." and not any(f"{name}/".startswith(f"{top}/") for top in RUNTIME):
                is_file = it.isfile() or it.islnk()
                content = archive.extractfile(it).read() if is_file else it.linkname
                content = content if len(content) < 200 else hash(content)
                kind = "file" if is_file else it.type
                found[name] = (kind, oct(it.mode & 0o7777), owner(it.uid), owner(it.gid), content)
    return found


def by_podman(engine, context):
    packed = subprocess.check_output(["tar", "-c", "-C", context, "."])
    reply = engine.api("POST", "build", params={"t": "localhost/built"}, content=packed)
    assert '"error' not in reply.text, reply.text
    asked = {"Image": "localhost/built", "Cmd": ["none"]}
    container = engine.api("POST", "containers/create", json=asked).json()["Id"]
    files = engine.api("GET", f"containers/{container}/export").content
    engine.api("DELETE", f"containers/{container}")
    return listing(files)


def by_tideyard(host, file):
    """A sandbox has mounts and an account of ours, so the layers are mounted here."""
    host.inside(["/bin/sh", "-c", ":"], "--backend=native", "--containerfile", file).ok()
    image = stored(host)[f"containerfile:{file}"].removeprefix("sha256:")
    record = json.loads((store_of(host) / "records" / image).read_text())
    lower = ":".join(it["name"] for it in reversed(record["layers"]))
    script = 'mount -t overlay -o "userxattr,lowerdir=$0" overlay /mnt && tar -c -C /mnt .'
    argv = ["unshare", "--mount", "sh", "-c", script, lower]
    files = subprocess.check_output(argv, cwd=store_of(host) / "layers")
    # Root's range of ids starts at a multiple of 65,536.
    return listing(files, lambda id: 1000 if id == 65529 else id % 65536)


@pytest.mark.parametrize("style", STYLES)
def test_it_has_what_podman_builds(host, engine, style):
    base = small_image(host).removeprefix("--image=")
    host.tideyard("pull", base).ok()
    engine.api("POST", "images/load", content=host.path(base.partition(":")[2]).read_bytes())
    for name, (content, mode) in CONTEXT.items():
        host.write(name, content, mode)
    host.symlink("alias", "package.json")
    host.symlink("app/current", "lib/deep")
    file = host.write("Dockerfile", STYLES[style] + "\n")
    assert by_tideyard(host, file) == by_podman(engine, host.workspace)
