from contextlib import AsyncExitStack, ExitStack
from pathlib import Path

import pytest

from pytest_reeval import Environment, docker, fake_sandbox
from pytest_reeval.harness.transcript import Transcript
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


@pytest.fixture
def start_cli(docker_engine, start_agent):
    """`await start_cli(kind, model, name, **parts)` serves the model to a real CLI in Docker."""
    with ExitStack() as serving:

        def start(kind, model, name, effort=None, **parts):
            harness = kind(name, effort=effort, base_url=serving.enter_context(model).url)
            return start_agent(harness, docker(), **parts)

        yield start


@pytest.fixture
def replay():
    """`replay(Reader, name)` is a reader that has read a stream recorded from the real CLI."""

    def replay(kind, name):
        reader = kind(Transcript(), "/reeval/workspace", ())
        for line in (Path(__file__).parent / "streams" / f"{name}.jsonl").read_bytes().splitlines():
            reader.read_line(line.decode())
        return reader

    return replay
