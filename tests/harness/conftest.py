from contextlib import AsyncExitStack

import pytest

from pytest_reeval import Environment, fake_sandbox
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
