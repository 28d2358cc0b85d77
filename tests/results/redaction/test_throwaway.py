import json
import random
import string

import pytest

from pytest_reeval.results.redaction import REDACTED, Redactor

COMPOSE = """\
services:
  db:
    image: postgres:16
    environment:
      POSTGRES_PASSWORD: postgres
      DATABASE_URL: postgres://postgres:postgres@db/shop
"""
NEIGHBOURS = {"DB_USER": "bookshop", "TEMPORAL_ADDRESS": "db:7233", "ALIAS": "wombat-lantern"}


@pytest.mark.parametrize(
    "value",
    """
    postgres password changeme development minioadmin PASSWORD mysecretpassword postgres123 12345678
    change-me-in-production <your-api-key-here> xxxxxxxxxxxx admin123! bookshop bookshop_dev
    temporal somewordpress /run/secrets/db-password wJalrXUtnFEMI/K7MDENG/bPxRfiCYEXAMPLEKEY
    """.split(),  # noqa: SIM905
)
def test_a_throwaway_is_left_wherever_it_stands(value):
    text = f"image: {value}:16\nDB_PASSWORD={value}\nurl: db://app:{value}@db"
    assert Redactor({"DB_PASSWORD": value, **NEIGHBOURS}).text(text) == text


@pytest.mark.parametrize(
    "value",
    """
    hunter22 Summer2024! correct-horse-battery-staple postgres-8fK2x admin7391 password1974 48151623
    kqzvxwpmjh bookshop-wombat wombat-lantern ohquaejiphaesoox пароль-password !@#$%^&*
    """.split(),  # noqa: SIM905
)
def test_a_weak_secret_is_still_a_secret(value):
    assert Redactor({"DB_PASSWORD": value, **NEIGHBOURS}).text(f"got {value}") == f"got {REDACTED}"


def test_no_generated_secret_is_taken_for_a_throwaway():
    rng = random.Random(0)
    for alphabet in (string.digits, "0123456789abcdef", string.ascii_letters + string.digits):
        for size in (12, 16, 32):
            values = {f"KEY_{n}": "".join(rng.choices(alphabet, k=size)) for n in range(20)}
            assert set(Redactor(values).text(" ~ ".join(values.values())).split(" ~ ")) == {
                REDACTED
            }


def test_another_word_is_masked_only_where_it_stands_as_a_password():
    redact = Redactor({"DB_PASSWORD": "swordfish"}).text
    assert redact("import swordfish") == "import swordfish"
    assert redact("export DB_PASSWORD='swordfish'") == f"export DB_PASSWORD='{REDACTED}'"
    assert redact(str({"DB_PASSWORD": "swordfish"})) == str({"DB_PASSWORD": REDACTED})
    assert redact("db://app:swordfish@db") == f"db://app:{REDACTED}@db"


@pytest.mark.parametrize(
    ("value", "is_masked"),
    [("postgres", False), ("test", False), ("swordfish", True), ("my-test-password", True)],
)
def test_a_declared_secret_is_masked_unless_it_is_one_common_word(value, is_masked):
    masked = Redactor({"DB_PASSWORD": value}, ["DB_PASSWORD"]).text(value)
    assert masked == (REDACTED if is_masked else value)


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
