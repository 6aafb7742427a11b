"""The official conformance suite, as far as it applies to a server without its fixtures.

Every scenario that a revision requires is in exactly one of the lists here.
"""

import json
import re
import subprocess

import pytest

from harness.node import PACKAGES, find_node
from harness.web import WebServer

pytestmark = pytest.mark.only_as("user")
SUITE = PACKAGES / "conformance"
GENERIC = {
    "2025-11-25": {
        "dns-rebinding-protection",
        "ping",
        "prompts-list",
        "resources-list",
        "server-initialize",
        "server-sse-multiple-streams",
        "tools-list",
    },
    "2026-07-28": {
        "caching",
        "dns-rebinding-protection",
        "input-required-result-unsupported-methods",
        "prompts-list",
        "resources-list",
        "sep-2164-resource-not-found",
        "server-sse-multiple-streams",
        "server-stateless",
        "tools-list",
    },
}
# Generic too, but the suite does not count them yet.
UNSCORED = {"2025-11-25": {"server-session-lifecycle"}, "2026-07-28": {"http-header-validation"}}
NEED_FIXTURE_TOOLS = {
    "elicitation-sep1034-defaults",
    "elicitation-sep1330-enums",
    "input-required-result-basic-elicitation",
    "input-required-result-basic-list-roots",
    "input-required-result-basic-sampling",
    "input-required-result-capability-check",
    "input-required-result-ignore-extra-params",
    "input-required-result-missing-input-response",
    "input-required-result-multi-round",
    "input-required-result-multiple-input-requests",
    "input-required-result-request-state",
    "input-required-result-result-type",
    "input-required-result-tampered-state",
    "input-required-result-validate-input",
    "tools-call-audio",
    "tools-call-elicitation",
    "tools-call-embedded-resource",
    "tools-call-error",
    "tools-call-image",
    "tools-call-mixed-content",
    "tools-call-sampling",
    "tools-call-simple-text",
    "tools-call-with-logging",
    "tools-call-with-progress",
}
NEED_FIXTURE_CONTENT = {
    "input-required-result-non-tool-request",
    "prompts-get-embedded-resource",
    "prompts-get-simple",
    "prompts-get-with-args",
    "prompts-get-with-image",
    "resources-read-binary",
    "resources-read-text",
    "resources-subscribe",
    "resources-templates-read",
    "resources-unsubscribe",
}
NEED_CAPABILITY = {
    "completions": {"completion-complete"},
    "logging": {"logging-set-level"},
}
# Single checks of generic scenarios, with the fixture tool or the method that each one misses.
EXCUSED_CHECKS = {
    "sep-2575-http-server-no-independent-requests-on-stream": "test_streaming_elicitation",
    "sep-2575-missing-capability-http-400": "test_missing_capability",
    "sep-2575-server-no-log-without-loglevel": "test_logging_tool",
    "sep-2575-server-rejects-undeclared-capability": "test_missing_capability",
}


def is_excused(check):
    return check["id"] in EXCUSED_CHECKS and EXCUSED_CHECKS[check["id"]] in check["errorMessage"]


@pytest.mark.parametrize("revision", GENERIC)
def test_every_required_scenario_is_accounted_for(host, revision):
    find_node(22)
    requirements = (SUITE / f"requirements/{revision}.yaml").read_text()
    required = re.search(r"^server:\n((?:  - .+\n)+)", requirements, re.MULTILINE)[1]
    left_out = NEED_FIXTURE_TOOLS.union(NEED_FIXTURE_CONTENT, *NEED_CAPABILITY.values())
    assert set(required.split()) - {"-"} - left_out == GENERIC[revision]
    declared = host.mcp(revision=revision).greeting["capabilities"]
    assert not declared.keys() & NEED_CAPABILITY.keys()


@pytest.mark.parametrize(
    ("revision", "scenario"),
    [(r, scenario) for r in GENERIC for scenario in sorted(GENERIC[r] | UNSCORED[r])],
)
def test_generic_scenario_passes(host, lab, revision, scenario):
    suite = [*lab.command_prefix(), find_node(22), SUITE / "dist/index.js", "server"]
    web, results = WebServer(host, "--no-auth"), host.root / "results"
    choice = ["--scenario", scenario, "--spec-version", revision]
    argv = [*suite, "--url", f"{web.url}/mcp", *choice, "--output-dir", results]
    host.spawn_as_tester(argv, stdin=subprocess.DEVNULL).wait()
    (report,) = results.glob("*/checks.json")
    checks = json.loads(report.read_text())
    assert any(check["status"] == "SUCCESS" for check in checks)
    failures = [c for c in checks if c["status"] in ("FAILURE", "WARNING") and not is_excused(c)]
    assert not failures, json.dumps(failures, indent=2)
