import asyncio
import http.server
import threading

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox.blocking import MAX_CALLS
from pytest_reeval.sandbox.docker import engine as docker_engine
from pytest_reeval.sandbox.docker import health
from pytest_reeval.sandbox.docker.health import EngineHealth
from pytest_reeval.sandbox.docker.sdk_client import new_client

from ...support import serving


@pytest.fixture
async def engine(monkeypatch, eventually):
    """The health monitor of a server that answers while `is_awake` is set."""
    monkeypatch.setattr(health, "PING_INTERVAL_SECONDS", 0.02)
    is_awake = threading.Event()
    is_awake.set()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            is_awake.wait()
            self.send_response(200)
            self.end_headers()

    with serving(Handler) as server:
        server.handle_error = lambda *_: None
        with new_client(f"tcp://127.0.0.1:{server.server_port}", None, "1.41") as client:
            engine = EngineHealth(lambda: client, "the engine")
            engine.is_awake = is_awake
            yield engine
            is_awake.set()
            await eventually(lambda: not engine._is_pinging)


async def test_a_short_silence_loses_nothing(engine, eventually):
    client = await engine.reach()
    engine.is_awake.clear()
    call = asyncio.create_task(engine.call(client.info))
    await eventually(lambda: engine.is_silent)
    call.cancel()
    await asyncio.sleep(0.05)
    assert not call.done(), "a call that has begun is waited for, so that it can be undone"
    engine.is_awake.set()
    await asyncio.wait([call])
    await eventually(lambda: not engine.is_silent)
    assert await engine.call(len, "ok") == 2


async def test_after_ctrl_c_no_ping_is_waited_out(engine, monkeypatch):
    client = await engine.reach()
    monkeypatch.setattr(docker_engine, "PING_TIMEOUT_SECONDS", 3600)
    monkeypatch.setattr(health, "LOST_AFTER_INTERRUPT_SECONDS", 0.1)
    monkeypatch.setattr(health, "interrupted", threading.Event())
    engine.is_awake.clear()
    health.interrupted.set()

    with pytest.raises(ReevalError, match="the engine has stopped answering"):
        await asyncio.wait_for(engine.call(client.info), 20)


async def test_calls_that_hang_hold_up_nothing_once_the_engine_is_lost(
    engine, eventually, monkeypatch
):
    await engine.reach()
    monkeypatch.setattr(docker_engine, "PING_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr(health, "LOST_AFTER_SECONDS", 0.2)
    engine.is_awake.clear()
    never = threading.Event()

    calls = [engine.call(never.wait) for _ in range(MAX_CALLS + 1)]
    failures = await asyncio.gather(*calls, return_exceptions=True)

    assert {failure.code for failure in failures} == {Code.ENGINE_UNAVAILABLE}
    assert not engine.is_silent, "no clock may stand still for ever"
    with pytest.raises(ReevalError, match="the engine has stopped answering"):
        await engine.reach()
    monkeypatch.undo()
    monkeypatch.setattr(health, "PING_INTERVAL_SECONDS", 0.02)
    engine.is_awake.set()
    await eventually(lambda: not engine._ping_error)
    assert await engine.call(len, "ok") == 2
    never.set()
