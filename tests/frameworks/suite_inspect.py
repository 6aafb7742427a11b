"""Inspect's self-check, in a sandbox that its E2B provider makes from the recipe's Dockerfile."""

import pytest
import pytest_asyncio
from inspect_ai.util._sandbox.self_check import *  # noqa: F403
from inspect_sandboxes.e2b._e2b import E2BSandboxEnvironment as Provider

pytestmark = pytest.mark.asyncio(loop_scope="module")


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def sandbox_env():
    await Provider.task_init("check", None)
    environments = await Provider.sample_init("check", "Dockerfile", {})
    yield environments["default"]
    await Provider.sample_cleanup("check", "Dockerfile", environments, False)
