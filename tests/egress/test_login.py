"""The requests of a CLI that has a subscription's token, at the vendors' own addresses."""

import pytest

from pytest_reeval import claude_code, codex, secret
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.judge.questions import AnalysisOptions
from pytest_reeval.models.transport import ModelRequest
from pytest_reeval.spec.gateways import DEFAULT_GATEWAYS

TOKEN = "at-Zq81mVx04LpT7hRwK3nB9cYe"
WHOAMI = "/api/accounts/v1/user-auth-credential/whoami"
BUNDLE = "/backend-api/wham/config/bundle"


@pytest.fixture
def sign_in(start_proxy, budget):
    """`await sign_in(kind)` gives a proxy, and a client that has what the agent is given."""

    async def sign_in(kind):
        (route,) = kind("a-model", login=secret("PLAN", expose=True)).routes(DEFAULT_GATEWAYS)
        proxy = await start_proxy(
            "deny-all", routes=[route], variables={"PLAN": TOKEN}, budget=budget
        )
        given = proxy.endpoint(route, proxy.port)
        own = {"Authorization": f"Bearer {given.key}"}
        return proxy, proxy.client(proxy=None, base_url=given.url, headers=own)

    return sign_in


async def test_codex_reaches_only_the_endpoints_that_it_needs(internet, sign_in):
    auth = await internet.serve(at="https://auth.openai.com")
    chatgpt = await internet.serve(at="https://chatgpt.com")
    proxy, client = await sign_in(codex)

    for path in WHOAMI, BUNDLE, "/backend-api/conversations", f"{BUNDLE}/../../../me":
        await client.get(path)
    echoed = await client.post("/v1/responses", json={"model": "gpt-5.5"})

    assert [each.target for each in auth.seen] == [WHOAMI]
    assert [each.target for each in chatgpt.seen] == [BUNDLE, "/backend-api/codex/responses"]
    assert {each.headers["authorization"] for each in auth.seen + chatgpt.seen} == {
        f"Bearer {TOKEN}"
    }
    assert TOKEN not in echoed.text + str(proxy.requests)


async def test_the_budget_may_not_add_an_output_limit_for_chatgpt(internet, sign_in, budget):
    await internet.serve(at="https://chatgpt.com")
    _, client = await sign_in(codex)

    await client.post("/v1/responses", json={"model": "gpt-5.5", "input": []})

    assert budget.need["lowered"][0] == budget.need["output"]


async def test_the_proxy_never_adds_the_token(internet, sign_in):
    server = await internet.serve(at="https://api.anthropic.com")
    _, client = await sign_in(claude_code)

    response = await client.post("/v1/messages", json={}, headers={"Authorization": "Bearer x"})

    assert (response.status_code, server.seen) == (401, [])


@pytest.mark.parametrize(
    ("status", "error", "code"),
    [
        (401, {"message": "OAuth token has expired."}, Code.KEY_REJECTED),
        (403, {"message": "OAuth token has been revoked."}, Code.KEY_REJECTED),
        (
            429,
            {"message": "This request would exceed your account's rate limit."},
            Code.OUT_OF_CREDIT,
        ),
        (
            429,
            {"message": "Extra usage is required for long context requests."},
            Code.OUT_OF_CREDIT,
        ),
        (400, {"message": "You're out of extra usage."}, Code.OUT_OF_CREDIT),
        (429, {"type": "usage_not_included", "resets_at": 10**30}, Code.OUT_OF_CREDIT),
        (429, {"type": "rate_limit_error", "message": "Rate limited."}, None),
        (400, {"message": "bad input: {'content': 'usage_limit_reached'}"}, None),
    ],
)
async def test_which_refusals_stop_the_run(internet, sign_in, budget, status, error, code):
    async def refuse_once(exchange):
        if len(server.seen) > 1:
            return await exchange.reply({"content": [], "usage": {}})
        return await exchange.reply({"error": error}, status)

    server = await internet.serve(refuse_once, at="https://api.anthropic.com")
    proxy, client = await sign_in(claude_code)

    await client.post("/v1/messages", json={"model": "claude-sonnet-4-5", "max_tokens": 9})

    assert (proxy.fatal.result().code if proxy.fatal.done() else None) is code
    assert ["PLAN" in reason for reason in budget.stop_reason] == [True] * bool(code)


def test_no_request_of_our_own_carries_a_token():
    judge = AnalysisOptions(model="anthropic/claude-haiku-4-5")
    variables = dict.fromkeys(("ANTHROPIC_API_KEY", "CLAUDE_CODE_OAUTH_TOKEN"), TOKEN)

    with pytest.raises(ReevalError, match="ANTHROPIC_API_KEY holds a subscription's token"):
        ModelRequest.of(judge.route(DEFAULT_GATEWAYS), "/v1/messages", b"{}", variables)
