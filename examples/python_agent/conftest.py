"""Runs the agent on a scripted model, with no key, unless AGENT_MODEL names an "openai/..." one."""

from contextlib import ExitStack

from agent import take_turn

from pytest_reeval import function_harness
from pytest_reeval.testing import ScriptedModel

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
    if model := variables.get("AGENT_MODEL"):
        return {"harness": function_harness(take_turn, model=model)}
    opened = ExitStack()
    config.add_cleanup(opened.close)
    scripted = opened.enter_context(ScriptedModel(SCRIPT))
    harness = function_harness(take_turn, model="openai/gpt-5.5", base_url=scripted.url)
    return {"harness": harness}
