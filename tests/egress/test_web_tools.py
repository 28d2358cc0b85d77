import json

import pytest

from pytest_reeval.spec.models import Route

OWN = {"type": "function", "name": "web_search", "parameters": {"url_context": "kept"}}
DECLARED = {"functionDeclarations": [{"name": "googleSearch"}]}
MESSAGES, RESPONSES, CHAT = "/v1/messages", "/v1/responses", "/v1/chat/completions"
GEMINI = "/v1beta/models/m:generateContent"


@pytest.fixture
def ask(start_proxy, internet):
    """Return the egress proxy's status, and the requests that reached the provider."""

    async def ask(policy, path, body):
        api = {MESSAGES: "anthropic", GEMINI: "google"}.get(path, "openai")
        provider = await internet.serve()
        route = Route(api=api, provider=api, model="m", base_url=provider.url, key_variable="KEY")
        proxy = await start_proxy(policy, routes=[route], variables={"KEY": "sk-0123456789"})
        endpoint = proxy.endpoint(route, proxy.port)
        client = proxy.client(None, base_url=endpoint.url, headers={"x-api-key": endpoint.key})
        reply = await client.post(path, json=body)
        return reply.status_code, [json.loads(seen.body) for seen in provider.seen]

    return ask


@pytest.mark.parametrize(
    ("path", "given", "kept"),
    [
        (
            MESSAGES,
            {
                "tools": [OWN, {"type": "web_fetch_20250910"}, {"type": "mcp_toolset"}],
                "mcp_servers": [{"url": "https://a.test"}],
            },
            {"tools": [OWN]},
        ),
        (
            RESPONSES,
            {
                "tools": [{"type": "web_search_preview"}, {"type": "x_search"}, OWN],
                "tool_choice": {"type": "web_search_preview"},
            },
            {"tools": [OWN]},
        ),
        (
            RESPONSES,
            {"input": ["hi", {"tools": [OWN, {"type": "mcp"}]}]},
            {"input": ["hi", {"tools": [OWN]}]},
        ),
        (
            CHAT,
            {
                "tools": [OWN, {"type": "openrouter:web_search"}],
                "web_search_options": {},
                "plugins": [{"id": "web"}, {"id": "file-parser"}],
            },
            {"tools": [OWN], "plugins": [{"id": "file-parser"}]},
        ),
        (
            GEMINI,
            {"tools": [DECLARED | {"google_search": {}}, {"urlContext": {}}]},
            {"tools": [DECLARED]},
        ),
        (GEMINI, {"tools": [{"functionDeclarations": []}]}, None),
        (GEMINI, {"tools": [{}]}, None),
    ],
)
async def test_restricted_egress_leaves_out_the_providers_web_tools(ask, path, given, kept):
    assert (await ask("proxy", path, given))[1][0] == given
    for policy in ("deny-all", {"allow": ["a.test"]}):
        assert (await ask(policy, path, given))[1][0] == (kept or given)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}),
        (GEMINI, {"tools": [{"urlContext": {}}]}),
        (GEMINI, {"tools": {"googleSearch": {}}}),
        (CHAT, {"model": "openai/gpt-5.5:online"}),
        ("/v1/alpha/search", {"commands": {"open": [{"ref_id": "https://a.test"}]}}),
    ],
)
async def test_a_request_that_is_only_for_the_web_is_refused(ask, path, body):
    assert await ask("deny-all", path, body) == (403, [])
