"""Guesses from a value's spelling whether it is a well-known default, or could be a name in
code."""

from __future__ import annotations

import re

MAX_LENGTH = 80
"""A longer value is neither a default nor a name. The limit also bounds the search for words."""

_SAYS_IT_IS_FAKE = """
    change changeit changeme demo dev develop development dummy example fake here insecure local
    needed placeholder replace required sample test testing todo unsafe unused your
"""
_PLAIN = """
    access admin administrator api app application auth client database db default disabled docker
    empty false for guest in is jwt key localhost me my no none not only pass passwd password please
    prod production pw root sandbox secret set sk some staging super this token true user username
    very
"""
_PRODUCTS = """
    airflow cassandra clickhouse couchdb django elastic elasticsearch flask grafana influxdb
    keycloak laravel localstack mariadb minio minioadmin mongo mongodb mysql neo4j nextcloud ollama
    opensearch oracle pgadmin postgis postgres postgresql rabbitmq rails redis supabase superset
    wordpress
"""
COMMON_WORDS = frozenset((_SAYS_IT_IS_FAKE + _PLAIN + _PRODUCTS).split())
"""The words that default passwords and the placeholders in a `.env.example` are made of."""

_AWS_EXAMPLES = ("7EXAMPLE", "EXAMPLEKEY")
_FILLER = r"[-_. <>]|x{3,}+|0{3,}+"
_NAME = re.compile(r"[\w.:/ <|>-]+", re.ASCII)
_PART = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_WORDS = re.compile(r"(?:[A-Z]?[a-z]{2,}+(?:[A-Z][a-z]{2,}+)*|[A-Z]{2,})(?:V?[0-9]{1,4})?")
# These patterns match English syllables, which random letters seldom form.
_ONSET = r"[b-df-hj-npr-tvwyz]|[bcfgps]l|[b-dfgpt]r|[cpstw]h|s[ckmnptw]|s[cpt]r|thr|qu|wr|kn"
_VOWEL = r"[aeiouy]|[aeo][aiouwy]|ee|i[aeo]|u[aei]"
_CODA = r"[bdfgk-npr-tx]|c[hkt]?|[lnr][cdgkmnpst]|[fpsx]t|[st]h|ll|ss|ff|mp|ght|tch"
_SYLLABLES = re.compile(
    rf"(?=.{{,16}}$)(?:(?:{_ONSET})?(?:{_VOWEL})(?![aeiou])(?:{_CODA})?)+s?", re.IGNORECASE
)


def is_default(value: str) -> bool:
    """Return True for the likes of `postgres` and `<your-api-key-here>`, which protect nothing."""
    text = value.lower()
    says_so = any(word in text for word in (*_SAYS_IT_IS_FAKE.split(), "xxx", "0" * 6))
    return text in COMMON_WORDS or value.endswith(_AWS_EXAMPLES) or (says_so and is_common(text))


def is_common(value: str) -> bool:
    """Return whether a value has nothing but common words and separators."""
    text = value.lower()
    parts = "|".join([_FILLER, *(word for word in COMMON_WORDS if word in text)])
    return len(text) <= MAX_LENGTH and bool(re.fullmatch(f"(?:{parts})+", text))


def words_of(value: str) -> list[str]:
    """Return a value's words and numbers if it reads like `shopping_cart` or `cartItems.v2`.
    Otherwise return an empty list."""
    if len(value) > MAX_LENGTH or not _NAME.fullmatch(value):
        return []
    runs = re.findall(r"[^\W_]+", value)
    if "_" in value and value.islower() and all(len(run) <= 12 and run.isalpha() for run in runs):
        return runs
    # Short parts and numbers, such as `s3`, `db` and `2024`, are usual in names.
    long = [run for run in runs if len(run) > 4 and not run.isdigit()]
    parts = _PART.findall(value)
    readable = "".join(part for part in parts if len(part) > 2 and _SYLLABLES.fullmatch(part))
    is_readable = 2 * len(readable) >= len("".join(filter(str.isalpha, parts))) > 0
    return parts if is_readable and all(map(_WORDS.fullmatch, long)) else []


def is_documentation_key(key: bytes) -> bool:
    """Return whether a key is an example from a manual: filled with x, or ending as AWS's do."""
    return key.decode().endswith((*_AWS_EXAMPLES, "x" * 16, "X" * 16))
