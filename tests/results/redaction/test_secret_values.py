"""Where each kind of value is masked: in output, for the judge, and in a sandbox's files."""

import base64
import json
from dataclasses import replace

import pytest

from pytest_reeval.common.host import Host
from pytest_reeval.results.redaction import REDACTED, Redactor
from pytest_reeval.results.redaction.throwaway import COMMON_WORDS
from pytest_reeval.sandbox.known_secrets import KnownSecrets

NEIGHBOURS = {"DB_USER": "bookshop", "DB_HOST": "db.acmecorp.com"}
WORDS = ["marigold", "bookshop", "bookshop_dev", "SuperSecret", "48151623"]
OTHERS = """
    AcmeCorp123! hunter22 Summer2024! correct-horse-battery-staple postgres-8fK2x admin123 Test123!
    password1974 kqzvxwpmjh пароль-password !@#$%^&* postgres1 tobevikunasp
""".split()  # noqa: SIM905
AS_A_PASSWORD = [
    "@@",
    "@@\n",
    "export SMTP_PASSWORD='@@'",
    "a=1\r\nSMTP_PASSWORD=@@\r\n",
    "  POSTGRES_PASSWORD: @@",
    '{"password": "@@"}',
    r"{\"apiKey\":\"@@\"}",
    'os.getenv("SMTP_PASSWORD", "@@")',
    'password: str = "@@"',
    "${SMTP_PASSWORD:-@@}",
    "<password>@@</password>",
    '<add key="Password" value="@@"/>',
    "- name: SMTP_PASSWORD\n  value: @@",
    "Server=db;Pwd=@@;Port=1",
    "machine db login me password @@",
    "db:5432:*:me:@@",
    "smtp://me:@@@db/x",
    "redis://:@@@db",
    "curl -u me:@@ db",
    "mysql -p@@ db",
    "Authorization: Bearer @@",
    "CREATE USER me IDENTIFIED BY '@@';",
]
AS_A_NAME = [
    "import @@",
    "@@ = []; print(len(@@))",
    "image: @@:16",
    'name = "@@"',
    "password = @@.read()",
    "token = @@_token",
    "get_token(@@)",
    "uvicorn main:@@",
]


def in_work(variables, text, declared=()):
    """Whether it is changed for the judge, and in a file."""
    host = Host(root=None, variables=variables, say=None, once=None)
    secrets = KnownSecrets.of(replace(host, declared=frozenset(declared)))
    judged = Redactor(variables, declared).of_work.text(text)
    return judged != text, secrets.masked(text.encode()) != text.encode()


@pytest.mark.parametrize("value", WORDS + OTHERS)
def test_what_could_be_a_password_is_never_printed(value):
    for name in ("SMTP_PASSWORD", "STORAGE_KEY"):
        assert Redactor({name: value, **NEIGHBOURS}).text(f"got {value}") == f"got {REDACTED}"


@pytest.mark.parametrize("value", OTHERS)
def test_what_reads_like_no_name_is_masked_anywhere_in_work(value):
    assert in_work({"SMTP_PASSWORD": value, **NEIGHBOURS}, f"f({value})") == (True, True)


@pytest.mark.parametrize("value", WORDS)
def test_a_word_is_masked_in_work_only_where_it_stands_as_a_password(value):
    variables = {"SMTP_PASSWORD": value, **NEIGHBOURS}
    found = {t: in_work(variables, t.replace("@@", value)) for t in AS_A_PASSWORD + AS_A_NAME}

    assert found == {text: (text in AS_A_PASSWORD,) * 2 for text in found}
    assert in_work(variables, base64.b64encode(f"me:{value}".encode()).decode()) == (True, True)


@pytest.mark.parametrize(
    "value", ["shopping_cart", "cartItems", "app.cart.v2", "shop:cart:items", "uploads/2024/a.csv"]
)
def test_a_key_that_is_a_name_is_masked_in_work_only_where_its_variable_is_set(value):
    variables = {"STORAGE_KEY": value}
    code = ['STORAGE_KEY = "@@"', 'getenv("STORAGE_KEY", "@@")', "f(STORAGE_KEY='@@')", *AS_A_NAME]

    assert in_work(variables, "\n".join(code).replace("@@", value)) == (False, False)
    assert in_work(variables, f"a=1\nexport STORAGE_KEY={value}\n") == (True, True)


@pytest.mark.parametrize("value", ["postgres", "postgres16"])
def test_an_image_keeps_its_name_in_work(value):
    for declared in ((), ["DB_PASSWORD"]):
        assert in_work({"DB_PASSWORD": value}, "image: postgres:16", declared) == (False, False)


@pytest.mark.parametrize("value", ["oracle", "postgres", "test", "swordfish", "my-test-password"])
def test_a_declared_secret_is_masked_whatever_its_value(value):
    redact = Redactor({"PW": value}, ["PW"]).text
    login = base64.b64encode(f"me:{value}:".encode()).decode()

    for text in ("got @@.", "mysql -p@@", r"a\n@@", "a%3D@@", "\x1b[1m@@\x1b[0m"):
        assert redact(text.replace("@@", value)) == text.replace("@@", REDACTED)
    assert in_work({"PW": value}, f"PW={value}", ["PW"]) == (True, True)
    assert len(value) < 6 or REDACTED in redact(login)


def test_a_declared_secret_of_three_characters_is_masked_where_it_stands_as_one():
    assert Redactor({"CVV": "737"}, ["CVV"]).text("737 ms, CVV=737") == f"737 ms, CVV={REDACTED}"


@pytest.mark.parametrize(
    ("url", "password"),
    [
        ("postgres://app:Kq7vX92mZpL0@db/app", "Kq7vX92mZpL0"),
        ("redis://:Kq7%2FvX9%402mZ@db", "Kq7/vX9@2mZ"),
        ("amqp://a@db,amqp://app:Kq7v@X92mZpL0@db", "Kq7v@X92mZpL0"),
    ],
)
def test_the_password_in_a_variables_url_is_a_secret(url, password):
    redact = Redactor({"DATABASE_URL": url}).text

    assert redact(f"got {password}") == f"got {REDACTED}"
    assert f":{REDACTED}@db" in redact(url)
    assert in_work({"DATABASE_URL": url}, url) == (True, True)


@pytest.mark.parametrize("login", ["bookshop:bookshop", "a:postgres", "a:${SMTP_PASSWORD}"])
def test_a_url_with_a_default_password_is_left(login):
    url = f"db://{login}@db/bookshop"
    assert Redactor({"DATABASE_URL": url}).text(url) == url


def test_a_declared_word_of_our_own_formats_leaves_the_record_whole(project):
    names = {f"WORD_{n}": word for n, word in enumerate(sorted(COMMON_WORDS))}
    project.write(".env", "".join(f"{name}={word}\n" for name, word in names.items()))
    project.evals(f"""
        @pytest.mark.reeval(env={{name: secret(expose=True) for name in {list(names)}}})
        async def test_a(c):
            await c.send("Use oracle.")
            assert await c.has_file("greet.txt")
            assert await c.judge("Is it polite?")
    """)

    result = project.run()

    assert (result.code, result.attempt["outcome"]) == (0, "pass")
    assert "oracle" not in json.dumps(result.record)
    assert project.run("--reeval-regrade", "latest").attempt["outcome"] == "pass"
