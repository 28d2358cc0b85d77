import pytest

from pytest_reeval import codex
from pytest_reeval.testing.harness_conformance import HarnessConformance


class TestConformance(HarnessConformance):
    @pytest.fixture
    def make_harness(self, docker_engine):
        return lambda base_url: codex("gpt-5.5", base_url=base_url)
