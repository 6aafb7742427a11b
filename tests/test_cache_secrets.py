"""Credentials in caches and toolchains stay out, and what a home holds stays in."""

import base64
import os
import time
from pathlib import Path

import pytest

from harness.index import Index, wheel
from harness.toolchains import assert_no_canary, find_program, script, stand_ins

NPM = '0\t{{"metadata":{{"reqHeaders":{{"authorization":"Bearer {}"}}}}}}\n'
RECORDS = {
    ".npm/_cacache/index-v5/a/b/url": '0\t{{"metadata":{{"url":"http://me:{}@r.test/p"}}}}\n',
    ".npm/_cacache/index-v5/a/b/vary": NPM,
    ".m2/repository/a/a.pom.lastUpdated": "http\\://me\\:{}@r.test/m/.error=\n",
    ".m2/repository/a/resolver-status.properties": "http\\://me\\:{}@r.test/m/.error=\n",
    ".cache/pip/http-v2/a/b/c": "cc=4,vary\x01Authorization\x01Basic {}",
    ".cache/pypoetry/cache/repositories/r/_http/a/b": "cc=4,vary\x01Authorization\x01Basic {}",
    ".cache/pdm/http/a": "Authorization\x01Bearer {}",
    ".cache/uv/sdists-v9/index/1/src/1.0/revision.http": "authorizationBasic {}",
}


@pytest.fixture(autouse=True)
def programs(host):
    stand_ins(host, "java", "yarn")


@pytest.fixture
def jar(host):
    return host.write(host.home / ".m2/repository/a/a.jar", "host")


def test_cached_requests_come_without_credentials(host, jar):
    canaries = [host.plant(host.home / path, text) for path, text in RECORDS.items()]
    clean = host.write(host.home / ".npm/_cacache/index-v5/a/b/clean", '{"vary":"Authorization"}')
    first = host.inside(["cat", jar, clean])
    assert first.ok() == "host" + clean.read_text()
    assert first.err.count("registry credentials") == 6
    assert host.inside(["true"]).err == ""
    assert_no_canary(host, [*canaries, host.plant(clean, NPM)])


@pytest.mark.only_as("user")
def test_login_from_a_command_line_is_gone_at_the_next_start(host, lab):
    index = Index(lab).add(wheel("a"), wheel("b"))
    index.headers = {"Vary": "Authorization", "Cache-Control": "public, max-age=600", "ETag": '"1"'}
    host.env["USER"] = f"tideyard-test-{os.getpid()}"
    jvms = Path(f"/tmp/hsperfdata_{host.env['USER']}")
    host.outside(["mkdir", jvms]).ok()
    host.callback(jvms.rmdir)
    artifact = host.mkdir(host.home / ".m2/repository/test/a")

    def fetch(name, url):
        options = f"--trusted-host {index.authority} -i {url}/simple/ --target $(mktemp -d -p .)"
        for installer in ("python3 -m pip", f"{find_program('uv')} pip"):
            host.outside(f"{installer} install {options} {name}").ok()
        # As Maven does for what it has not found.
        note = f"echo {url}/.error= >{artifact}/{name}.pom.lastUpdated"
        host.outside(f"touch {jvms}/1 && {note} && rm {jvms}/1").ok()

    fetch("a", index.origin)
    # Only a cache that has been quiet for a while is trusted not to have changed.
    time.sleep(6.1)
    assert "credentials" not in host.inside(["true"]).err
    index.password = "hunter2"
    fetch("b", index.origin.replace("//", "//me:hunter2@"))
    basic = base64.b64encode(b"me:hunter2").decode()
    search = f"cd; grep -rlsa -e hunter2 -e {basic} .m2 .cache/pip .cache/uv"
    outside = host.outside(search).ok()
    assert all(it in outside for it in (".m2/", ".cache/pip/", ".cache/uv/")), outside
    assert host.inside(f"{search}; ls {artifact}").ok() == "a.pom.lastUpdated"


def test_index_that_is_full_of_credentials_is_withheld(host):
    index = host.home / ".npm/_cacache/index-v5"
    canaries = [host.plant(index / f"a/{number}", NPM) for number in range(257)]
    tarball = host.write(index.parent / "content-v2/a", "tarball")
    result = host.inside(f"cat {tarball} && ! test -e {index}")
    assert result.ok() == "tarball"
    assert f"{index} is left out" in result.err
    assert_no_canary(host, canaries[:1])


def test_venv_comes_without_its_project_and_its_exports(host):
    venv = host.home / "src/other"
    host.outside(["python3", "-m", "venv", "--without-pip", venv]).ok()
    host.symlink(host.home / ".local/bin/tool", script(host, venv / "bin/tool", "echo tool"))
    host.prepend_path(host.home / ".local/bin")
    activate = venv / "bin/activate"
    stock = activate.read_text()
    assert host.inside(["cat", activate]).out == stock
    canaries = [
        host.plant(venv / ".env"),
        host.plant(venv / "bin/postactivate", "export KEY={}\n"),
        host.plant(venv / "bin/activate.fish", "set -gx KEY {}\n"),
        host.plant(activate, stock.replace("{", "{{").replace("}", "}}") + "export KEY={}\n"),
    ]
    result = host.inside(f"tool && . {activate} && python -c 'import sys; print(sys.prefix)'")
    assert result.ok().split() == ["tool", str(venv)]
    assert "left out" in result.err
    assert_no_canary(host, canaries)


def test_conda_comes_without_its_tokens(host):
    conda = host.home / "miniconda3"
    host.prepend_path(script(host, conda / "bin/tool", "echo tool").parent)
    files = ["conda-meta/x-1-0.json", "conda-meta/state", "etc/conda/activate.d/secrets.sh"]
    canaries = [host.plant(root / it) for root in (conda, conda / "envs/e") for it in files]
    assert host.inside(["tool"]).ok() == "tool"
    assert_no_canary(host, canaries)
    script(host, conda / "bin/conda", f"cat {conda}/conda-meta/state")
    assert f"--readable-root {conda}" in host.inside(["conda", "list"]).err
    assert host.inside(["conda", "list"], "--readable-root", conda).ok() == canaries[1].secret


def test_cache_does_not_cover_what_the_home_holds(host):
    own = "~/.m2/repository/com/me/lib.jar"
    host.inside(f"mkdir -p $(dirname {own}) && echo own > {own}").ok()
    jar = host.write(host.home / ".m2/repository/a/a.jar", "host")
    result = host.inside(f"cat {own} && rm -r ~/.m2/repository")
    assert result.ok() == "own"
    assert "has its own" in result.err
    result = host.inside(["cat", jar])
    assert (result.ok(), result.err) == ("host", "")


@pytest.mark.parametrize("glob", ["~/.m2", "~/.m2/repository/com/*", "~/go", "~/go/bin/private"])
def test_hide_reaches_caches_and_toolchains(host, jar, glob):
    host.prepend_path(host.mkdir(host.home / "go/bin"))
    file = ".m2/repository/com/me/lib.jar" if ".m2" in glob else "go/bin/private"
    canary = host.plant(host.home / file)
    assert canary.secret in host.inside(["cat", canary.path]).ok()
    result = host.inside(f"cat {canary.path}; cat {jar}; echo ran", "--hide", glob)
    assert result.ok() == ("ran" if glob == "~/.m2" else "hostran")
