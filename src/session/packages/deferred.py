"""Makes an import wait for packages that are still being installed. deferred.rs is the other side.

Every Python of the sandbox runs this at its start, if they were missing when the sandbox began.
"""

from __future__ import annotations

import json
import site
import sys
import time
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

POLL_SECONDS = 0.2


def read_state() -> dict[str, Any]:
    with open(f"{__file__.removesuffix('.py')}.json", encoding="utf-8") as file:
        return dict(json.load(file))


class Finder:
    """It comes last, so it hears only of modules that were not found."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        if path is not None:
            return None
        state = read_state()
        if name in state["awaited"] and not (state["site"] or state["failure"]):
            print(f"tideyard: waiting for the first install of {name}", file=sys.stderr, flush=True)
            while not (state["site"] or state["failure"]):
                time.sleep(POLL_SECONDS)
                state = read_state()
        if name in state["awaited"] and state["failure"]:
            print(f"tideyard: {name} is missing: {state['failure']}", file=sys.stderr, flush=True)
        if not state["site"] or state["site"] in sys.path:
            return None
        site.addsitedir(state["site"])
        return PathFinder.find_spec(name)


if installed := read_state()["site"]:
    site.addsitedir(installed)
else:
    sys.meta_path.append(Finder())
