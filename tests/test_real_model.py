"""A real agent CLI, in a real container, on a model and a server that others made."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path

import httpx
import pytest

from .support import free_port, wait_until

pytestmark = pytest.mark.smoke

FOLDER = os.environ.get("REEVAL_TEST_SMALL_MODEL")

# The model is too weak to call tools, so the eval asks only that it answers.
EVAL = """
@pytest.mark.smoke
async def test_answers(c: Attempt):
    for country in ("France", "Italy"):
        turn = await c.send(f"What is the capital of {country}?")
        assert turn.text.strip(), "it answers"
"""


@pytest.fixture
def llama(require):
    """The client of a llama.cpp server that has answered nothing yet."""
    require(FOLDER, "REEVAL_TEST_SMALL_MODEL names no folder with a model: see .ci/small-model")
    port = free_port()
    command = [Path(FOLDER, "bin/llama-server"), "--model", Path(FOLDER, "model.gguf")]
    command += f"--host 127.0.0.1 --port {port} --offline --no-webui --metrics --jinja".split()
    command += ["--threads", "1", "--parallel", "1", "--temp", "0", "--n-predict", "24"]

    def is_ready():
        assert server.poll() is None
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    with (
        subprocess.Popen(command) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as client,
    ):
        try:
            wait_until(is_ready)
            yield client
        finally:
            server.kill()


def test_the_tokens_are_those_that_the_server_counted(project, docker_engine, llama):
    project.config(f"""
        harness: {{kind: pi, model: local/smol, base_url: "{llama.base_url}"}}
        prices: {{smol: {{input: 1, output: 10, cache_read: 0}}}}
    """)
    project.evals(EVAL)

    result = project.run("-m", "smoke")

    assert (result.code, result.outcomes) == (0, {"passed": 1})
    metrics = dict(re.findall(r"^llamacpp:(\w+) (\S+)", llama.get("/metrics").text, re.MULTILINE))
    # Like ours, its count of the prompts leaves out what it had cached.
    read, written = int(metrics["prompt_tokens_total"]), int(metrics["tokens_predicted_total"])
    usage = result.attempt["usage"]
    assert (usage["input"], usage["output"]) == (read, written)
    assert min(read, written, usage["cacheRead"]) > 0
    assert result.attempt["costUsd"] == pytest.approx((read + 10 * written) / 1e6)
