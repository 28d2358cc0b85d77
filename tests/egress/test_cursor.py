import asyncio

import pytest

from pytest_reeval import cursor, direct
from pytest_reeval.common.errors import Code
from pytest_reeval.egress.cursor import MAX_EXCHANGE_BYTES
from pytest_reeval.models.prices import has_price
from pytest_reeval.spec.models import Price

KEY = "key_real_0123456789"
TOKEN = "eyJ.real-token.0123456789"
EXCHANGE = "/auth/exchange_user_api_key"
RUN = "/agent.v1.AgentService/RunSSE"
APPEND = "/aiserver.v1.BidiService/BidiAppend"


async def service(exchange):
    if exchange.target == EXCHANGE:
        await exchange.reply({"accessToken": TOKEN, "refreshToken": "another-real-token"})
    else:
        await exchange.reply({"got": exchange.headers["authorization"]})


@pytest.fixture
def model_proxy(internet, start_proxy):
    async def model_proxy(answer=service):
        server = await internet.serve(answer)
        (route,) = cursor("composer-2.5", base_url=server.url).routes([direct()])
        variables = {"CURSOR_API_KEY": KEY}
        proxy = await start_proxy("deny-all", routes=[route], variables=variables)
        endpoint = proxy.endpoint(route, proxy.port)
        headers = {"authorization": f"Bearer {endpoint.key}"}
        proxy.agent = proxy.client(None, base_url=endpoint.url, headers=headers)
        proxy.placeholder, proxy.seen = endpoint.key, server.seen
        return proxy

    return model_proxy


async def test_the_key_and_its_tokens_stay_on_the_host(model_proxy):
    proxy = await model_proxy()

    exchanged = await proxy.agent.post(EXCHANGE, json={})
    echoes = [await proxy.agent.get("/v1/models"), await proxy.agent.post(APPEND)]

    sent = [exchange.headers["authorization"].removeprefix("Bearer ") for exchange in proxy.seen]
    assert sent == [KEY, KEY, TOKEN]
    assert exchanged.json() == {"accessToken": proxy.placeholder}
    assert [echo.json() for echo in echoes] == [{"got": f"Bearer {proxy.placeholder}"}] * 2


@pytest.mark.parametrize(
    "path",
    [
        "/aiserver.v1.DashboardService/CreateUserApiKey",
        "/aiserver.v1.AnalyticsService/TrackEvents",
        "/v1/agents",
    ],
)
async def test_they_are_used_only_for_what_a_run_needs(model_proxy, path):
    proxy = await model_proxy()
    await proxy.agent.post(EXCHANGE)

    assert (await proxy.agent.post(path)).status_code == 403
    assert [exchange.target for exchange in proxy.seen] == [EXCHANGE]


async def test_a_call_before_the_exchange_is_told_to_log_in(model_proxy):
    proxy = await model_proxy()

    assert (await proxy.agent.post(APPEND)).status_code == 401
    assert (proxy.seen, proxy.fatal.done()) == ([], False)


async def test_no_byte_of_a_run_is_held_back(model_proxy):
    async def answer(exchange):
        if exchange.target != RUN:
            return await service(exchange)
        await exchange.begin()
        await exchange.write(TOKEN[:1].encode())
        return await asyncio.Event().wait()

    proxy = await model_proxy(answer)
    await proxy.agent.post(EXCHANGE)

    async with proxy.agent.stream("POST", RUN) as run:
        assert await anext(run.aiter_raw()) == TOKEN[:1].encode()
    assert proxy.model_requests == 1


async def test_a_rejected_key_stops_the_attempt(model_proxy):
    proxy = await model_proxy(lambda exchange: exchange.reply({"message": f"no such {KEY}"}, 401))

    told = await proxy.agent.post(EXCHANGE)

    error = proxy.fatal.result()
    assert (error.code, "CURSOR_API_KEY" in error.message) == (Code.KEY_REJECTED, True)
    assert KEY not in error.message + told.text


@pytest.mark.parametrize(
    ("status", "body", "told"),
    [
        (429, {"message": KEY}, 502),
        (500, b"", 502),
        (404, b"", 403),
        (200, {"token": TOKEN}, 502),
        (200, {"accessToken": f"{TOKEN}\r\nx: y"}, 502),
        (200, {"accessToken": TOKEN * MAX_EXCHANGE_BYTES}, 502),
    ],
)
async def test_an_exchange_that_fails_shows_no_credential(model_proxy, status, body, told):
    proxy = await model_proxy(lambda exchange: exchange.reply(body, status))

    reply = await proxy.agent.post(EXCHANGE)

    assert (reply.status_code, proxy.fatal.done()) == (told, False)
    assert [secret for secret in (KEY, TOKEN) if secret in reply.text] == []


def test_a_stated_price_does_not_make_it_metered():
    (route,) = cursor("composer-2.5").routes([direct()])

    assert not has_price(route, {"composer-2.5": Price(input=1, output=1)})
