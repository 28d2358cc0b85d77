import asyncio
import subprocess
import sys
import threading
import time
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest

from pytest_reeval import openrouter, vercel
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.usage import Usage
from pytest_reeval.judge.judge import Answer
from pytest_reeval.judge.options import FakeJudge, JudgeOptions
from pytest_reeval.models.meter import Meter
from pytest_reeval.testing.scripted.model import ScriptedModel

GOOD = {"reason": "It adds.", "score": 0.9}
LANGUAGE_MODELS = ["anthropic/claude-haiku-4-5", "openai/gpt-5", "google/gemini-2.5-flash"]


@pytest.mark.parametrize("model", [*LANGUAGE_MODELS, "xai/grok-4.5", "typesafe-ai/jev-1.14.0"])
async def test_a_score_comes_back_and_is_metered(provider, meter, grade, model):
    provider.says(GOOD)
    reason = "" if model.startswith("typesafe") else "It adds."

    answer = await grade(model=model)

    assert answer == Answer(score=0.9, reason=reason, model=model, served_model="served")
    (call,) = meter.calls
    assert call.usage == Usage(input=1000, output=100)
    assert call.cost_usd > 0


@pytest.mark.parametrize("model", LANGUAGE_MODELS)
async def test_the_scripted_model_can_be_the_judge(grade, model):
    with ScriptedModel(score=0.25) as scripted:
        answer = await grade(model=model, base_url=scripted.url, images={"home": b"PNG"})
    assert answer.score == 0.25


@pytest.mark.parametrize("gateway", [openrouter(), vercel()], ids=str)
@pytest.mark.parametrize("model", ["anthropic/claude-haiku-4-5", "typesafe-ai/jev-1.14.0"])
async def test_a_gateway_gets_its_own_key_and_options(provider, host, meter, grade, gateway, model):
    provider.says(GOOD)
    route = replace(JudgeOptions(model=model).route([gateway]), base_url=provider.url)
    host.variables.update({route.key_variable: "gateway", "ANTHROPIC_API_KEY": "maker"})
    tuning = {gateway.kind: {"user": "ci"}, "anthropic": {"top_k": 1}}

    await grade(model=model, route=route, provider_options=tuning)

    (request,) = provider.requests
    assert request.headers["authorization"] == "Bearer gateway"
    assert "maker" not in request.headers.values()
    assert (request.body["user"], request.body.get("top_k")) == ("ci", None)
    assert meter.calls[0].cost_usd > 0


async def test_a_server_is_sent_only_the_key_of_its_prefix(provider, host, grade):
    provider.says(GOOD)
    host.variables.update(OPENAI_API_KEY="openai", GROQ_API_KEY="groq")

    await grade(model="ollama/llama3", base_url=f"{provider.url}/v1/")
    await grade(model="groq/llama3", base_url=f"{provider.url}/api/v4")

    assert [(sent.path, sent.headers.get("authorization")) for sent in provider.requests] == [
        ("/v1/chat/completions", None),
        ("/api/v4/chat/completions", "Bearer groq"),
    ]


async def test_text_that_is_not_unicode_is_still_judged(provider, grade):
    provider.says(GOOD)
    await grade(shown={"output": "é\udcff\0"})
    assert "é?\0" in provider.requests[0].body["messages"][1]["content"]


async def test_max_concurrent_is_a_limit_on_requests_in_flight(provider, grade):
    class Counting(Meter):
        now = most = 0

        @asynccontextmanager
        async def request(self, *args, **kwargs):
            self.now += 1
            self.most = max(self.most, self.now)
            async with super().request(*args, **kwargs) as reading:
                yield reading
            self.now -= 1

    in_pairs = threading.Barrier(2, timeout=60)
    provider.says(lambda request: GOOD | {"place": in_pairs.wait()})
    meter = Counting()

    await asyncio.gather(*(grade(max_concurrent=2, meter=meter) for _ in range(6)))

    assert (meter.most, len(meter.calls)) == (2, 6)


async def test_the_wait_for_other_calls_is_not_the_evals_time(provider, grade):
    provider.says(lambda request: time.sleep(0.2) or GOOD)
    first, second = Meter(), Meter()

    await asyncio.gather(*(grade(max_concurrent=1, meter=each) for each in (first, second)))

    assert second.seconds_lost >= 0.2
    assert second.seconds_lost > first.seconds_lost


async def test_a_fake_scores_what_it_is_shown(provider, grade):
    fake = FakeJudge(score=lambda shown: "Ahoy" in shown["output"])
    assert (await grade(shown={"output": "Ahoy"}, model=fake)).score == 1
    assert (await grade(shown={"output": "Hello"}, model=fake)).score == 0
    assert (await grade(model=FakeJudge(score=0.4))).score == 0.4
    assert provider.requests == []


def test_a_fake_imports_no_http_client():
    program = """if True:
        import asyncio, sys
        from pytest_reeval.judge import answers, evidence, judge, options
        fake = options.JudgeOptions(model=options.FakeJudge())
        rest = dict.fromkeys(["route", "host", "meter", "trace"])
        asyncio.run(judge.judge("?", {"task": "x"}, options=fake, **rest))
        print(sys.modules.keys() & {"httpx", "genai_prices", "certifi", "pathspec"})
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"question": " "}, "needs a question"),
        ({"question": ["Right?"]}, "needs a question"),
        ({"model": None}, "has no model. Set judge.model"),
        ({"shown": {}}, "shows the judge nothing"),
        ({"model": FakeJudge(score=lambda shown: 80)}, r"between 0 and 1 \(got 80\)"),
        ({"model": FakeJudge(score=lambda shown: None)}, r"between 0 and 1 \(got None\)"),
    ],
)
async def test_misuse_is_the_evals_mistake(grade, arguments, message):
    with pytest.raises(ReevalError, match=message) as caught:
        await grade(**arguments)
    assert caught.value.code is Code.MISUSE
