"""LangChain's tests for sandboxes, through its E2B provider."""

import pytest
from e2b import Sandbox
from langchain_e2b import E2BSandbox
from langchain_tests.integration_tests import SandboxIntegrationTests


class TestE2b(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Sandbox.create(timeout=600) as sandbox:
            yield E2BSandbox(sandbox=sandbox)
