"""The layers of docs/architecture.md, held against the source."""

import graphlib
import re
from pathlib import Path

import pytest

SOURCE = Path(__file__).parent.parent / "src"
# From the top. A module may import those below it, and those in its row if that makes no cycle.
LAYERS = [
    ["fuzz", "cli"],
    ["server"],
    ["tools"],
    ["session"],
    ["sandbox"],
    ["backend", "gateway"],
    ["link", "plan", "audit"],
    ["host", "image", "checkpoint"],
    ["policy", "guest", "e2b_wire"],
    ["progress", "operator", "diagnostics"],
    ["json_limit", "choice", "sync", "workers", "error", "fuzz_target"],
]
DEPTH = {module: depth for depth, row in enumerate(LAYERS) for module in row}
# Files that use a whole session, and so stand above its parts.
ABOVE_THE_SESSION = {"api", "child", "fleet", "launch", "lying_guest", "registry"}
NOT_CODE = re.compile(r"//[^\n]*|r#\".*?\"#|b?'(?:\\.|[^\\'])'|\"(?:\\.|[^\"\\])*\"", re.DOTALL)
TOKEN = re.compile(r"\w+|::|\S")


def paths_at(tokens, at, prefix):
    """The paths that start here, with `a::{b, c}` spelled out, and where they end."""
    if tokens[at] == "{":
        found, at = [], at + 1
        while tokens[at] != "}":
            more, at = paths_at(tokens, at, prefix)
            found += more
            while tokens[at] not in ",}":
                at += 1
            at += tokens[at] == ","
        return found, at + 1
    path = (*prefix, tokens[at])
    return paths_at(tokens, at + 2, path) if tokens[at + 1] == "::" else ([path], at + 1)


def imports_of(module, text):
    """Each path through `crate` or `super`, made absolute."""
    tokens = TOKEN.findall(NOT_CODE.sub(" ", text))
    depth, inline = 0, []
    for at, token in enumerate(tokens):
        if token == "{":
            depth += 1
            if tokens[at - 2] == "mod":
                inline.append((depth, tokens[at - 1]))
        elif token == "}":
            inline, depth = [it for it in inline if it[0] < depth], depth - 1
        elif token in ("crate", "super") and tokens[at + 1] == "::" and tokens[at - 1] != "::":
            here = (*module, *(name for _, name in inline))
            for path in paths_at(tokens, at, ())[0]:
                ups = path.count("super")
                yield (*here[: len(here) - ups], *path[ups:]) if ups else path[1:]


@pytest.fixture(scope="module")
def imports():
    """Pairs of a module's path and a path that it names."""
    pairs = set()
    for file in SOURCE.rglob("*.rs"):
        module = tuple(it for it in file.relative_to(SOURCE).with_suffix("").parts if it != "mod")
        if module not in [("lib",), ("main",)]:
            pairs |= {(module, path) for path in imports_of(module, file.read_text())}
    return sorted(pairs)


def spelled(pairs):
    return [f"{'::'.join(module)} imports {'::'.join(path)}" for module, path in pairs]


def test_every_way_to_write_an_import_is_seen():
    text = """
        use crate::{a::{B, c as d}, e}; // crate::no
        fn f() { let _ = ('"', super::super::g::h("crate::no")); }
        mod tests { use super::*; }
    """
    assert set(imports_of(("x", "y"), text)) == {
        ("a", "B"),
        ("a", "c"),
        ("e",),
        ("g", "h"),
        ("x", "y", "*"),
    }


def test_every_module_has_a_layer():
    modules = {path.stem for path in SOURCE.iterdir()} - {"lib", "main"}
    assert modules == DEPTH.keys()


def test_no_import_points_up(imports):
    """The crate's root is above all, so its re-exports count too."""
    upward = [it for it in imports if DEPTH.get(it[1][0], -1) < DEPTH[it[0][0]]]
    assert spelled(upward) == []


@pytest.mark.parametrize("parent", [(), ("server",), ("session",)], ids=str)
def test_no_modules_import_each_other(imports, parent):
    graph, level = graphlib.TopologicalSorter(), len(parent)
    for module, path in imports:
        if module[:level] == path[:level] == parent and min(len(module), len(path)) > level:
            graph.add(module[level], *{path[level]} - {module[level]})
    graph.prepare()


def test_no_part_of_a_session_knows_the_whole(imports):
    parts = [it for it in imports if it[0][0] == "session" and it[0][1:]]
    knowing = {module[1] for module, path in parts if path == ("session", "Session")}
    assert knowing == ABOVE_THE_SESSION


def test_tools_and_servers_name_no_wire_type(imports):
    front = [it for it in imports if it[0][0] in ("tools", "server")]
    assert spelled(it for it in front if it[1][0] in ("guest", "link")) == []
