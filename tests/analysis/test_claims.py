import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval.analysis.claims import MAX_CLAIMS, supported
from pytest_reeval.analysis.digest import Digest, DigestEntry

from ..seeded import seeded

DIGEST = Digest(
    run="r",
    facts=[
        DigestEntry(id="F1", about="a", text="11 of 1,200 attempts passed (1%)"),
        DigestEntry(id="F2", about="a", text="house helped: +60 points"),
    ],
    evidence=[
        DigestEntry(id="E1", about="a, error", text='greet.js lacks\n    "Ahoy"', attempt="a[1]"),
        DigestEntry(id="E2", about="a, final message", text="Done."),
    ],
    truncated=False,
)
RATE, LACKS = ("F1", "11 of 1,200 attempts"), ("E1", 'greet.js lacks "Ahoy"')


def claim(text, *cites, kind="cause"):
    return {"kind": kind, "text": text, "cites": [{"id": id, "quote": q} for id, q in cites]}


@pytest.mark.parametrize(
    "said",
    [
        claim("Only 11 of 1200 passed, or 1% (F1).", RATE),
        claim('The file lacks "Ahoy."', LACKS),
        claim("The skill helped, by 60 points.", ("F2", "house helped")),
        claim("It claimed success.", ("E2", "Done.")),
    ],
)
def test_a_claim_that_holds_is_kept(said):
    assert [kept.text for kept in supported([said], DIGEST)] == [said["text"]]


@pytest.mark.parametrize(
    "said",
    [
        pytest.param(claim("It failed."), id="cites nothing"),
        pytest.param(claim("It failed.", ("F9", RATE[1])), id="cites what does not exist"),
        pytest.param(claim("It failed.", RATE, ("E9", "whatever it is")), id="one of two is bad"),
        pytest.param(claim("It failed.", ("E1", RATE[1])), id="quotes another entry"),
        pytest.param(claim("It failed.", ("E1", "greet.js has Ahoy")), id="misquotes"),
        pytest.param(claim("It failed.", ("F1", "200 attempts passed")), id="cuts a number"),
        pytest.param(claim("It failed.", ("F1", "of")), id="quotes next to nothing"),
        pytest.param(claim("Only 12 passed.", RATE), id="another number"),
        pytest.param(claim("It gained 60 points.", RATE), id="a number of an uncited entry"),
        pytest.param(claim('It lacks "Hello".', LACKS), id="misquotes in its text"),
        pytest.param(claim("It made it worse.", ("F2", "house helped")), id="another verdict"),
        pytest.param(claim(" ", RATE), id="empty"),
        pytest.param(claim("word " * 100, RATE), id="too long"),
        pytest.param(claim("It failed.", RATE, kind="opinion"), id="unknown kind"),
        pytest.param("It failed.", id="not an object"),
    ],
)
def test_a_claim_that_does_not_is_dropped_alone(said):
    assert [kept.text for kept in supported([said, claim("Fine.", RATE)], DIGEST)] == ["Fine."]


def test_a_claim_can_be_stored_and_printed():
    kept = supported([claim("Odd \ud800 \x1b[m.", RATE)], DIGEST)

    assert ["\\ud800 \\x1b" in each.text for each in kept] == [True]


def test_claims_are_few_in_order_and_lead_to_their_attempt():
    said = [claim("Why.", LACKS), claim("What.", RATE, kind="summary")] * MAX_CLAIMS

    kept = supported(said, DIGEST)

    assert (len(kept), kept[0].text, kept[-1].cites[0].attempt) == (MAX_CLAIMS, "What.", "a[1]")


@seeded()
@given(st.text(), st.integers(0, 30), st.integers(8, 30), st.text(max_size=2))
def test_whatever_is_kept_quotes_its_entry(text, start, length, extra):
    whole = str(DIGEST.facts[0])
    said = [claim(each, ("F1", whole[start : start + length] + extra)) for each in (text, "So.")]

    assert all(kept.cites[0].quote in whole for kept in supported(said, DIGEST))
