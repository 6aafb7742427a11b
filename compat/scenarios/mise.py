"""A project whose Node, variables and tasks come from mise, through its shims."""

from pathlib import Path

from compat.credentials import SECRET
from compat.downloads import CondaPrefix, NpmPackages
from compat.lab import Lab
from compat.registries import NPM
from compat.scenario import Scenario, Step

MISE = CondaPrefix("mise")
# Neither the system's version nor nvm's.
NODE = CondaPrefix("nodejs=24")
PACKAGES = NpmPackages("marked@15.0.12", "mustache@4.2.0")
SETTINGS = f"""
    [env]
    SERVICE_TOKEN = "{SECRET}"

    [settings]
    use_versions_host = false
"""
PROJECT = """
    [tools]
    node = "24"

    [env]
    STAGE = "development"

    [tasks.report]
    run = "node -p 'process.env.STAGE + process.version'"
"""


def prepare(lab: Lab, project: Path) -> None:
    home = lab.home
    lab.registries.add_npm_packages(PACKAGES.path)
    home.install(MISE.path / "bin/mise", ".local/bin/mise")
    # `mise install node` downloads from no registry, so the release is unpacked in its place.
    unpacked = home.install(NODE.path, ".local/share/mise/installs/node/new")
    unpacked.rename(unpacked.with_name(home.sh(f"{unpacked}/bin/node -p process.versions.node")))
    home.prepend_path(".local/share/mise/shims")
    home.write(".npmrc", f"registry=http://{NPM}/\n")
    home.write(".config/mise/config.toml", SETTINGS)
    home.write(project / "mise.toml", PROJECT)
    home.sh("mise trust && mise reshim && mise use npm:marked@15.0.12", project)


STEPS = (
    Step("the project's Node, by its shim", "node -p 'process.execPath'", "mise/installs/node/24"),
    Step("a tool that mise has installed", "marked <<< '*hello*'", "<em>hello"),
    Step("`mise exec`", "mise exec -- printenv STAGE", "development"),
    Step("`mise run`", "mise run report", "developmentv24"),
    Step("`mise activate`", 'eval "$(mise activate bash)"; type -P node', "mise/installs/node"),
    Step(
        "`mise use` of a new tool",
        "mise use npm:mustache@4.2.0 >&2; mustache --version",
        r"4\.2\.0",
        [NPM],
    ),
)
SCENARIO = Scenario("mise", prepare, STEPS, downloads=[MISE, NODE, PACKAGES])
