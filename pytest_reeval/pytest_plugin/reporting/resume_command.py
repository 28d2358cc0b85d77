"""What of pytest's own command line a resume must be given again. No record keeps it."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence

from pytest_reeval.common.secret_names import looks_secret
from pytest_reeval.pytest_plugin import options

_GIVEN_AGAIN = ("--reeval-config", "--reeval-base-url", "--reeval-allow-unsandboxed")

_WOULD_STOP_IT = {
    *("-x", "--exitfirst", "--maxfail", "--lf", "--last-failed"),
    *("--sw", "--stepwise", "--sw-skip", "--stepwise-skip"),
}
"""A resume reports the run's earlier failures again, and must collect all of the run."""

_IN_A_VALUE = re.compile(r"(?<=://)[^/@]+(?=@)|(?<=\?)\S*=\S*|(?<=//env:)(?:(?!//).)+")
"""The password or the query of an address, and a variable in the spec of an xdist worker."""

HIDDEN = "..."


def to_give_again(typed: Sequence[str], mask: Callable[[str], str]) -> Iterator[str]:
    """Paths, and the options of pytest and of conftests. The record has the rest of ours."""
    words, follows_a_secret = list(reversed(typed)), False
    while words:
        word = words.pop()
        name, equals, _ = word.partition("=")
        is_ours = name.startswith("--reeval-") and name not in _GIVEN_AGAIN
        if is_ours or name in _WOULD_STOP_IT:
            has_value = name == "--maxfail" or options.takes_a_value(name)
            if has_value and not equals and words and not words[-1].startswith("-"):
                words.pop()
            continue
        if re.fullmatch(r"-[qvslx]+", word):
            word = word.replace("x", "")
        is_secret = name.startswith("--") and looks_secret(name)
        if follows_a_secret and not word.startswith("-"):
            word = HIDDEN
        elif is_secret and equals:
            word = f"{name}={HIDDEN}"
        follows_a_secret = is_secret and not equals
        yield mask(_IN_A_VALUE.sub(HIDDEN, word))
