"""The host's download caches and registries come along, without credentials and without writes."""

import json
import os
import sqlite3
from contextlib import closing

import pytest

from harness import toolchains
from harness.host import python
from harness.observe import snapshot, wait_until
from harness.toolchains import assert_no_canary, stand_ins
from harness.wrap import evaluate, wrapped

# Each row: its usual place in the home, the variable that moves it, a download, and the files in or
# beside it that hold a token.
CACHES = {
    "maven": (".m2/repository", None, "a/a.jar", ["../settings-security.xml"]),
    "gradle": (
        ".gradle",
        "GRADLE_USER_HOME",
        "caches/modules-2/files-2.1/a.jar",
        ["gradle.properties", "init.d/login.gradle", "daemon/8/daemon.log"],
    ),
    "go": ("go/pkg/mod", "GOMODCACHE", "cache/download/a.zip", ["cache/vcs/1/config"]),
    "cargo": (
        ".cargo",
        "CARGO_HOME",
        "registry/cache/a.crate",
        ["credentials.toml", "git/db/a/config", "git/checkouts/a/1/.git/config"],
    ),
    "npm": (".npm", "npm_config_cache", "_cacache/a", ["_logs/debug.log", "_npx/1/memory.jsonl"]),
    "pnpm": (".local/share/pnpm/store", "npm_config_store_dir", "v10/files/a", ["../rc"]),
    "pnpm-metadata": (".cache/pnpm", "npm_config_cache_dir", "metadata/a", ["dlx/1/memory.jsonl"]),
    "yarn": (".cache/yarn", "YARN_CACHE_FOLDER", "v6/a", []),
    "pip": (".cache/pip", "PIP_CACHE_DIR", "http-v2/a", []),
    "uv": (".cache/uv", "UV_CACHE_DIR", "archive-v0/a", ["git-v0/db/a/.git/config"]),
    "pre-commit": (
        ".cache/pre-commit",
        "PRE_COMMIT_HOME",
        "repo1/hook.py",
        ["repo1/.git/config", "repo1/.git/FETCH_HEAD", "db.db", "pre-commit.log", "patch17"],
    ),
    "playwright": (
        ".cache/ms-playwright",
        "PLAYWRIGHT_BROWSERS_PATH",
        "chromium-1/chrome",
        ["mcp-chrome/Default/Cookies"],
    ),
    "puppeteer": (".cache/puppeteer", "PUPPETEER_CACHE_DIR", "chrome/a", []),
    "cypress": (".cache/Cypress", "CYPRESS_CACHE_FOLDER", "13/Cypress", []),
}
URL = "url = https://me:{}@git.example.test/r\n"


@pytest.fixture(autouse=True)
def programs(host):
    stand_ins(host, "java", "go", "cargo", "yarn")


@pytest.fixture
def jar(host):
    return host.write(host.home / ".m2/repository/a/a.jar", "host")


@pytest.mark.as_root_too
@pytest.mark.parametrize("moved", [False, True], ids=["usual", "moved"])
def test_every_cache_is_read_and_written_privately(host, moved):
    canaries, downloads, roots = [], [], []
    for name, (usual, variable, download, secrets) in CACHES.items():
        root = host.elsewhere / name / "cache" if moved else host.home / usual
        if moved:
            host.env |= (
                {variable: str(root)} if variable else {"MAVEN_OPTS": f"-Dmaven.repo.local={root}"}
            )
        host.write(root / download, f"{name}\n", mode=0o600)
        canaries += [host.plant(os.path.normpath(root / path), URL) for path in secrets]
        downloads.append(str(host.home / usual / download))
        roots.append(root)
    before = [snapshot(root) for root in roots]
    files = " ".join(downloads)

    first = host.inside(f"cat {files} && for f in {files}; do echo own > $f && touch $f.new; done")
    assert (first.ok().split(), first.err) == (list(CACHES), "")
    assert host.inside(f"cat {files}").ok().split() == ["own"] * len(CACHES)
    assert host.inside(f"cat {files}", "--fresh-home").ok().split() == list(CACHES)
    assert [snapshot(root) for root in roots] == before
    assert_no_canary(host, canaries)
    assert host.inside(f"cat {files}", "--no-toolchains").out == ""


@pytest.mark.as_root_too
def test_two_at_once_write_copies_of_their_own(host, jar):
    servers = {"one": host.mcp(), "two": host.mcp()}
    for name, server in servers.items():
        assert server.call("run_command", command=f"echo {name} >> {jar}")["exit_code"] == 0
    for name, server in servers.items():
        assert server.call("run_command", command=f"cat {jar}")["output"] == f"host{name}\n"
    assert jar.read_text() == "host"


def test_only_the_users_own_workspace_gets_caches(host, jar):
    crate = host.write(host.home / ".cargo/registry/cache/r/a.crate", "")
    check = f"ls {jar} {crate} 2>/dev/null | wc -l"
    server = host.mcp()
    assert server.call("run_command", command=check)["output"] == "2\n"
    launched = server.call("launch_sandbox")["sandbox_id"]
    assert server.call("run_command", command=check, sandbox_id=launched)["output"] == "0\n"
    assert host.connect([host.binary, "mcp"]).call("run_command", command=check)["output"] == "0\n"
    exists = f"[__import__('os').path.exists(it) for it in ({str(jar)!r}, {str(crate)!r})]"
    assert evaluate(wrapped(host, "--workspace", host.workspace), exists) == [False, False]


def test_nothing_around_a_cache_can_be_reached_through_it(host, jar):
    key = host.plant(host.home / ".ssh/id_ed25519")
    host.symlink(jar.with_name("link"), key.path)
    assert host.outside(["cat", jar.with_name("link")]).ok() == key.secret
    reads = f"cat {jar.parent}/link {jar.parent}/../../../.ssh/id_ed25519 /proc/*/.ssh/id_ed25519"
    assert host.inside(reads).out == ""
    assert_no_canary(host, [key])


def test_cache_that_a_sandbox_could_redirect_is_not_shown(host):
    secret = host.plant(host.elsewhere / "private/token")
    host.env["PIP_CACHE_DIR"] = str(host.path("cache"))
    host.inside(["ln", "-s", secret.path.parent, "cache"]).ok()
    assert_no_canary(host, [secret])


def test_granted_cache_stays_as_granted(host, jar):
    host.inside(f"echo new > {jar}", "--writable-root", host.home / ".m2").ok()
    assert jar.read_text() == "new\n"
    assert host.inside(f"echo x > {jar}", "--readable-root", host.home / ".m2").failed


def test_mask_holds_after_the_sandbox_has_used_its_place(host):
    canary = host.plant(host.home / "go/pkg/mod/cache/vcs/1/config", URL)
    vcs = canary.path.parents[1]
    host.inside(f"mkdir -p {vcs}/1 && rm -r {vcs}").ok()
    assert_no_canary(host, [canary])


def test_database_opens_without_its_logins_and_follows_the_host(host):
    database = host.write(host.home / ".cache/pre-commit/db.db", "")
    read = python(
        "import sqlite3, sys; db = sqlite3.connect(sys.argv[1])\n"
        "print(*[url for url, in db.execute('select * from repos')])",
        database,
    )

    def add(url):
        with closing(sqlite3.connect(database)) as connection, connection:
            connection.execute("create table if not exists repos (repo text primary key)")
            connection.execute("insert into repos values (?)", [url])

    add("https://token@a.test/")
    assert host.inside(read).ok() == "https://xxxxx@a.test/"
    add("https://b.test/")
    assert sorted(host.inside(read).ok().split()) == ["https://b.test/", "https://xxxxx@a.test/"]


def test_clone_works_without_its_credentials(host):
    clone = host.mkdir(host.home / ".cache/pre-commit/repo1")
    settings = (
        "git init -q && git remote add origin https://canary-1@git.example.test/r"
        " && git config http.extraHeader 'Authorization: canary-2'"
        " && git config submodule.s.active 1"
    )
    host.outside(settings, cwd=clone).ok()
    inner = host.plant(clone / ".git/modules/third/party/config", URL)
    url = host.inside(["git", "-C", clone, "remote", "get-url", "origin"]).ok()
    assert url == "https://git.example.test/r"
    assert_no_canary(host, [inner])


def test_writes_to_a_cache_count_towards_the_disk_limit(host, jar):
    command = f"for i in $(seq 200); do head -c 1M /dev/zero > {jar}.$i; sleep 0.02; done"
    assert host.mcp("--disk", "8M").call("run_command", command=command)["killed"] == "disk_limit"


def test_hosts_cache_does_not_count_towards_it(host, jar):
    host.write(jar, bytes(16 << 20))
    command = f"head -c 5M /dev/zero > {jar}.new; sleep 0.5"
    assert host.mcp("--disk", "8M").call("run_command", command=command)["exit_code"] == 0


def test_what_mounts_leave_in_the_store_is_swept(host, jar):
    def spent():
        return list(host.home.glob(".local/share/tideyard/homes/*/caches/*/work/spent-*"))

    for _ in range(3):
        host.inside(["true"]).ok()
    host.mcp().call("run_command", command="true")
    wait_until(lambda: not spent(), "the sweep")


def test_short_runs_alone_keep_what_mounts_leave_bounded(host, jar):
    host.inside(["true"]).ok()
    (work,) = host.home.glob(".local/share/tideyard/homes/*/caches/*/work")
    for number in range(4096):
        (work / f"spent-{number}").mkdir()
        os.chown(work / f"spent-{number}", work.stat().st_uid, work.stat().st_gid)
    host.inside(["true"]).ok()
    assert len(list(work.glob("spent-*"))) < 4096


def test_cache_behind_a_link_that_a_toolchain_needs(host):
    local = host.symlink(host.home / ".local", host.mkdir(host.elsewhere / "local"))
    toolchains.script(host, local / "share/pnpm/pnpm", "true")
    package = host.write(local / "share/pnpm/store/v10/a", "package")
    host.prepend_path(local / "share/pnpm")
    result = host.inside(f"pnpm && cat {package} && touch {package}")
    assert (result.ok(), result.err) == ("package", "")


# In a namespace with one id, the real root has no other id to change to, and is refused.
@pytest.mark.only_as("user")
@pytest.mark.needs("unshare")
def test_mount_in_the_home_does_not_cost_the_caches(host, jar):
    wheel, drive = (
        host.write(host.home / ".cache/pip/a", "wheel"),
        host.mkdir(host.home / "my drive"),
    )
    inside = host.run_line(f"cat {jar} {wheel} && touch {jar} {wheel}")
    result = host.outside(
        ["unshare", "-Urm", "sh", "-c", f"mount -t tmpfs x '{drive}' && {inside}"]
    )
    assert (result.ok(), result.err) == ("hostwheel", "")


def test_go_installs_into_its_own_copy_of_its_bin(host):
    tool = toolchains.script(host, host.home / "go/bin/tool", "echo tool")
    host.prepend_path(tool.parent)
    assert host.inside(f"cp {tool} {tool}2 && tool2").ok() == "tool"
    assert not tool.with_name("tool2").exists()


@pytest.mark.only_as("user")
@pytest.mark.needs("unshare")
def test_toolchain_stays_read_only_where_the_kernel_refuses_its_overlay(host):
    tool = toolchains.script(host, host.home / "go/bin/tool", "echo tool")
    host.prepend_path(tool.parent)
    data = host.mkdir(host.root / "data")
    host.env["XDG_DATA_HOME"] = str(data)
    # An upper directory must be on the same mount as its work directory.
    upper = f"{data}/tideyard/homes/*/caches/*/upper"
    inside = host.run_line(f"tool && ! touch {tool} 2>/dev/null")
    script = f"{host.run_line('true')} && mount --bind {upper} {upper} && {inside}"
    result = host.outside(["unshare", "-Urm", "sh", "-c", script])
    assert result.ok() == "tool"
    assert "the kernel refused an overlay" in result.err


@pytest.mark.as_root_too
@pytest.mark.parametrize("root", [".local/share/mise", ".asdf"])
def test_version_manager_installs_into_its_own_copy(host, root):
    root = host.home / root
    host.prepend_path(toolchains.script(host, root / "shims/tool", "echo tool").parent)
    canary = host.plant(root / "installs/node/22/etc/npmrc")
    host.inside(f"mkdir {root}/installs/new && cp {root}/shims/tool {root}/shims/new").ok()
    assert host.inside(f"new && ls {root}/installs").ok().split() == ["tool", "new", "node"]
    assert [it.name for it in root.glob("*/new")] == []
    host.inside(f"cd {root}/installs; mv node moved; mv node/22 node/23; true").ok()
    assert_no_canary(host, [canary])
    # The host installs a version that the sandbox has too, in another shape.
    host.inside(f"cd {root}/installs; mkdir -p node/24; ln -s 24 node/25").ok()
    later = [host.plant(root / f"installs/node/{it}/etc/npmrc") for it in (24, 25)]
    assert_no_canary(host, later)


def test_file_in_a_caches_place_gives_a_warning_and_no_failure(host):
    host.inside("echo own > ~/.npm").ok()
    host.write(host.home / ".npm/_cacache/a", "")
    result = host.inside("cat ~/.npm")
    assert result.ok() == "own"
    assert "download caches" in result.err


def test_explain_tells_a_cache_from_its_credentials(host):
    download = host.write(host.home / ".npm/_cacache/a", "")
    log = host.write(host.home / ".npm/_logs/a", "")
    assert "copy on write" in host.tideyard("explain", "--path", download).out
    assert "private" in host.tideyard("explain", "--path", log).out
    assert not (host.home / ".local/share/tideyard").exists()


@pytest.mark.needs("npm")
def test_npm_installs_offline_what_the_host_has_fetched(host):
    host.write(host.elsewhere / "p/package.json", '{"name": "p", "version": "1.0.0"}')
    packed = json.loads(host.outside("npm pack --json", cwd=host.elsewhere / "p").ok())[0]
    host.outside(["npm", "cache", "add", host.elsewhere / "p" / packed["filename"]]).ok()
    root = {"dependencies": {"p": "1.0.0"}}
    url = "https://registry.example.test/p/-/p-1.0.0.tgz"
    locked = {"version": "1.0.0", "resolved": url, "integrity": packed["integrity"]}
    host.write("package.json", json.dumps(root))
    lock = {"lockfileVersion": 3, "packages": {"": root, "node_modules/p": locked}}
    host.write("package-lock.json", json.dumps(lock))
    assert host.inside("npm ci --offline", "--no-toolchains").failed
    host.inside("npm ci --offline").ok()


SETTINGS = {
    ".npmrc": (
        "registry=https://me:{0}@npm.example.test/\n//npm.example.test/:_authToken={0}\n"
        "@a:registry=https://a.example.test/\n@b:registry=https://b.example.test/${{TOKEN}}/\n",
        ["registry=https://npm.example.test/", "@a:registry=https://a.example.test/"],
    ),
    ".yarnrc": ('registry "https://yarn.example.test"\n_authToken {}\n', ["yarn.example.test"]),
    ".yarnrc.yml": (
        "npmAuthToken: {0}\nnpmScopes:\n  a:\n    npmAuthToken: {0}\n"
        "    npmRegistryServer: https://a.example.test\n",
        ['npmScopes:\n  a:\n    npmRegistryServer: "https://a.example.test"'],
    ),
    ".config/uv/uv.toml": (
        '[[index]]\nurl = "https://me:{0}@uv.example.test/simple"\ndefault = true\n'
        '[[index]]\nurl = "https://other.example.test/?key={0}"\n',
        ["https://uv.example.test/simple", "default = true"],
    ),
    ".bunfig.toml": (
        '[install]\nregistry = {{ url = "https://bun.example.test/", token = "{0}" }}\n'
        '[install.scopes]\na = "https://me:{0}@a.example.test/"\n',
        ['registry = "https://bun.example.test/"', 'a = "https://a.example.test/"'],
    ),
    ".config/pnpm/auth.ini": (
        "@a:registry=https://a.example.test/\r\n//a.example.test/:_authToken={}",
        ["@a:registry=https://a.example.test/"],
    ),
    ".config/pnpm/config.yaml": (
        "minimumReleaseAge: 1440\nhttpsProxy: http://me:{0}@proxy\n"
        "registries:\n  '@a': https://me:{0}@a.example.test/\n",
        ["minimumReleaseAge: 1440", 'registries:\n  "@a": "https://a.example.test/"'],
    ),
    ".m2/settings.xml": (
        toolchains.MAVEN_SETTINGS,
        ["<id>corp</id>", "https://maven.example.test/"],
    ),
}


def test_registries_come_without_their_tokens(host):
    canaries = [host.plant(host.home / path, text) for path, (text, _) in SETTINGS.items()]
    go = "GOPROXY=https://me:{}@go.example.test,direct\nGOPRIVATE=corp.test\n"
    canaries.append(host.plant(host.home / ".config/go/env", go))
    host.env |= {"TOKEN": "canary-3", "UV_INDEX": "corp=https://canary-4@uv.example.test/"}
    for path, (_, wanted) in SETTINGS.items():
        seen = host.inside(["cat", host.home / path]).ok()
        assert all(text in seen for text in wanted), seen
    assert host.inside("echo $GOPROXY $GOPRIVATE $UV_INDEX").ok().split() == [
        "https://go.example.test,direct",
        "corp.test",
        "corp=https://uv.example.test/",
    ]
    assert_no_canary(host, canaries)


def test_pip_and_uv_never_fall_back_to_the_public_index(host):
    toolchains.link_file(host, toolchains.find_program("uv"), host.home / ".local/bin/uv")
    host.prepend_path(host.home / ".local/bin")
    index = "http://localhost:1/simple"
    host.write(host.home / ".config/uv/uv.toml", f'[pip]\nindex-url = "{index}"\n')
    result = host.inside("echo own | UV_HTTP_RETRIES=0 uv pip compile -")
    assert (f"{index}/own" in result.err, "pypi" in result.err) == (True, False), result.err

    settings = f"[global]\nindex-url = {index}\nno-index = yes\nfind-links = ~/wheels\n"
    host.write(host.home / ".config/pip/pip.conf", settings)
    seen = host.inside(
        "printenv PIP_INDEX_URL PIP_NO_INDEX PIP_FIND_LINKS", "--allow-host", "a.test"
    )
    assert seen.ok().split() == [index, "1", "~/wheels"]


def test_settings_that_change_a_build_come_along(host):
    stand_ins(host, "cargo")
    patch = '[patch.crates-io]\na = {{ git = "https://me:{}@git.example.test/a" }}\n'
    go = "GOFLAGS=-tags=corp -ldflags=-X=main.key={} -mod=vendor\nCGO_ENABLED=0\n"
    canaries = [
        host.plant(host.home / ".cargo/config.toml", patch),
        host.plant(host.home / ".config/go/env", go),
    ]
    assert host.inside("echo $GOFLAGS $CGO_ENABLED").ok() == "-tags=corp -mod=vendor 0"
    assert 'git = "https://git.example.test/a"' in host.inside("cat ~/.cargo/config.toml").ok()
    assert_no_canary(host, canaries)


def test_registry_that_cannot_be_passed_on_is_named_and_never_the_public_one(host):
    url = "https://a.test/?key=canary"
    mirror = f"<mirror><id>m</id><mirrorOf>*</mirrorOf><url>{url}</url></mirror>"
    files = {
        ".yarnrc": f'registry "{url}"',
        ".yarnrc.yml": 'npmRegistryServer: "${REGISTRY}"',
        ".config/uv/uv.toml": f'index-url = "{url}"',
        ".m2/settings.xml": f"<settings><mirrors>{mirror}</mirrors></settings>",
        ".cargo/config.toml": f'registries.a.index = "sparse+{url}"',
    }
    for name, text in files.items():
        host.write(host.home / name, text)
    variables = {"GOPROXY": f"go.test,{url},direct", "UV_INDEX": url, "PIP_INDEX_URL": url}
    host.env |= variables
    script = f"cd; cat {' '.join(files)}; printenv {' '.join(variables)}"
    result = host.inside(script, "--allow-host", "a.test")
    assert (result.ok().count("withheld.invalid"), "canary" in result.out + result.err) == (
        8,
        False,
    )
    assert "https://go.test,https://registry-withheld.invalid/,direct" in result.out
    for place in [*(f"~/{it}" for it in files), *variables]:
        assert f"a registry in {place} " in result.err
    host.inside("echo own > ~/.yarnrc").ok()
    said = host.inside(["true"], "--env", "GOPROXY=off").err
    assert ("~/.yarnrc " in said, "GOPROXY" in said, "UV_INDEX" in said) == (False, False, True)


def test_other_sandboxes_learn_only_of_registries_that_they_reach(host):
    host.write(host.home / ".npmrc", "registry=http://localhost:1/\n@a:registry=https://a.test/\n")
    server = host.connect([host.binary, "mcp", "--allow-host", "localhost:1"])
    seen = server.call("run_command", command="grep = ~/.npmrc")["output"]
    assert seen == "registry=http://localhost:1/\n"


def test_settings_follow_the_hosts_until_the_sandbox_makes_them_its_own(host):
    yarnrc = host.write(host.home / ".yarnrc", 'registry "https://one.test/"\n')
    assert "one.test" in host.inside(["cat", yarnrc]).ok()
    yarnrc.unlink()
    assert "one.test" not in host.inside(f"cat {yarnrc} && echo own > {yarnrc}").ok()
    host.write(yarnrc, 'registry "https://two.test/"\n')
    assert host.inside(["cat", yarnrc]).ok() == "own"


@pytest.mark.needs("npm")
def test_npms_registry_follows_the_hosts_after_npm_config_set(host):
    text = "registry=https://{0}.test/\n@a:registry=https://a.{0}.test/\n"
    npmrc = host.write(host.home / ".npmrc", text.format("one"))
    host.inside("npm config set fund=false @a:registry=https://own.test/").ok()
    host.write(npmrc, text.format("two"))
    assert sorted(host.inside(["cat", npmrc]).ok().split()) == [
        "@a:registry=https://own.test/",
        "fund=false",
        "registry=https://two.test/",
    ]
    secret = host.plant(host.elsewhere / "secret")
    host.inside(["ln", "-sf", secret.path, npmrc]).ok()
    host.write(npmrc, text.format("three"))
    assert "canary" not in host.inside(["cat", npmrc]).out


def test_npm_registry_with_a_variable_never_becomes_the_public_one(host):
    withheld = "https://registry-withheld.invalid/"
    urls = {
        "registry": ("https://${NPM_HOST}/npm/", "https://npm.test:8443/npm/"),
        "@login:registry": ("https://me:${TOKEN}@a.test/", "https://a.test/"),
        "@path:registry": ("https://a.test/${TOKEN}/", withheld),
        "@query:registry": ("https://a.test/?key=canary", withheld),
        "@secret:registry": ("https://${TOKEN}.a.test/", withheld),
        "@more:registry": ("https://${MORE}/", withheld),
        "@unset:registry": ("https://${UNSET}a.test/", withheld),
    }
    host.write(host.home / ".npmrc", "".join(f"{name}={it[0]}\n" for name, it in urls.items()))
    host.env |= {"NPM_HOST": "npm.test:8443", "TOKEN": "canary", "MORE": "a.test/canary"}
    result = host.inside("grep = ~/.npmrc")
    assert set(result.ok().split()) == {f"{name}={it[1]}" for name, it in urls.items()}
    for name, (_, url) in urls.items():
        assert (f"npm config set {name} " in result.err) == (url == withheld)
    host.inside("echo @path:registry=https://a.test/ > ~/.npmrc").ok()
    assert "@path" not in host.inside(["true"]).err


def test_without_mounts_cargos_cache_is_read_only_and_the_others_stay_out(host, jar):
    crate = host.write(host.home / ".cargo/registry/cache/r/a.crate", "crate")
    flags = ("--isolation", "landlock")
    assert host.inside("cat ~/.cargo/registry/cache/r/a.crate", *flags).ok() == "crate"
    assert host.inside(f"echo x > {crate}", *flags).failed
    assert host.inside(["cat", jar], *flags).failed
