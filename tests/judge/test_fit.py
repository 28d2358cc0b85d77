import random

import pytest

from pytest_reeval.judge.fit import fit
from pytest_reeval.judge.prompt import size_of


def part(name, lines):
    return f"diff --git a/{name} b/{name}\n" + "".join(f"+line {n}\n" for n in range(lines))


def test_what_fits_is_left_alone():
    shown = {"task": "Add.", "diff": part("a", 5000)}
    assert fit(shown, size_of(shown)) == shown


def test_only_the_large_file_is_cut():
    diff = part("a.py", 3000) + part("big.log", 120_000) + "[x: a marker]\n" + part("z.py", 9)

    fitted = fit({"task": "Add.", "diff": diff}, 1_000_000)

    before, _, after = fitted["diff"].partition("[too large to show whole: 1,4")
    assert before.startswith(part("a.py", 3000) + part("big.log", 10))
    assert after.endswith("+line 119999\n[x: a marker]\n" + part("z.py", 9))
    assert size_of(fitted) < 60_000


@pytest.mark.parametrize("seed", range(12))
def test_any_evidence_comes_to_fit_and_says_what_it_lacks(seed):
    pick = random.Random(seed)

    def many():
        count = pick.choice([1, 30, 3000])
        return [(n, "x" * pick.randrange(300_000 // count)) for n in range(count)]

    shown = {
        "output": pick.choice([dict(many()), "o" * 200_000]),
        "transcript": [{"type": "tool", "input": {"a": [text]}, "ok": True} for _, text in many()],
        "files": [f"added {n}" for n, _ in many()],
        "diff": "".join(part(n, len(text) // 10) for n, text in many()),
        "contents": {str(n): text for n, text in many()},
    }
    limit = pick.choice([8_000, 30_000, 100_000])

    fitted = fit(shown, limit)

    assert size_of(fitted) <= limit
    assert fitted.keys() == shown.keys()
    assert all("left out" in str(fitted[key]) for key in shown if fitted[key] != shown[key])
