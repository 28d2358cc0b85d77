"""Telling from a variable's name whether its value is a secret."""

from __future__ import annotations

import re

_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])")
_SECRET = re.compile(
    r"(KEYS?|TOKEN|SECRETS?|PASS(WORDS?|WD|PHRASE)|CREDENTIALS?)\b|\b(SECRET|PASSWORD)"
)
_HARMLESS = re.compile(
    r"\b((MON|DON|TUR|HOC|HOT)KEYS?|(PUBLIC|CACHE|SORT|PRIMARY|PARTITION|GIT CONFIG) KEY"
    r"|TOKEN UR[LI]|SECRETAR\w+|PASSWORDLESS)\b"
)
_ABOUT_A_SECRET = re.compile(
    r"\b(PATH|FILE|DIR|NAME|TYPE|HEADER|PREFIX|HELPER|ENDPOINT|ALGORITHM|HASHER|ISSUER|AUDIENCE"
    r"|REGION|HOST|PROVIDER|BACKEND"
    r"|LENGTH|SIZE|LIMIT|COUNT|BUDGET|TTL|TIMEOUT|EXPIRY|ENABLED)$"
)


def looks_secret(name: str) -> bool:
    """Return True for names such as API_KEY and authToken, but not SSH_KEY_PATH or MAX_TOKENS."""
    words = _HARMLESS.sub("", " ".join(_WORD.findall(name)).upper())
    return bool(_SECRET.search(words)) and not _ABOUT_A_SECRET.search(words)
