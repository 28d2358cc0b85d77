"""Time a whole attempt with each real agent CLI, beside that CLI run bare on the same script.

    .ci/with-engine python benchmarks/agent_overhead.py [KIND...]

Bare is the CLI's own process, in a container that is already running, with a plain pipe to the
scripted model. An attempt is what one more run adds to `pytest`, at concurrency 1.
"""

import asyncio
import contextlib
import io
import statistics
import sys
import tempfile
import uuid
from pathlib import Path
from urllib.parse import urlsplit

from measuring import PYTEST, timed

from pytest_reeval import Environment, docker
from pytest_reeval.harness.cli import Setting
from pytest_reeval.spec.declared import registered
from pytest_reeval.testing import ScriptedModel
from pytest_reeval.testing.conversation import converse

RUNS = 5
PROMPT = "Write a.txt."
SCRIPT = [[{"write": {"a.txt": "one"}}, {"exec": "cat a.txt"}, {"reply": "Done."}]]
MODELS = {
    "claude-code": "claude-sonnet-5-6",
    "codex": "gpt-5.5",
    "gemini": "gemini-3.8-flash",
    **dict.fromkeys(("opencode", "pi", "goose", "copilot"), "anthropic/claude-sonnet-5-6"),
}
EVAL = f"""
async def test_writes(c):
    await c.send({PROMPT!r})
    assert await c.has_file("a.txt", "one")
"""


async def bare(harness, folder):
    async def pour(reader, writer):
        while data := await reader.read(65536):
            writer.write(data)
        writer.close()

    async def pipe(reader, writer):
        up, down = await asyncio.open_connection("127.0.0.1", urlsplit(harness.base_url).port)
        await asyncio.gather(pour(reader, down), pour(up, writer), return_exceptions=True)

    async with converse(harness, docker(), Environment("empty"), root=folder) as conversation:
        ready, sandbox = conversation.ready, conversation.ready.sandbox
        setting = Setting(
            route=ready.recipe.routes[0],
            url=f"http://127.0.0.1:{await sandbox.listen(pipe)}",
            key="any",
            installed=ready.installed,
            home=sandbox.home,
            workspace=sandbox.workspace,
            session_id=str(uuid.uuid4()),
            resume=False,
            prompt=PROMPT,
        )
        command = harness.command(setting)
        await sandbox.write({path: text.encode() for path, text in command.files.items()})
        done = await sandbox.exec(command.argv, env=command.env, stdin=PROMPT.encode())
        assert await sandbox.read("a.txt"), done
        return done.duration


def through_pytest(folder, runs):
    return timed([*PYTEST, f"--reeval-runs={runs}", "--reeval-concurrency=1"], folder).seconds


def main():
    print("| Agent | Bare | An attempt | Added |\n|---|--:|--:|--:|")
    for kind in sys.argv[1:] or MODELS:
        with ScriptedModel(SCRIPT) as model, tempfile.TemporaryDirectory() as name:
            folder = Path(name)
            config = f'harness: {{kind: {kind}, model: {MODELS[kind]}, base_url: "{model.url}"}}'
            (folder / "reeval.yaml").write_text(config)
            (folder / "test_eval.py").write_text(EVAL)
            agent = registered("pytest_reeval.harnesses")[kind].load()
            harness = agent(MODELS[kind], base_url=model.url)
            with contextlib.redirect_stdout(io.StringIO()):
                alone = statistics.median(asyncio.run(bare(harness, folder)) for _ in range(RUNS))
            whole = (through_pytest(folder, RUNS + 1) - through_pytest(folder, 1)) / RUNS
            print(f"| {kind} | {alone:.2f} s | {whole:.2f} s | {whole - alone:.2f} s |", flush=True)


if __name__ == "__main__":
    main()
