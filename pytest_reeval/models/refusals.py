"""Classify a provider's error by its status and its words, for all providers alike."""

from __future__ import annotations

import re
from typing import Literal

Reason = Literal["tool call", "credit", "busy", "context", "outage", "unknown"]

_CONTEXT = r"context[ _-]?(length|window|size|limit)"
_EXCESS = r"(exceed|overflow|too (long|large|many)|(longer|larger|greater) than|ran out of room)"

# The order matters. A rate limit also speaks of too many tokens, and some servers answer every
# error with HTTP 500.
_PATTERNS: dict[Reason, tuple[str, ...]] = {
    "tool call": (
        r"tool_use_failed|output_parse_failed|malformed_function_call|unexpected_tool_call",
        r"(failed to|error|could not|cannot|unable to) pars\w+ (the )?(tool|function)[ _]call",
        r"failed to call a function|tool call validation failed",
        r"(invalid|malformed) (tool|function)[ _]call(?![ _]id)",
        r"model produced invalid sequence",
        r"(tool[ _]calls?|function)[ .]arguments\W.{0,60}\bjson",
    ),
    "credit": (
        r"credit balance is too low|insufficient_quota|billing_(error|hard_limit|not_active)",
        r"reached your specified.{0,30}usage limits",
    ),
    # Waiting cannot help one request that is larger than a whole minute's limit.
    "unknown": (r"request too large for.{0,200}per min",),
    "busy": (
        r"rate[ _-]?limit|per (min|hour)|throttl|please wait|resource_exhausted|slow[ _]down",
        r"overload|high demand|(at|over) capacity|too many requests|\"code\": \"?(429|529)\b",
    ),
    "context": (
        rf"{_EXCESS}.{{0,80}}{_CONTEXT}|{_CONTEXT}.{{0,80}}{_EXCESS}",
        rf"max(imum)? ({_CONTEXT}|(model|prompt) length)|ContextWindowExceeded",
        r"(prompt|input|conversation|request)( is)?[ _]too[ _](long|large)|context[ _-]?overflow",
        r"(input|prompt) (token count|tokens?|length).{0,60}(exceed|must be)|range of input length",
        r"exceed\w*.{0,40}(token limit|max(imum)? (message |number of )?tokens)",
        r"reduce the length of the (messages|prompt)|too many (input |total text )?(tokens|bytes)",
        r"exceed.{0,80}max_model_len|max_tokens_exceeded|`inputs` tokens \+",
        r"prompt exceeds max length",
    ),
    "outage": (
        r"(server|api|internal|provider|upstream)[ _]error|unavailable",
        r"timed? ?out|deadline|try again|disconnect|\"code\": \"?5\d\d\b",
    ),
}
_BUSY_STATUSES = 429, 529

_ALSO_CREDIT = re.compile(
    r"credit balance|insufficient[ _](quota|credits?|funds|balance)|billing (error|hard)"
    r"|usage limits?\b|spend(ing)? limit|all available credits|key limit exceeded",
    re.I,
)
_DAILY_LIMIT = re.compile(r"per[ _-]?day", re.I)

_ECHO = re.compile(
    r"""\b(input|input_value|messages|content|prompt|failed_generation)\\*["']?\s?[:=]\s?\\*[\[{"'`]""",
    re.I,
)
_QUOTED_WORDS = re.compile(r"""(?<!\w)(?<!': )(['`])[^'`"{ ]{0,99} [^'`"{]{0,2000}\1""")
_CODE = re.compile(r'"(?:code|type|status)": ?"?\w+"?')


def reason_for(status: int | None, said: str) -> Reason:
    """Return what an error is about.

    `status` is 200 for an error inside a stream, and None for an error that an agent reported.
    """
    said = without_echoes(said)
    # Lack of credit stops the whole run, so these looser words do not count in a bad request.
    if (
        status == 402
        or (status not in (400, 422) and _ALSO_CREDIT.search(said))
        or (status == 429 and _DAILY_LIMIT.search(said))
    ):
        return "credit"
    is_refusal = status is not None and 400 <= status < 500 and status not in (408, 409)
    for reason, patterns in _PATTERNS.items():
        if re.search("|".join(patterns), said, re.I) and not (
            # A gateway calls any error that it passes on a "provider error", even a refusal.
            (reason == "outage" and is_refusal)
            or (reason in ("context", "outage") and status in _BUSY_STATUSES)
        ):
            return reason
    if status in _BUSY_STATUSES:
        return "busy"
    return "unknown" if is_refusal or status in (200, None) else "outage"


def without_echoes(said: str) -> str:
    """Remove what an error quotes of the request, as an agent's words can be about anything."""
    if echo := _ECHO.search(said):
        said = " ".join([said[: echo.start()], *_CODE.findall(said, echo.start())])
    return _QUOTED_WORDS.sub("", said)
