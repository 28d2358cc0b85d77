import h11
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval import (
    claude_code,
    command_harness,
    company_gateway,
    direct,
    model_harness,
    openrouter,
    secret,
    vercel,
)
from pytest_reeval.common.errors import ReevalError
from pytest_reeval.judge.options import JudgeOptions
from pytest_reeval.judge.questions import AnalysisOptions, Question, QuestionOptions
from pytest_reeval.models.keys import authorized
from pytest_reeval.plan.fingerprints.fingerprint import digest
from pytest_reeval.plan.options import EvalOptions
from pytest_reeval.plan.overrides import overridden
from pytest_reeval.plan.project import Flags
from pytest_reeval.spec.models import secret_variables

from ..seeded import seeded

VALUE = "s3cr3t-value"
A, B = "http://a.test", "http://b.test"
CREDENTIALS = {"key": "A_KEY", "headers": {"X-Badge": VALUE}}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"headers": {"X-A": f"{VALUE}\r\nX-B: 1"}}, "has a line break .* at position 13"),
        ({"headers": {"X-A": f"{VALUE}\x00"}}, "must have no NUL"),
        ({"headers": {"X-A": f"{VALUE}\x1b[2J"}}, "a control character"),
        ({"headers": {"X-A": VALUE * 2000}}, "longer than 16,384"),
        ({"headers": {"X-A": [VALUE]}}, "must be text or a secret"),
        ({"headers": {f"X-A: {VALUE}": "1"}}, "invalid name in entry 1"),
        ({"headers": {"X-A": "1", "X-B\n": VALUE}}, "invalid name in entry 2"),
        ({"headers": {"": VALUE}}, "invalid name"),
        ({"headers": {"X-É": VALUE}}, "invalid name"),
        ({"headers": {"X-A": VALUE, "x-a": VALUE}}, "sets x-a twice"),
        ({"headers": {"Host": VALUE}}, "the connection sets"),
        ({"headers": {"Transfer-Encoding": VALUE}}, "the connection sets"),
        ({"headers": f"X-A: {VALUE}"}, "must map each header"),
        ({"headers": {"X-A": secret()}}, "a secret with a name"),
        ({"headers": {"X-A": secret("T", expose=True)}}, "no hosts, expose or to"),
        ({"key": VALUE}, "must name a variable"),
        ({"key": VALUE.replace("-", "_")}, "must name a variable"),
        ({"key": secret("T", hosts="a.test")}, "no hosts, expose or to"),
    ],
)
def test_a_bad_key_or_header_is_refused_and_not_shown(options, message):
    for declare in (lambda **more: claude_code("m", **more), JudgeOptions, openrouter):
        with pytest.raises(ReevalError, match=message) as caught:
            declare(**options)
        assert "s3cr3t" not in str(caught.value)


@seeded()
@given(st.text(max_size=8), st.text(max_size=20), st.booleans())
def test_a_header_is_refused_or_sent_as_exactly_one(name, value, is_secret):
    try:
        headers = {f"x{name}": secret("V") if is_secret else value}
        (route,) = claude_code("m", base_url=A, headers=headers).routes([direct()])
        sent = authorized([(b"Host", b"a")], route, {"V": value})
    except ReevalError:
        return
    head = h11.Connection(h11.CLIENT).send(h11.Request(method="GET", target="/", headers=sent))
    assert head.count(b"\n") == head.count(b"\r") == len(sent) + 2 <= 4


def test_a_header_needs_a_model_to_be_sent_to():
    with pytest.raises(ReevalError, match="has headers but no model"):
        command_harness("agent", headers={"X-A": "1"})


def test_no_repr_has_a_headers_value():
    harness = claude_code("m", gateway=company_gateway(A, **CREDENTIALS), **CREDENTIALS)
    shown = f"{harness!r} {harness.routes([])!r}"
    assert "X-Badge" in shown
    assert VALUE not in shown


def test_credentials_change_no_fingerprint():
    assert digest(claude_code("m", **CREDENTIALS)) == digest(claude_code("m"))
    assert digest(JudgeOptions(gateway=vercel(**CREDENTIALS))) == digest(
        JudgeOptions(gateway="vercel")
    )


def test_the_variables_that_are_named_are_secrets():
    gateway = company_gateway(A, key="CORP", headers={"A": "Bearer ${ONE}", "B": secret("TWO")})
    judge = JudgeOptions(model=claude_code("m", gateway=gateway, key="USUAL_API_KEY"))
    assert secret_variables(judge) == {"CORP", "ONE", "TWO"}


@pytest.mark.parametrize(
    ("weaker", "stronger", "are_kept"),
    [
        ({"base_url": A}, {"threshold": 0.5}, True),
        ({"base_url": A}, {"model": "openai/m"}, True),
        ({"base_url": A}, {"base_url": B}, False),
        ({"base_url": A}, {"base_url": None}, False),
        ({"gateway": "vercel"}, {"gateway": "openrouter"}, False),
        ({}, {"model": "anthropic/other"}, True),
        ({}, {"model": "openai/m"}, False),
    ],
)
def test_a_judges_credentials_do_not_follow_it_elsewhere(weaker, stronger, are_kept):
    merged = JudgeOptions(**stronger).over(
        JudgeOptions(model="anthropic/m", **weaker, **CREDENTIALS)
    )
    assert (bool(merged.key), bool(merged.headers)) == (are_kept, are_kept)


def test_the_headers_of_levels_add_up():
    weaker = JudgeOptions(model="openai/m", headers={"A": "1", "B": "1"})
    assert JudgeOptions(headers={"b": "2"}).over(weaker).headers == {"A": "1", "b": "2"}


@pytest.mark.parametrize(
    ("own", "are_kept"),
    [
        ({}, True),
        ({"model": "openai/b"}, True),
        ({"base_url": B}, False),
        ({"model": "xai/m"}, False),
    ],
)
def test_a_question_takes_the_credentials_of_the_server_that_it_inherits(own, are_kept):
    judge = JudgeOptions(model="openai/m", base_url=A, **CREDENTIALS)
    question = Question("Why?", **own).resolved(QuestionOptions(), AnalysisOptions(), judge)
    assert (bool(question.key), bool(question.headers)) == (are_kept, are_kept)
    assert Question.model_validate(question.model_dump(mode="json")) == question


@pytest.mark.parametrize(
    ("own", "flags", "are_kept"),
    [
        ({}, Flags(base_url=B), True),
        ({"base_url": A}, Flags(base_url=B), False),
        ({"base_url": A}, Flags(model="xai/m"), True),
        ({}, Flags(model="xai/m"), False),
    ],
)
def test_a_flag_does_not_take_credentials_elsewhere(own, flags, are_kept):
    options = EvalOptions(harness=model_harness("openai/m", **own, **CREDENTIALS))
    (harness,) = overridden(options, flags).harness
    assert (bool(harness.key), bool(harness.headers)) == (are_kept, are_kept)
