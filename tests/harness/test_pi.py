import pytest

from pytest_reeval import pi
from pytest_reeval.testing.harness_conformance import HarnessConformance


class TestConformance(HarnessConformance):
    @pytest.fixture
    def make_harness(self, docker_engine):
        return lambda base_url: pi("anthropic/claude-sonnet-4-5", base_url=base_url)
