"""Tells a password that protects nothing, such as `postgres` or `change-me`, from a secret.

Masking such a value would garble every text that uses the word, and so give the value away too.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

MAX_LENGTH = 80
"""No longer value is taken for a throwaway, which also bounds the search for its words."""

_PLACEHOLDERS = """
    access admin administrator api app application auth change changeit changeme client database
    db default demo dev develop development disabled docker dummy empty example fake false for
    guest here in insecure is jwt key local localhost me my needed no none not only pass
    passwd password placeholder please prod production pw replace required root sample sandbox
    secret set some staging super test testing this todo token true unsafe unused user username very
    your
"""
_PRODUCTS = """
    airflow cassandra clickhouse couchdb django elastic elasticsearch flask grafana influxdb
    keycloak laravel localstack mariadb minio minioadmin mongo mongodb mysql neo4j nextcloud ollama
    opensearch oracle pgadmin postgis postgres postgresql rabbitmq rails redis supabase superset
    wordpress
"""
COMMON_WORDS = frozenset((_PLACEHOLDERS + _PRODUCTS).split())
"""What default passwords, and the placeholders of a `.env.example`, are made of."""

_AWS_EXAMPLES = ("7EXAMPLE", "EXAMPLEKEY")
_FILLER = r"[-_. !<>]|x{3,}+|0{3,}+|1(?:2(?:3(?:4(?:5(?:6(?:7(?:8(?:90?)?)?)?)?)?)?)?)?+(?!\d)"
_LONG_WORD = re.compile(r"(?<![a-z0-9])[a-z]{4,}+(?![a-z0-9])")
_NAMES_SOMETHING = re.compile(r"(?:^|_|PG)(?:USER|USERNAME|DB|DATABASE|NAME|HOST)$")
# Syllables as English spells them. Letters drawn at random seldom are, and so stay a secret.
_ONSET = r"[b-df-hj-npr-tvwyz]|[bcfgps]l|[b-dfgpt]r|[cpstw]h|s[ckmnptw]|s[cpt]r|thr|qu"
_VOWEL = r"[aeiouy]|[aeo][aiouwy]|ee|i[aeo]|u[aei]"
_CODA = r"[bdfgk-npr-tx]|c[hkt]?|[lnr][cdgkmpst]|[fps]t|[st]h|ll|ss|mp|ght"
_ONE_WORD = re.compile(rf"(?=.{{,12}}$)(?:(?:{_ONSET})?(?:{_VOWEL})(?![aeiou])(?:{_CODA})?)+s?")


def public_words(variables: Mapping[str, str]) -> set[str]:
    """The words of the variables' names, and of the users, databases and hosts that they name."""
    named = (value for name, value in variables.items() if _NAMES_SOMETHING.search(name))
    return set(_LONG_WORD.findall(" ".join([*variables, *named]).lower()))


def is_throwaway(value: str, public: Iterable[str]) -> bool:
    """True if it has nothing but common and `public` words, separators, and the likes of 123."""
    if value.endswith(_AWS_EXAMPLES):
        return True
    text = value.lower()
    words = (word for word in COMMON_WORDS.union(public) if word in text)
    parts = "|".join([_FILLER, *words])
    return len(text) <= MAX_LENGTH and bool(re.fullmatch(f"(?:{parts})+", text))


def is_one_word(value: str) -> bool:
    return bool(_ONE_WORD.fullmatch(value))


def is_documentation_key(key: bytes) -> bool:
    """True for a key's shape as manuals print it: filled with x, or ending as those of AWS do."""
    return key.decode().endswith((*_AWS_EXAMPLES, "x" * 16, "X" * 16))
