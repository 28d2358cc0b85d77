"""The real Claude Code CLI, against real PostgreSQL: `pytest examples/services`.

It needs Docker Compose. The model is scripted, so it needs no key. With LIVE=1 it is Anthropic's.
"""

from contextlib import ExitStack

from pytest_reeval.testing import ScriptedModel

FIX = "sed -i 's/customers join/customers left join/; s/sum(cents)/coalesce(&, 0)/' report.js"
STEPS = [
    {"exec": "node report.js"},
    {"exec": f"{FIX} && node report.js"},
    {"reply": "The report now lists Grace, who has no orders."},
]


def pytest_reeval_config(config, variables):
    where = {}
    if not variables.get("LIVE"):
        opened = ExitStack()
        config.add_cleanup(opened.close)
        where = {"base_url": opened.enter_context(ScriptedModel([STEPS])).url}
    return {"harness": {"kind": "claude-code", "model": "claude-sonnet-5-6", **where}}
