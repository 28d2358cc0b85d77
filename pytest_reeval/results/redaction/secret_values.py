"""Decides which of the host's values are secrets, and where each of them is masked.

"Output" is what is printed or written, where masking too much does little harm. "Work" is what an
agent or a judge is given, where masking `postgres` or `shopping_cart` would change a score.
"""

from __future__ import annotations

import enum
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote

from pytest_reeval.common.secret_names import looks_secret
from pytest_reeval.results.redaction import throwaway
from pytest_reeval.results.redaction.forms import encode
from pytest_reeval.results.redaction.search import Span

MIN_DECLARED_LENGTH = 4
MIN_UNDECLARED_LENGTH = 8

CONTEXT_BYTES = 160
"""How many bytes before a value are searched for signs that it is used as a password."""

MAX_WORDS = 3
"""A password of more words than this is a passphrase, and cannot be a name in code."""

_SECRET_WORD = (
    r"pass(?:word|wd|phrase)?|pwd?|secrets?|token|credentials?|auth"
    r"|(?:api|access|private|secret|master|app|jwt|sign(?:ing)?|encrypt(?:ion)?)[-_]?keys?"
)
_SAYS_PASSWORD = re.compile(_SECRET_WORD, re.IGNORECASE)
_URL_LOGIN = re.compile(r"(?<=://)([^\s:/@]*):([^\s/?#]+)@")

_TEMPLATE = re.compile(r"\$[A-Z_]+|\$?[{(<].*[})>]")

_NAME_ENDS = rb"(?![\w(\[]|[./-]\w)"
# Each of these patterns matches the text before a value that is used in that way.
_AS_A_SETTING = r"""(?:^|\0)[-+ \t]*(?:export +)?{name}=["']?"""
_AS_A_PASSWORD = rf"""
      (?:{{name}} | {_SECRET_WORD} | bearer | identified\ by)
      (?: :\ str\ = | :- | ["']?\s+value: | "\ value= | [ \t"'\\=:>,] ) [ \t"'\\=:>,]*
    | (?: :// | \s-u\ ? | --user[ =] | (?:^|\0) (?:[\w.*-]+:){{{{3}}}} ) ["']? [\w.%*@-]* :
    | \s-[pa]\ ?["']?
"""
_AS_A_WORD = r"(?<!\w)|\\[nrt]|%[0-9A-F]{{2}}|\x1b\[[0-9;]*m|\s-p"


class Where(enum.Enum):
    """The places in which a value is masked, from the most to the fewest."""

    ANYWHERE = enum.auto()
    AS_A_WORD = enum.auto()

    AS_A_PASSWORD = enum.auto()
    """After a name such as `password`, in a URL or a login, or alone in a file."""

    AS_A_SETTING = enum.auto()
    """In a line that sets the value's own variable, as in an `.envrc`."""


@dataclass(frozen=True)
class SecretValue:
    """A secret, with where it is masked in output and where in work."""

    name: str
    value: str
    in_output: Where
    in_work: Where

    def spans(self, data: bytes, where: Where) -> Iterator[Span]:
        """Yield the places in which the value, exactly as it is written, is used as `where`
        says."""
        if encode(self.value) not in data:
            return
        for found in self._whole.finditer(data):
            start, end = found.span()
            is_alone = start == 0 and where is Where.AS_A_PASSWORD and not data[end:].strip()
            if is_alone or self._before[where].search(data, max(0, start - CONTEXT_BYTES), start):
                yield start, end

    @cached_property
    def _whole(self) -> re.Pattern[bytes]:
        is_a_word = self.in_output is Where.AS_A_WORD
        return re.compile(re.escape(encode(self.value)) + (rb"\b" if is_a_word else _NAME_ENDS))

    @cached_property
    def _before(self) -> dict[Where, re.Pattern[bytes]]:
        def ending(pattern: str, flags: int) -> re.Pattern[bytes]:
            text = pattern.format(name=re.escape(self.name))
            return re.compile(encode(rf"(?:{text})\Z"), flags | re.MULTILINE)

        return {
            Where.AS_A_WORD: ending(_AS_A_WORD, 0),
            Where.AS_A_SETTING: ending(_AS_A_SETTING, 0),
            Where.AS_A_PASSWORD: ending(_AS_A_PASSWORD, re.VERBOSE | re.IGNORECASE),
        }


def secret_values(variables: Mapping[str, str], declared: Iterable[str]) -> list[SecretValue]:
    """Return the values of `declared` and of variables named like secrets, and URLs' passwords."""
    found = [_declared(name, variables.get(name, "").strip()) for name in sorted(declared)]
    for name, text in variables.items():
        if looks_secret(name) and not _is_path(value := text.strip()):
            found.append(_guessed(name, value, says_password=bool(_SAYS_PASSWORD.search(name))))
        for user, password in _URL_LOGIN.findall(text):
            # `shop:shop` is a default, and `${PASSWORD}` is filled in later.
            if password != user and not _TEMPLATE.fullmatch(password):
                found += (_guessed(name, each) for each in {password, unquote(password)})
    return [each for each in found if each]


def _declared(name: str, value: str) -> SecretValue | None:
    if len(value) < MIN_DECLARED_LENGTH:
        return SecretValue(name, value, Where.AS_A_PASSWORD, Where.AS_A_SETTING) if value else None
    in_output = Where.AS_A_WORD if value.lower() in throwaway.COMMON_WORDS else Where.ANYWHERE
    in_work = Where.AS_A_SETTING if throwaway.is_default(value) else Where.ANYWHERE
    return SecretValue(name, value, in_output, in_work)


def _guessed(name: str, value: str, *, says_password: bool = True) -> SecretValue | None:
    is_default = value.lower() == name.lower() or throwaway.is_default(value)
    if len(value) < MIN_UNDECLARED_LENGTH or is_default:
        return None
    words = throwaway.words_of(value)
    if value.isdigit() or (0 < len(words) <= MAX_WORDS and all(map(str.isalpha, words))):
        # Code is full of lines such as `password=db_password`, which hold no secret.
        is_a_variable = "_" in value and throwaway.is_common(value)
        in_work = Where.AS_A_PASSWORD if says_password and not is_a_variable else Where.AS_A_SETTING
    else:
        in_work = Where.AS_A_SETTING if words and not says_password else Where.ANYWHERE
    return SecretValue(name, value, Where.ANYWHERE, in_work)


def _is_path(value: str) -> bool:
    """Return whether a value only says where a secret is, as GOOGLE_APPLICATION_CREDENTIALS
    does."""
    if value.startswith("/run/secrets/"):  # Docker mounts secrets there, inside a container.
        return True
    return "/" in value and os.path.exists(os.path.expanduser(value))
