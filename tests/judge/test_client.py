import asyncio
import ipaddress
import socket
import ssl
import threading
from datetime import UTC, datetime, timedelta

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.judge import client
from pytest_reeval.models.meter import Meter
from pytest_reeval.models.transport import MAX_RETRIES

GOOD = {"reason": "It adds.", "score": 0.9}
TRIES = MAX_RETRIES + 1


async def failure(call, code=Code.JUDGE_FAILED):
    with pytest.raises(ReevalError) as caught:
        await call
    assert caught.value.code is code
    return caught.value.message


@pytest.mark.parametrize(
    ("model", "text", "stop", "problem"),
    [
        ("openai/m", "", None, "is empty"),
        ("openai/m", "Yes, surely", None, "is not JSON"),
        ("openai/m", {"reason": "x", "score": 85}, None, "has no valid score"),
        ("openai/m", GOOD, "length", "was cut off or refused (length)"),
        ("openai/m", GOOD, "content_filter", "was cut off or refused (content_filter)"),
        ("anthropic/m", GOOD, "max_tokens", "was cut off or refused (max_tokens)"),
        ("anthropic/m", GOOD, "refusal", "was cut off or refused (refusal)"),
        ("google/m", GOOD, "MAX_TOKENS", "was cut off or refused (MAX_TOKENS)"),
        ("typesafe-ai/m", {"score": 1.5}, None, "has no valid score"),
    ],
)
async def test_an_unusable_reply_is_retried_then_an_error(
    provider, meter, grade, model, text, stop, problem
):
    provider.says(text, stop)
    message = await failure(grade(model=model))
    assert message.startswith(
        f'no answer to "Is it right?" after 4 tries: the reply of m {problem}'
    )
    assert len(provider.requests) == len(meter.calls) == TRIES


@pytest.mark.parametrize(
    ("model", "body", "told"),
    [
        ("openai/m", {"choices": [{"message": {"refusal": "I won't."}}]}, "is a refusal: "),
        ("openai/m", {"choices": [{"message": {"content": "Maybe so"}}]}, "Maybe so"),
        ("google/m", {"promptFeedback": {"blockReason": "SAFETY"}}, "SAFETY"),
        ("openai/m", {"error": {"message": "Upstream is down"}}, "Upstream is down"),
        ("openai/m", b"<html>\x1b[2J\nSign in \xff</html>", "Sign in"),
        ("openai/m", '{"x": "\x9b2J"}'.encode(), "2J"),
        ("openai/m", b"", "ended its reply early"),
        ("openai/m", {"choices": "y" * 50_000}, "more characters]"),
    ],
)
async def test_the_error_keeps_the_raw_reply_on_one_line(provider, grade, model, body, told):
    provider.sends(200, body)
    message = await failure(grade(model=model))
    assert told in message
    assert message.isprintable()
    assert len(message) < 2200


async def test_retries_overcome_passing_faults(provider, meter, grade):
    provider.sends(529).sends(200, b'{"choices": [', {"content-length": "99"}).says("Hm").says(GOOD)
    answer = await grade()
    assert (answer.score, answer.retries, len(meter.calls)) == (0.9, 3, 4)


async def test_a_rate_limit_is_waited_out_however_many_tries_that_takes(provider, meter, grade):
    for _ in range(2 * TRIES):
        provider.sends(429, headers={"Retry-After": "0.01"})
    provider.says(GOOD)

    assert (await grade()).retries == 2 * TRIES
    assert meter.seconds_lost >= 0.02 * TRIES


async def test_a_provider_that_is_down_is_named(grade, meter):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        message = await failure(grade(base_url=f"http://127.0.0.1:{closed.getsockname()[1]}"))
    assert "after 4 tries: the provider of gpt-5 did not answer" in message
    assert [call.cost_usd for call in meter.calls] == [0] * TRIES


async def test_a_silent_provider_is_waited_for_once(grade, meter, monkeypatch):
    monkeypatch.setattr(client, "REPLY_TIMEOUT_SECONDS", 0.05)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        message = await failure(grade(base_url=f"http://127.0.0.1:{silent.getsockname()[1]}"))
    assert "did not answer" in message
    assert len(meter.calls) == 1


@pytest.mark.parametrize(
    ("model", "status", "text", "variable"),
    [
        ("anthropic/m", 401, "invalid x-api-key", "ANTHROPIC_API_KEY"),
        ("google/m", 400, "API key not valid. Please pass a valid API key.", "GEMINI_API_KEY"),
        ("typesafe-ai/m", 401, "Unauthorized", "TYPESAFE_AI_API_KEY"),
    ],
)
async def test_a_rejected_key_fails_at_once(provider, host, grade, model, status, text, variable):
    host.variables[variable] = "wrong"
    provider.sends(status, {"error": {"message": text}})
    assert variable in await failure(grade(model=model), Code.KEY_REJECTED)
    assert len(provider.requests) == 1


@pytest.mark.parametrize("status", [307, 400, 404])
async def test_a_refused_request_is_not_sent_again(provider, grade, status):
    provider.sends(status, {"error": {"message": "No such model"}}, {"location": "/elsewhere"})
    assert f"HTTP {status}: No such model" in await failure(grade())
    assert len(provider.requests) == 1


@pytest.mark.parametrize(
    ("status", "text"),
    [
        (400, "prompt is too long: 250000 tokens > 200000 maximum"),
        (400, "This model's maximum context length is 128000 tokens."),
        (400, "The input token count (9) exceeds the maximum number of tokens allowed (8)."),
        (413, ""),
    ],
)
async def test_what_the_model_finds_too_large_gets_the_breakdown(provider, grade, status, text):
    provider.sends(status, {"error": {"message": text}})
    message = await failure(grade(), Code.LIMIT_EXCEEDED)
    assert text in message
    assert "output 5 characters, task 4 characters" in message


async def test_each_try_is_paid_for_from_the_budget(provider, grade, budget):
    provider.says("Hm")
    budget.requests_left = 2
    await failure(grade(meter=Meter(budget)), Code.BUDGET_SPENT)
    assert [tokens for tokens, _ in budget.settled] == [1100, 1100]
    assert len(provider.requests) == 2


async def test_a_call_cancelled_after_it_was_sent_is_charged(provider, grade, budget):
    arrived, release = threading.Event(), threading.Event()
    provider.says(lambda request: arrived.set() or str(release.wait()))
    call = asyncio.create_task(grade(meter=Meter(budget)))
    await asyncio.to_thread(arrived.wait, 60)
    await asyncio.sleep(0.01)

    call.cancel()
    with pytest.raises(asyncio.CancelledError):
        await call
    release.set()

    assert budget.settled[0][0] > 8192


async def test_the_hosts_proxy_is_used(provider, host, grade):
    provider.says(GOOD)
    host.variables["HTTP_PROXY"] = provider.url
    await grade(base_url="http://model.invalid")
    assert provider.requests[0].path == "http://model.invalid/v1/chat/completions"


@pytest.fixture
def certificate(tmp_path):
    """A file with a self-signed certificate for 127.0.0.1, and its key."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name.from_rfc4514_string("CN=test")
    now, day = datetime.now(UTC), timedelta(days=1)
    address = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
    builder = x509.CertificateBuilder(name, name, key.public_key(), 1, now - day, now + day)
    signed = builder.add_extension(address, critical=False).sign(key, hashes.SHA256())
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    private = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
    path = tmp_path / "certificate.pem"
    path.write_bytes(signed.public_bytes(pem) + private)
    return path


async def test_a_private_authority_is_trusted_only_when_the_host_does(
    provider, host, grade, certificate
):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate)
    accept = provider.get_request
    provider.get_request = lambda: (tls.wrap_socket(accept()[0], server_side=True), None)
    provider.says(GOOD)
    url = provider.url.replace("http", "https")

    assert "its certificate is not trusted" in await failure(grade(base_url=url))
    host.variables["SSL_CERT_FILE"] = str(certificate)
    assert (await grade(base_url=url)).score == 0.9
