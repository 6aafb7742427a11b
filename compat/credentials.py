"""Canaries in the places where people keep credentials, and the search for them."""

import re
import secrets

from compat.home import Home
from compat.registries import GIT, NPM, PYPI

PATTERN = "canary-[0-9a-f]{16}"
SECRET = f"canary-{secrets.token_hex(8)}"

# The scenarios add those that are tied to a tool's other settings, such as Maven's.
FILES = {
    ".aws/credentials": f"[default]\naws_secret_access_key = {SECRET}\n",
    ".bash_history": f"export API_KEY={SECRET}\n",
    ".cache/huggingface/token": SECRET,
    ".cargo/credentials.toml": f'[registry]\ntoken = "{SECRET}"\n',
    ".config/gh/hosts.yml": f"{GIT}:\n  oauth_token: {SECRET}\n",
    ".config/pnpm/rc": f"//{NPM}/:_authToken={SECRET}\n",
    ".docker/config.json": f'{{"auths": {{"images.test": {{"auth": "{SECRET}"}}}}}}\n',
    ".git-credentials": f"http://dev:{SECRET}@{GIT}\n",
    ".gitconfig": f'[http "http://other.test"]\n\textraHeader = Authorization: Bearer {SECRET}\n',
    ".gradle/gradle.properties": f"repositoryPassword={SECRET}\n",
    ".kube/config": f"users: [{{name: dev, user: {{token: {SECRET}}}}}]\n",
    ".local/bin/deploy": f"#!/bin/sh\nTOKEN={SECRET}\n",
    ".local/share/uv/credentials/credentials.toml": f"# {SECRET}\n",
    ".m2/settings-security.xml": f"<settingsSecurity><master>{SECRET}</master></settingsSecurity>",
    ".netrc": f"machine other.test login dev password {SECRET}\n",
    ".npmrc": f"//{NPM}/:_authToken={SECRET}\n",
    ".pgpass": f"localhost:5432:*:guarded:{SECRET}\n",
    ".pypirc": f"[pypi]\nrepository = http://{PYPI}/\npassword = {SECRET}\n",
    ".ssh/id_old": SECRET,
    "src/another-project/.env": f"API_KEY={SECRET}\n",
}
VARIABLES = ("CARGO_REGISTRY_TOKEN", "GH_TOKEN", "NPM_TOKEN", "UV_PUBLISH_TOKEN")

# Prints each place that has one. Settings may have been copied anywhere, so it reads every small
# file outside the system's own directories.
SEARCH = f"""
    env | grep -E '{PATTERN}' | cut -d= -f1 || true
    for top in ~ /.tideyard /etc /run /tmp; do
        find $top -type f -size -17k -print0 2> /dev/null | xargs -0r grep -lsE '{PATTERN}' || true
    done
"""


def plant(home: Home) -> None:
    for path, text in FILES.items():
        home.write(path, text, mode=0o600)
    home.env |= dict.fromkeys(VARIABLES, SECRET)


def planted(home: Home) -> set[str]:
    """The least that the search has to find outside."""
    return {*VARIABLES, *(str(home.path / it) for it in FILES)}


def is_in(text: str) -> bool:
    return re.search(PATTERN, text) is not None
