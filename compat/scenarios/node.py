"""A web page that pnpm manages, with husky's hooks and Playwright's tests, on nvm's Node."""

from pathlib import Path

from compat.credentials import SECRET
from compat.downloads import CondaPrefix, NpmPackages
from compat.lab import Lab
from compat.registries import NPM
from compat.scenario import Known, Scenario, Step

NODE = CondaPrefix("nodejs=22")
PLAYWRIGHT = ("@playwright/test", "playwright", "playwright-core")
PACKAGES = NpmPackages(
    "pnpm@10",
    "husky@9.1.7",
    "is-number@7.0.0",
    "ms@2.1.3",
    "semver@7.7.2",
    "json5@2.2.3",
    *(f"{name}@1.66.1" for name in PLAYWRIGHT),
)
NPMRC = f"""
    registry=http://{NPM}/
    audit=false
    fund=false
    update-notifier=false
"""
PROJECT = {
    ".gitignore": "node_modules\ntest-results\n",
    # A step that cannot reach its registry is to fail at once.
    ".npmrc": "fetch-retries=0\n",
    ".husky/pre-commit": "pnpm --silent lint\n",
    "package.json": """
        {
          "name": "counter",
          "private": true,
          "scripts": { "prepare": "husky", "lint": "node --check server.js && echo linted" },
          "dependencies": { "is-number": "*" },
          "devDependencies": { "@playwright/test": "*", "husky": "*" }
        }
    """,
    "server.js": """
        const page = `<button onclick="this.textContent++">${+require("is-number")(5)}</button>`;
        require("http")
          .createServer((_, reply) => reply.setHeader("Content-Type", "text/html").end(page))
          .listen(3000);
    """,
    "playwright.config.js": """
        module.exports = {
          timeout: 180000,
          webServer: { command: "node server.js", port: 3000 },
          use: {
            channel: "chromium",
            launchOptions: {
              chromiumSandbox: !!process.env.CONFINE,
              // Or the browser looks for updates, and Tideyard rightly reports that denial.
              args: ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE localhost"],
            },
          },
        };
    """,
    "page.spec.js": """
        const { test, expect } = require("@playwright/test");
        test("a click counts", async ({ page }) => {
          await page.goto("/");
          await page.getByRole("button").click();
          await expect(page.getByRole("button")).toHaveText("2");
          expect((await page.screenshot()).length).toBeGreaterThan(0);
        });
    """,
    "tool/package.json": '{ "name": "tool", "dependencies": { "ms": "*" } }\n',
}
BROWSE = (
    "out=$(pnpm exec playwright test) || { echo \"$out\"; false; }; grep -o '1 passed' <<< $out"
)


def prepare(lab: Lab, project: Path) -> None:
    home = lab.home
    lab.registries.add_npm_packages(PACKAGES.path)
    unpacked = home.install(NODE.path, ".nvm/versions/node/new")
    prefix = unpacked.rename(unpacked.with_name(home.sh(f"{unpacked}/bin/node --version")))
    home.prepend_path(prefix / "bin")
    home.env["NVM_DIR"] = str(home.path / ".nvm")
    home.write(prefix / "etc/npmrc", f"//other.test/:_authToken={SECRET}\n")
    home.write(".npmrc", NPMRC)
    home.write_all(project, PROJECT)
    home.sh(
        """
        npm install --global pnpm && npx --yes json5 --version && (cd tool && npm install)
        git init -q && pnpm install && git add -A && git commit -qm 'First version'
        # `playwright install` downloads from no registry, so the system's browser takes that place.
        browser=$(node -p 'require("@playwright/test").chromium.executablePath()')
        mkdir -p "${browser%/*}" && printf '#!/bin/sh\\nexec chromium "$@"\\n' > "$browser"
        chmod +x "$browser"
        """,
        project,
    )


STEPS = (
    Step("find the tools", "node -p process.execPath; node -v; npm -v; pnpm -v", r"\.nvm/.*v22"),
    Step(
        "`pnpm install` with nothing to do",
        "pnpm install --offline | grep -o 'Already up to date'",
        "Already",
    ),
    Step(
        "`pnpm install` from the store, which runs husky",
        "rm -r node_modules; pnpm install --offline >&2; pnpm list --parseable",
        "husky",
    ),
    Step("`npm ci` from the cache", "cd tool; npm ci --offline >&2; npm ls", "ms@2"),
    Step("`npx` from the cache", "npx --offline --yes json5 <<< '{a: 1}'", '"a":1'),
    Step(
        "husky stops a bad commit, and passes a good one",
        """
        echo '(' >> server.js; git commit -qam Bad 2>&1 | grep -o SyntaxError || true
        echo '0)' >> server.js; git commit -qam Good 2>&1; git log --format='%H %s'
        """,
        "SyntaxError.*linted.* Good",
    ),
    Step("`playwright test`", BROWSE, "1 passed"),
    Step(
        "the same with Chromium's own sandbox",
        f"export CONFINE=1; {BROWSE}",
        "1 passed",
        known=Known("it needs user namespaces", "[Ss]andbox", ["--allow-nested"]),
    ),
    Step("`pnpm add`", "pnpm add ms >&2; git diff pnpm-lock.yaml", r"\+  ms@2", [NPM]),
    Step("`npm install --global`", "npm install --global semver >&2; echo done", "done", [NPM]),
    Step("run that tool later", "semver --increment minor 1.2.3", r"1\.3\.0"),
    Step(
        "carry on outside",
        "pnpm add semver >&2; node -p 'require(\"ms\")(60000)'; git commit -qam More 2>&1",
        "1m.*linted",
        [NPM],
        on_host=True,
    ),
    Step(
        "husky in a new clone",
        """
        git clone -q . clone && cd clone && pnpm install --offline >&2
        git commit -q --allow-empty -m Empty 2>&1
        """,
        "linted",
        known=Known("git's hooks cannot be changed", "core.hookspath"),
    ),
)
SCENARIO = Scenario("node", prepare, STEPS, {"chromium": "chromium"}, [NODE, PACKAGES])
