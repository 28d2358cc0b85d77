"""Seven real agent CLIs, side by side in Docker: `pytest examples/every_agent`.

Their models are scripted, so this needs no key. With LIVE=1 they are the providers' own.
"""

from collections.abc import Callable
from contextlib import ExitStack

from pytest_reeval import claude_code, codex, copilot, gemini, goose, opencode, pi
from pytest_reeval.testing import ScriptedModel

MODELS: dict[Callable[..., object], str] = {
    claude_code: "claude-sonnet-5-6",
    codex: "gpt-5.5",
    gemini: "gemini-3.8-flash",
    opencode: "anthropic/claude-sonnet-5-6",
    pi: "anthropic/claude-sonnet-5-6",
    goose: "anthropic/claude-sonnet-5-6",
    copilot: "anthropic/claude-sonnet-5-6",
}
SCRIPT = [
    [
        {"skill": "house-greeting"},
        {"write": {"greet.py": "def greet(name):\n    return f'Ahoy, {name}!'\n"}},
        {"reply": "I wrote greet.py."},
    ],
    [
        {"exec": "python3 -c 'from greet import greet; print(greet(\"Ada\"))'"},
        {"reply": "It says: Ahoy, Ada!"},
    ],
]


def pytest_reeval_config(config, variables):
    url = None
    if not variables.get("LIVE"):
        opened = ExitStack()
        config.add_cleanup(opened.close)
        url = opened.enter_context(ScriptedModel(SCRIPT)).url
    return {"harness": [agent(model, base_url=url) for agent, model in MODELS.items()]}
