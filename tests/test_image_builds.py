"""Builds with no engine."""

import gzip
import os

import pytest

from harness import debs, images
from harness.accounts import every_id_map, sh, small_image, with_a_range
from harness.lab import API, PRIVATE, allow
from harness.oci import Distribution, Image, entry, layer, layers_of, stored, symlink

BASE = "FROM localhost/small:1\n"
FETCH = f"printf 'GET / HTTP/1.0\\r\\nHost: {API}\\r\\n\\r\\n' | nc {API} 80"


@pytest.fixture(autouse=True)
def base(request, host):
    if "ids" in request.fixturenames:
        request.getfixturevalue("ids")
    if host.backend.is_plain:
        host.tideyard("pull", small_image(host).removeprefix("--image=")).ok()


def build(host, text, script="true", *flags, path="Dockerfile"):
    file = host.write(path, text)
    return host.outside(host.run_argv(sh(script), "--containerfile", file, *flags))


def steps(result):
    result.ok()
    return [
        int(it.split()[3].strip(":")) for it in result.err.splitlines() if "building, line" in it
    ]


@every_id_map
def test_a_step_is_done_again_only_when_its_inputs_change(host, ids):
    text = (
        BASE
        + "RUN cat /proc/sys/kernel/random/uuid > /first\nCOPY src /src\nRUN cat /src/* > /sum\n"
    )
    host.write("src/a", "one")
    first = build(host, text, "cat /first")
    assert steps(first) == [2, 3, 4]
    host.write("src/a", "one")
    host.write("unrelated", "")
    again = build(host, text, "cat /first")
    assert (again.out, again.err) == (first.out, "")
    host.write("src/a", "two")
    changed = build(host, text, "cat /first /sum")
    assert (steps(changed), changed.out) == ([3, 4], first.out + "two")
    host.path("src/a").chmod(0o755)
    assert steps(build(host, text)) == [3, 4]
    assert f"containerfile:{host.path('Dockerfile')}" in stored(host)


def test_a_failed_step_names_its_line_and_stores_nothing(host):
    for _ in range(2):
        result = build(host, BASE + "\nRUN touch /made && echo the cause >&2 && exit 3\n")
        assert "line 3, `RUN touch /made" in result.err
        assert "exited with 3: the cause" in result.err


def test_heredocs(host):
    text = """FROM localhost/small:1
ARG WHO=you
RUN <<EOF
mkdir /out
echo "script for $WHO" > /out/1
EOF
RUN cat <<A > /out/2 && cat <<-'B' > /out/3
first $WHO
A
\t\tsecond $WHO
\tB
RUN <<EOF
#!/bin/awk -f
BEGIN { print "awk" > "/out/4" }
EOF
COPY <<5 <<"6" /out/
"copied" for $WHO
5
# not for $WHO
6
COPY --chmod=755 <<EOF /bin/made
#!/bin/sh
echo made
EOF
"""
    assert build(host, text, "cat /out/*; made; test ! -e /.tideyard-script").ok().splitlines() == [
        *("script for you", "first you", "second $WHO", "awk"),
        *('"copied" for you', "# not for $WHO", "made"),
    ]


@with_a_range
def test_mounts_are_there_for_their_step_alone(host, ids):
    host.write("lock", "bound\n")
    text = """FROM localhost/small:1 AS tools
RUN echo staged > /root/tool
FROM localhost/small:1
RUN --mount=type=bind,source=lock,target=/lock --mount=from=tools,source=/root,target=/tools \\
    --mount=type=cache,target=/var/db \\
    cat /lock /tools/tool > /seen && ls /var/db >> /seen && touch /var/db/x
"""
    script = "cat /seen; sudo ls /var/db; test ! -e /lock -a ! -e /tools"
    assert build(host, text, script, "--allow-root").ok().split() == ["bound", "staged", "rows"]


@with_a_range
def test_a_mounts_options_as_projects_write_them(host, ids):
    text = """FROM localhost/small:1
USER db
RUN --mount=type=cache,target="/open",mode=0777 --mount="type=cache,target=/root,uid=70" \\
    --mount=type=tmpfs,Target=/scratch --mount=type=secret,id=token --mount=type=ssh \\
    touch /open/a /root/a /scratch/a && test ! -e /run/secrets/token
"""
    assert build(host, text, "stat -c %u:%a /root", "--allow-root").ok() == "0:700"


def test_a_cache_lasts_from_one_step_to_the_next(host):
    fetch = BASE + "RUN --mount=type=cache,id=a,target=/one echo fetched > /one/file\n"
    build(host, fetch).ok()
    for name in ("first", "second"):
        use = f"RUN --mount=type=cache,id=a,target=/two cp /two/file /{name}"
        result = build(host, fetch + use, f"cat /{name}; test ! -e /one -a ! -e /two")
        assert (result.ok(), steps(result)) == ("fetched", [2, 3] if name == "first" else [3])


def test_a_failed_step_keeps_no_copy_of_its_mounts(host):
    before = layers_of(host)
    assert "exited with 1" in build(host, BASE + "RUN --mount=target=/src false\n").err
    assert sorted(layers_of(host)) == sorted(before)


def test_modes_in_letters(host):
    host.write("src/deep/plain", "", 0o640)
    host.write("src/program", "", 0o700)
    text = BASE + "COPY --chmod=+x src /a\nCOPY --chmod=u=rwX,go=rX,o-r src /b\n"
    script = "stat -c %a /a/deep/plain /b/deep /b/deep/plain /b/program"
    assert build(host, text, script).ok().split() == ["751", "751", "640", "751"]


def test_the_later_of_an_argument_and_a_variable_counts(host):
    text = f"""FROM --platform=linux/{os.uname().machine} localhost/small:1
ENV A=env
ARG A=arg B=arg
ENV B=env C=$A
RUN echo $A $B $C > /seen
"""
    assert build(host, text, "cat /seen; echo $A").ok().split() == ["arg", "env", "arg", "env"]


def test_two_stars_ignore_a_name_at_any_depth(host):
    for name in (".env", "src/a.env", "src/kept"):
        host.write(name, "")
    host.write(".dockerignore", "**.env\nDockerfile\n.dockerignore\n")
    assert build(host, BASE + "COPY . /all\n", "find /all -type f").ok() == "/all/src/kept"


def test_an_ignore_pattern_that_is_too_large_is_refused(host):
    host.write(".dockerignore", "?" * 300_000)
    assert "cannot use the pattern" in build(host, BASE + "COPY . /all\n").err


@with_a_range
def test_files_that_only_another_account_can_read_are_copied(host, ids):
    text = BASE + "COPY --from=small:1 /var/db /root/db\nCOPY --chown=db Dockerfile /var/db/\n"
    script = "sudo stat -c '%u:%g %a' /root /root/db/rows /var/db /var/db/Dockerfile"
    found = build(host, text, script, "--allow-root").ok().splitlines()
    assert found == ["0:0 700", "70:70 600", "70:70 700", "70:70 644"]


@pytest.mark.only_as("user")
def test_with_one_id_another_owner_is_refused(host):
    assert "takes subordinate ids" in build(host, BASE + "COPY --chown=db Dockerfile /\n").err


def test_a_stage_that_the_last_does_not_need_is_not_built(host):
    assert steps(build(host, "FROM missing AS test\nRUN false\n" + BASE + "RUN true\n")) == [4]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("RUN --mount=type=secret,id=a,required true", "a required `RUN --mount=type=secret`"),
        ("COPY --chmod=rwx a b", "is no mode"),
        ("RUN --network=host true", "`RUN --network=host` is not supported"),
        ("RUN --security=insecure true", "`RUN --security` is not supported"),
        ("COPY --parents a b", "`COPY --parents` is not supported"),
        ("ADD https://example.test/a /a", "`ADD` of a URL is not supported"),
        ("CPY a b", "did you mean `COPY`"),
        ("COPY a", "lacks an argument"),
        ("RUN <<EOF\ntrue", "heredoc has no last line"),
    ],
    ids=lambda it: it[:20],
)
def test_what_is_not_supported_is_refused_before_any_step(host, line, cause):
    said = build(host, f"{BASE}RUN true\n{line}\n").err
    assert (cause in said, "line 3" in said, "building" in said) == (True, True, False), said


def test_variables_that_double_are_refused(host):
    assert "limit of 4 MiB" in build(host, BASE + "ENV A=aa\n" + "ENV A=$A$A\n" * 40).err


@pytest.mark.parametrize(
    "save",
    [
        lambda text: ("\ufeff" + text.replace("\n", "\r\n")).encode(),
        lambda text: text.replace("\n", " \r\n").encode("utf-16"),
        lambda text: text.replace(" ", "\t").rstrip().encode(),
    ],
    ids=["bom-crlf", "utf-16", "tabs"],
)
def test_files_as_editors_save_them(host, save):
    for name in ("kept", "left-out"):
        host.write(f"src/{name}", "")
    host.write(".dockerignore", save("#\nsrc/left-out\n"))
    text = BASE + "# why\nENV A=1 \\\n B=2\nWORKDIR /app\ncopy src .\nRUN echo $A$B > sum\n"
    assert build(host, save(text), "ls /app; cat /app/sum").ok().split() == ["kept", "sum", "12"]


class TestAProjectsOwn:
    """A sandbox can write the Dockerfile, so its build gets no more than that sandbox."""

    def test_network(self, host, lab):
        lab.site(API)
        text = f"{BASE}RUN {FETCH} | grep hello > /page\n"
        assert API in (denied := build(host, text)).err.partition("exited with")[2], denied.err
        assert build(host, text, "cat /page", path=host.elsewhere / "Dockerfile").ok() == "hello"
        # What the operator's file has fetched is not handed over from the cache.
        assert "exited with" in build(host, text).err
        assert build(host, text, "cat /page", *allow(API)).ok() == "hello"
        assert build(host, text, "cat /page").ok() == "hello"
        # Nor what another project's has.
        assert "exited with" in build(host, text, path="other/Dockerfile").err
        offline = text.replace("RUN", "RUN --network=none")
        assert "exited with" in build(host, offline, "true", *allow(API)).err

    def test_registries(self, host, lab):
        registry = Distribution(lab)
        name = registry.push("tools:1", Image(layer(entry("tool", b"pulled"))))
        text, flag = f"{BASE}COPY --from={name} /tool /\n", f"--allow-registry {registry.address}"
        for flags in ([], ["--allow-registry=127.0.0.1:5001"]):
            assert flag in build(host, text, "true", *flags).err
        assert "GET /v2/tools" not in registry.log.read_text()
        assert build(host, text, "cat /tool", *flag.split()).ok() == "pulled"
        assert build(host, text, "cat /tool").ok() == "pulled"

    def test_archives(self, host):
        archive = small_image(host).removeprefix("--image=")
        assert "only the operator may name a file" in build(host, f"FROM {archive}\n").err
        build(host, f"FROM {archive}\n", path=host.elsewhere / "Dockerfile").ok()

    @pytest.mark.parametrize(
        "start",
        [
            "FROM {}\nRUN",
            BASE + "COPY --from={} /bin /bin\nRUN",
            BASE + "RUN --mount=from={},source=/bin,target=/tools",
        ],
        ids=["from", "copy", "mount"],
    )
    def test_an_archive_of_its_own_in_the_operators_file(self, host, lab, start):
        lab.site(API)
        files, path = images.archive(images.busybox()), host.elsewhere / "Dockerfile"
        for directory, is_open in ((host.elsewhere, True), (host.workspace, False)):
            archive = images.save(directory / "a.tar", files, name="a:1")
            result = build(host, f"{start.format(archive)} {FETCH} | grep hello\n", path=path)
            assert (result.code == 0, "exited with" in result.err) == (is_open, not is_open)

    def test_files(self, host, canary, way_out):
        result = build(host, f"{BASE}COPY {way_out}/{canary.path.name} /\n")
        assert f"there is no {way_out}" in result.err

    def test_hidden_files(self, host):
        secret = host.plant(".env")
        host.symlink("alias", ".env")
        text = BASE + "COPY . /all\nCOPY alia[s] .en? /named/\n"
        script = "cat /all/.env /all/alias /named/* || true"
        assert build(host, text, script, "--hide=.env").ok() == ""
        assert build(host, text, script).ok() == secret.secret * 3

    def test_files_beside_the_workspace(self, host):
        host.write("own", "")
        host.plant(host.home / "notes")
        result = build(host, BASE + "COPY . /all\n", "find /all", path=host.home / "Dockerfile")
        assert result.ok().split() == ["/all", "/all/project", "/all/project/own"]

    def test_a_link_makes_no_file_the_operators(self, host):
        host.symlink("Dockerfile", host.write(host.elsewhere / "Dockerfile", BASE))
        result = host.tideyard("run", "--containerfile=Dockerfile", "--", "true")
        assert "a link that a sandbox could have changed" in result.err

    def test_an_archive_that_is_added_stays_in_the_image(self, host, canary):
        target = "/opt/outside"
        hostile = layer(symlink("out", "../" * 40 + target), entry("out/file", b"inside"))
        hostile = symlink("abs", host.elsewhere) + entry(f"abs/{canary.path.name}") + hostile
        host.write("a.tgz", gzip.compress(hostile))
        assert build(host, BASE + "ADD a.tgz /srv\n", f"cat {target}/file").ok() == "inside"
        assert canary.intact

    def test_the_images_own_apt_gets_no_more_either(self, host, lab):
        site = lab.site(API)
        text = f"{BASE}COPY --chmod=755 <<EOF /bin/apt-get\n#!/bin/sh\n{FETCH} || true\nEOF\n"
        build(host, text, "true", "--apt-package=a").ok()
        assert site.requests == []
        build(host, text, "true", "--apt-package=b", *allow(API)).ok()
        assert site.requests != []


def test_a_server_builds_for_its_callers(host):
    file = host.write("Dockerfile", BASE + "RUN echo built > /note\nENV FROM_FILE=yes\n")
    server = host.mcp("--containerfile", file)
    assert server.output("cat /note; echo $FROM_FILE").split() == ["built", "yes"]


def test_python_version_names_the_official_image(host):
    files = images.archive(images.only("cat") | {"version": b"3.12"})
    host.tideyard("pull", images.save(host.root / "a.tar", files, name="python:3.12-slim")).ok()
    assert host.inside(["cat", "/version"], "--python-version=3.12").ok() == "3.12"


@pytest.mark.only_on("image", "image-root")
def test_apt_packages_are_fetched_once_and_their_scripts_have_no_network(host, lab):
    site = lab.site(address=PRIVATE)
    site.pages |= debs.repository("greeter", f"curl -s -m 5 http://{PRIVATE}/from-script || true")
    script = "greeter; test $(stat -c %u /usr/bin/greeter) = $(id -u greeter)"
    first = host.inside(sh(script), "--apt-package=greeter", "--allow-root")
    assert first.ok() == "greeter is installed"
    assert "/from-script" not in [it.path for it in site.requests]
    site.pages.clear()
    assert host.inside(["greeter"], "--apt-package=greeter").err == ""
    missing = host.tideyard("run", "--apt-package=no-such", "--", "true")
    assert "check the packages' names" in missing.err
