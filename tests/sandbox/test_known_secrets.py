import base64
import io
import json
import random
from dataclasses import replace
from urllib.parse import quote, urlsplit

import pytest
import yaml

from pytest_reeval.sandbox import known_secrets
from pytest_reeval.sandbox.known_secrets import KnownSecrets

KEY = 'r4nd0m/Zq"8+Lw2Xv7Tb1Ky6Hs3Jd9Fg5Mc0Pe'


def test_a_value_is_found_wherever_it_lies(monkeypatch):
    monkeypatch.setattr(known_secrets, "_CHUNK_BYTES", 128)
    chance = random.Random(1)
    for _ in range(2000):
        value = chance.randbytes(40).hex()[: chance.randint(8, 80)]
        secrets = KnownSecrets([value, KEY])
        before, after = b"." * chance.randrange(300), b"." * chance.randrange(9)

        assert secrets.are_in(io.BytesIO(before + value.encode() + after))
        assert not secrets.are_in(io.BytesIO(before + value[:-1].encode() + after))


@pytest.mark.parametrize(
    "spelled",
    [
        json.dumps(KEY).encode(),
        quote(KEY, safe="").encode(),
        KEY.encode("utf-16"),
        KEY.encode("utf-16-be"),
        *(base64.b64encode(f"{user}:{KEY}".encode()) for user in ("a", "ab", "abc")),
    ],
)
def test_it_is_masked_as_config_files_spell_it(spelled):
    secrets = KnownSecrets([KEY])

    assert secrets.are_in(io.BytesIO(spelled))
    assert not secrets.are_in(io.BytesIO(secrets.masked(spelled)))


def test_a_binary_file_keeps_its_length_and_a_short_value_is_a_whole_word():
    secrets = KnownSecrets([KEY, "x7q2"])

    assert secrets.masked(b"\0" + KEY.encode()) == b"\0" + b"*" * len(KEY)
    assert secrets.masked(b"pin=x7q2 ax7q2b") == b"pin=REDACTED ax7q2b"


def test_neither_a_throwaway_nor_a_shape_nor_an_exposed_value_is_touched(host):
    variables = {"POSTGRES_PASSWORD": "postgres", "API_KEY": KEY}
    host = replace(host, variables=variables, exposed=frozenset({"API_KEY"}))
    text = f"postgres {KEY} ghp_{'a1' * 18}".encode()

    assert KnownSecrets.of(host).masked(text) == text


@pytest.mark.parametrize("width", [4, 60, 64, 76])
@pytest.mark.parametrize("line_end", [b"\n", b"\r\n", b"\n    "])
def test_wrapped_base64_is_masked_and_still_decodes(width, line_end):
    for key in (KEY, KEY[:12]):
        secrets = KnownSecrets([key])
        for skip in range(60):
            text = base64.b64encode(b"." * skip + key.encode() + b"...")
            wrapped = line_end.join(text[at : at + width] for at in range(0, len(text), width))

            decoded = base64.b64decode(secrets.masked(wrapped))

            assert secrets.are_in(io.BytesIO(wrapped))
            assert (len(decoded), decoded[:skip]) == (skip + len(key) + 3, b"." * skip)
            assert key[2:8].encode() not in decoded


def test_a_key_of_several_lines_is_found_indented_and_with_crlf():
    secrets = KnownSecrets([f"{KEY}\n{KEY[::-1]}"])

    assert secrets.masked(f"k: |\r\n  {KEY}\r\n  {KEY[::-1]}".encode()) == b"k: |\r\n  REDACTED"


def test_a_masked_file_is_still_well_formed():
    text = b"password: Kq7vX92mZpL0\npin: 48151623\nurl: db://app:Kq7vX92mZpL0@db/app"

    read = yaml.safe_load(KnownSecrets(["Kq7vX92mZpL0", "48151623"]).masked(text))

    assert (read["password"], read["pin"]) == ("REDACTED", 99999999)
    assert urlsplit(read["url"]).hostname == "db"


def test_the_password_of_an_exposed_url_is_exposed(host):
    url = "db://app:Kq7vX92mZpL0@db/app"
    host = replace(host, variables={"DATABASE_URL": url}, declared=frozenset({"DATABASE_URL"}))

    assert KnownSecrets.of(host).masked(url.encode()) == b"REDACTED"
    exposing = replace(host, exposed=host.declared)
    assert KnownSecrets.of(exposing).masked(url.encode()) == url.encode()
