import pytest

from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.testing.sandbox_conformance import SandboxConformance


class TestFake(SandboxConformance):
    @pytest.fixture
    def backend(self):
        return FakeSandbox()


class TestDocker(SandboxConformance):
    @pytest.fixture
    def backend(self, docker_engine, image_and_user):
        return Docker(**image_and_user)


def test_the_suite_fails_a_backend_that_breaks_its_promises(pytester, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    pytester.makeini("[pytest]\nasyncio_default_fixture_loop_scope = function")
    pytester.makepyfile("""
        import pytest
        from pytest_reeval.sandbox import fake
        from pytest_reeval.testing.sandbox_conformance import SandboxConformance

        class Broken(fake.FakeSandbox):
            isolated = True

            async def launch(self, image, *, network):
                return await super().launch("empty", network=network)

        class TestBroken(SandboxConformance):
            @pytest.fixture
            def backend(self, monkeypatch):
                monkeypatch.setattr(fake, "PASSED_ON", ("PATH", "INNOCENT_NAME"))
                return Broken()
    """)
    result = pytester.runpytest_subprocess("-k", "isolation or variables or frozen or own_result")
    result.assert_outcomes(passed=1, failed=3)
