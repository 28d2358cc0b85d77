import shlex

import pytest

from pytest_reeval.pytest_plugin.reporting.resume_command import arguments_for_resume


@pytest.mark.parametrize(
    ("typed", "again"),
    [
        ("evals -n 2 --reeval-budget-usd 1 --reeval-tag=a --reeval-force b", "evals -n 2 b"),
        ("--reeval-resume --reeval-allow-unsandboxed", "--reeval-allow-unsandboxed"),
        ("--reeval-resume 2027 --reeval-config a.yaml", "--reeval-config a.yaml"),
        ("-x -xq --lf --maxfail 3 --maxfail=3 -k x", "-q -k x"),
        ("--reeval-base-url=http://localhost:1/v1", "--reeval-base-url=http://localhost:1/v1"),
        (
            "--reeval-base-url https://a:b@host/v1?key=c",
            "--reeval-base-url https://...@host/v1?...",
        ),
        ("--api-token abc --db-password=abc a", "--api-token ... --db-password=... a"),
        ("--tx ssh=host//env:A=b/c//chdir=d", "--tx ssh=host//env:...//chdir=d"),
        ("--own=known", "--own=masked"),
    ],
)
def test_only_what_a_resume_needs_is_printed_and_no_secret(typed, again):
    found = arguments_for_resume(shlex.split(typed), lambda text: text.replace("known", "masked"))

    assert list(found) == shlex.split(again)
