from contextlib import AsyncExitStack

import pytest

from pytest_reeval import Environment, docker, fake_sandbox
from pytest_reeval.testing.conversation import converse


@pytest.fixture
async def start_agent(tmp_path):
    """`await start_agent(harness, **parts)` gives a conversation, by default in a fake sandbox."""
    async with AsyncExitStack() as opened:

        async def start(harness, backend=None, n=1, **parts):
            environment = Environment("test", **parts)
            backend = backend or fake_sandbox()
            conversation = converse(harness, backend, environment, root=tmp_path, n=n)
            return await opened.enter_async_context(conversation)

        yield start


@pytest.fixture
def with_goose(docker_engine):
    """A sandbox with goose, which a user's own harness can run over ACP or as a plain command."""
    package = "@aaif/goose-binary-linux-$(node -p process.arch)"
    link = 'ln -s "$(find "$(npm root -g)/@aaif" -type f -name goose)" /usr/local/bin/'
    return docker(install=[f"npm install -g {package}@1.52.0 && npm cache clean -f && {link}"])
