import base64
import io
import json
import random
from dataclasses import replace
from urllib.parse import quote

import pytest

from pytest_reeval.sandbox import known_secrets
from pytest_reeval.sandbox.known_secrets import KnownSecrets

KEY = 'r4nd0m/Zq"8+Lw2Xv7Tb1Ky6Hs3Jd9Fg5Mc0Pe'


def test_a_value_is_found_wherever_it_lies(monkeypatch):
    monkeypatch.setattr(known_secrets, "_CHUNK", 128)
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
    assert secrets.masked(b"pin=x7q2 ax7q2b") == b"pin=[REDACTED] ax7q2b"


def test_neither_a_throwaway_nor_a_shape_nor_an_exposed_value_is_touched(host):
    variables = {"POSTGRES_PASSWORD": "postgres", "API_KEY": KEY}
    host = replace(host, variables=variables, exposed=frozenset({"API_KEY"}))
    text = f"postgres {KEY} ghp_{'a1' * 18}".encode()

    assert KnownSecrets.of(host).masked(text) == text
