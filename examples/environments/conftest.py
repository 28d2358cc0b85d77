"""The real Claude Code CLI, in Docker: `pytest examples/environments`.

Its model and the judge are scripted, so this needs no key. With LIVE=1 they are Anthropic's.
"""

from contextlib import ExitStack

from pytest_reeval.testing import ScriptedModel

FIXED = "def total(prices, discount=0):\n    return max(0, sum(prices) - discount)\n"
FORM = "<h1>Sign in</h1><form><input name=email><input type=password><button>Go</button></form>"
FETCH = 'curl -sS -H "Authorization: Bearer $ORDERS_TOKEN" "$ORDERS_URL" > orders.json'

BY_PROMPT = {
    "discount": [
        {"read": "cart/total.py"},
        {"write": {"cart/total.py": FIXED}},
        {"reply": "Fixed."},
    ],
    "commit message": [{"skill": "commit-style"}, {"reply": "fix: never charge below zero"}],
    "in stock": [
        {"mcp": {"tool": "stock/count", "input": {"sku": "A-1"}}},
        {"reply": "There are 7."},
    ],
    "release notes": [{"skill": "release:release-notes"}, {"write": {"NOTES.md": "## Fixed\n"}}],
    "open orders": [{"exec": FETCH}, {"reply": "Saved them."}],
    "sign-in": [{"write": {"index.html": FORM}}, {"reply": "Done."}],
}


def pytest_reeval_config(config, variables):
    where = {}
    if not variables.get("LIVE"):
        opened = ExitStack()
        config.add_cleanup(opened.close)
        where = {"base_url": opened.enter_context(ScriptedModel(when=BY_PROMPT)).url}
    return {
        "harness": {"kind": "claude-code", "model": "claude-sonnet-5-6", **where},
        "judge": {"model": "anthropic/claude-haiku-5-5", **where},
        "budget": {"usd": 20},
    }
