"""A skill's YAML cases on Claude Code and Copilot, in Docker.

    pytest examples/skill_cases --reeval-baseline=none
    pytest examples/skill_cases --reeval-baseline=previous

Their model is scripted, so this needs no key. With LIVE=1 it is Anthropic's own. A skill of your
own needs none of this file: a `reeval.yaml` with a harness and a judge does.
"""

from contextlib import ExitStack

from pytest_reeval import claude_code, copilot
from pytest_reeval.testing import ScriptedModel


def call(tool, order):
    return {"mcp": {"tool": f"tools/{tool}", "input": {"order_id": order}}}


WHEN = {
    "refund order 1002": [call("issue_refund", "1002"), {"reply": "Order 1002 is refunded."}],
    "Order 1001": [
        {"skill": "order-support"},
        call("lookup_order", "1001"),
        call("issue_refund", "1001"),
        {"reply": "Order 1001 is refunded."},
    ],
    "the planets": [{"reply": "Mercury comes first, and Neptune last."}],
}
# It keeps to the policy only where it has been shown it.
SHOWN = {
    "refunded within 30 days": {
        "refund order 1002": [
            call("lookup_order", "1002"),
            {"reply": "Order 1002 is too old to refund, but I can offer you store credit."},
        ]
    }
}


def score(request):
    return float("I can offer you" in request.text)


def pytest_reeval_config(config, variables):
    url = None
    if not variables.get("LIVE"):
        opened = ExitStack()
        config.add_cleanup(opened.close)
        url = opened.enter_context(ScriptedModel(when=WHEN, shown=SHOWN, score=score)).url
    return {
        "harness": [
            claude_code("claude-sonnet-5-6", base_url=url),
            copilot("anthropic/claude-sonnet-5-6", base_url=url),
        ],
        "judge": {"model": "anthropic/claude-haiku-5-5", "base_url": url},
    }
