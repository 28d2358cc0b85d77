import json
import random
import string

import pytest

from pytest_reeval.results.redaction import REDACTED, Redactor
from pytest_reeval.results.redaction.throwaway import is_default, words_of

COMPOSE = """\
services:
  db:
    image: postgres:16
    environment:
      POSTGRES_PASSWORD: postgres
      DATABASE_URL: postgres://postgres:postgres@db/shop
"""


@pytest.mark.parametrize(
    "value",
    """
    postgres password changeme development minioadmin PASSWORD change-me-in-production test-key
    <your-api-key-here> xxxxxxxxxxxx sk-dummy-key db_password /run/secrets/db-password
    wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY
    """.split(),  # noqa: SIM905
)
def test_a_default_is_left_wherever_it_stands(value):
    text = f"image: {value}:16\nDB_PASSWORD={value}\n"
    assert Redactor({"DB_PASSWORD": value}).text(text) == text


def test_a_generated_secret_is_no_default_and_no_name():
    rng = random.Random(0)
    for alphabet in (string.digits, "0123456789abcdef", string.ascii_letters + string.digits):
        for size in (16, 20, 32):
            values = ["".join(rng.choices(alphabet, k=size)) for _ in range(500)]
            assert not any(map(is_default, values))
            assert not any(map(words_of, values))


def test_the_keys_that_manuals_print_stay():
    text = f"GITHUB_TOKEN=ghp_{'x' * 36}\nAWS_ACCESS_KEY_ID=AKIAIOSFODNN7EXAMPLE\n"
    assert Redactor({}).text(text) == text


def test_the_judge_the_patch_and_a_regrade_have_the_work_as_it_is(project):
    key = "Zq8vN2mK7xP4wR9t"
    project.write(".env", f"POSTGRES_PASSWORD=postgres\nSTRIPE_KEY={key}\n")
    project.evals(f"""
        @pytest.mark.reeval(harness=fake_harness(files={{"compose.yaml": {COMPOSE!r}}}))
        async def test_a(c):
            await c.send("Add a database.")
            await c.judge("Is postgres pinned, and {key} unused?")
            assert (await c.exec("grep postgres:16 compose.yaml")).exit_code == 0
    """)
    result = project.run()
    folder = project.folder(result, result.attempt)
    (asked,) = json.loads((folder / "judge-input.json").read_bytes())
    assert asked["question"] == f"Is postgres pinned, and {REDACTED} unused?"
    for shown in (json.dumps(asked["state"]), (folder / "diff.patch").read_text()):
        assert "image: postgres:16" in shown
        assert REDACTED not in shown
    assert project.run("--reeval-regrade", result.record["runId"]).attempt["outcome"] == "pass"
