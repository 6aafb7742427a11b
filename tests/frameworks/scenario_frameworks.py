"""Real frameworks against `tideyard serve`. Only scripts/frameworks runs these slow tests."""

import json

import pytest
from harbor_tasks import TASKS, write_tasks
from recipes import TIMEOUT, Model, Recipe, mirror_python_image

from harness import debs
from harness.accounts import with_ids
from harness.lab import API, OTHER_PUBLIC, PRIVATE, allow

pytestmark = [pytest.mark.timeout(TIMEOUT), pytest.mark.usefixtures("ids", "lab")]
ordinary_user = with_ids("subordinate")

ADD_UP = "echo $(($(paste -sd+ numbers.txt)))"
# The checks that fail in Inspect's provider, each with a part of its message.
PROVIDER_FAILURES = {
    "read_file_not_allowed": "PermissionError but no exception was raised",
    "write_text_file_without_permissions": "PermissionError but no exception was raised",
    "write_binary_file_without_permissions": "PermissionError but no exception was raised",
    "read_file_as_user": "unexpected keyword argument 'user'",
    "write_file_as_user": "unexpected keyword argument 'user'",
    "exec_permission_error": "PermissionError but no exception was raised",
    "exec_as_nonexistent_user": "AuthenticationException",
    "exec_timeout_not_raised_on_fast_signal_death": "got -1",
}


@pytest.fixture
def model(lab):
    return Model(lab)


@pytest.fixture
def registry(lab):
    mirror_python_image(lab)


def rewards(host):
    trials = [json.loads(it.read_text()) for it in host.workspace.glob("jobs/*/*/result.json")]
    assert [it["exception_info"] for it in trials] == [None] * len(trials)
    return sorted((it["task_name"], it["verifier_result"]["rewards"]["reward"]) for it in trials)


@ordinary_user
def test_inspect_self_check(host, registry):
    recipe = Recipe(host, "Inspect")
    outcomes = recipe.run_suite("suite_inspect.py")
    failures = {name: message for name, message in outcomes.items() if message is not None}
    assert failures.keys() == PROVIDER_FAILURES.keys()
    for name, message in failures.items():
        assert PROVIDER_FAILURES[name] in message
        assert f"`{name}`" in recipe.text
    assert f"passes {len(outcomes) - len(failures)} of {len(outcomes)}" in recipe.text


@ordinary_user
def test_inspect_recipe(host, registry, model):
    recipe = Recipe(host, "Inspect")
    # For the editor, Inspect copies a program of its own into the sandbox.
    create = {"command": "create", "path": "/root/add.sh", "file_text": ADD_UP}
    model.script = [("text_editor", create), ("bash", {"command": "bash add.sh"}), None]
    host.env["INSPECT_LOG_FORMAT"] = "json"
    recipe.follow()
    log = json.loads(next(host.path("logs").glob("*.json")).read_text())
    assert log["status"] == "success", log.get("error")
    assert model.results[-1].strip() == "5050"
    assert log["results"]["scores"][0]["metrics"]["accuracy"]["value"] == 1


@with_ids("subordinate", "one")
def test_harbor_recipe(host, registry):
    Recipe(host, "Harbor").follow()
    assert rewards(host) == [("total", 1)]


@ordinary_user
def test_harbor_runs_more_tasks_than_there_are_places(host, lab, registry):
    lab.site(address=PRIVATE).pages |= debs.repository("greet")
    lab.site(API)
    lab.site("other.example.test", address=OTHER_PUBLIC)
    write_tasks(host)
    command = "harbor run --path tasks --agent oracle --env e2b"
    result = Recipe(host, "Harbor").serve(command, "--max-sandboxes=2", *allow(PRIVATE))
    for output in host.workspace.glob("jobs/*/*/*/*.txt"):
        print(output.relative_to(host.workspace), output.read_text())
    result.ok()
    assert rewards(host) == sorted((name, int(name != "unsolved")) for name in TASKS)


@ordinary_user
def test_langchain_suite(host):
    recipe = Recipe(host, "LangChain")
    outcomes = recipe.run_suite("suite_langchain.py")
    assert outcomes == dict.fromkeys(outcomes)
    assert f"pass {len(outcomes)} of {len(outcomes)}" in recipe.text


@ordinary_user
def test_langchain_recipe(host, model):
    model.script = [("execute", {"command": f"seq 100 > numbers.txt; {ADD_UP}; pwd"}), None]
    assert Recipe(host, "LangChain").follow().startswith("5050\n/home/user\n")


@ordinary_user
def test_openai_recipe(host, model):
    # A tar file of the workspace would not have the one in the home.
    write = "seq 100 > numbers.txt; echo kept > ~/note"
    read = f"echo $({ADD_UP}) $(cat ~/note)"
    model.script = [("exec_command", {"cmd": write}), None, ("exec_command", {"cmd": read}), None]
    assert Recipe(host, "OpenAI Agents SDK").follow().endswith("5050 kept")
    (saved,) = host.path("snapshots").glob("*.tar")
    assert b"snapshot_id" in saved.read_bytes()
