"""What a provider's error is about, whichever provider worded it."""

from __future__ import annotations

import re
from typing import Literal

Reason = Literal["tool call", "credit", "busy", "context", "outage", "unknown"]

# In order, since a rate limit speaks of too many tokens, and some servers answer anything with 500.
_WORDINGS: dict[Reason, tuple[str, ...]] = {
    "tool call": (
        r"tool_use_failed|output_parse_failed|malformed_function_call|unexpected_tool_call",
        r"(failed to|error|could not|cannot|unable to) pars\w+ (the )?(tool|function)[ _]call",
        r"failed to call a function|tool call validation failed",
        r"(invalid|malformed) (tool|function)[ _]call(?![ _]id)",
        r"model produced invalid sequence",
        r"(tool[ _]calls?|function)[ .]arguments\W.{0,60}\bjson",
    ),
    "credit": (
        r"credit balance|insufficient[ _](quota|credits?|funds|balance)|billing[ _](error|hard)",
        r"billing_not_active|usage limits?\b|spend(ing)? limit|all available credits",
        r"per[ _-]?day|key limit exceeded",
    ),
    # No wait makes room for one request that is larger than a whole minute's limit.
    "unknown": (r"request too large for.{0,200}per min",),
    "busy": (
        r"rate[ _-]?limit|per (min|hour)|throttl|please wait|resource_exhausted|slow[ _]down",
        r"overload|high demand|(at|over) capacity|too many requests|\"code\": \"?(429|529)\b",
    ),
    "context": (
        r"context[ _-]?(length|window|size|limit|overflow)|max(imum)? (model|prompt) length",
        r"(prompt|input|conversation|request)( is)?[ _]too[ _](long|large)",
        r"(input|prompt) (token count|tokens?|length).{0,60}(exceed|must be)|range of input length",
        r"exceed\w*.{0,40}(token limit|max(imum)? (message |number of )?tokens)",
        r"reduce the length of the (messages|prompt)|too many (input|total text) (tokens|bytes)",
        r"max_model_len|max_tokens_exceeded|`inputs` tokens \+|prompt exceeds max length",
    ),
    "outage": (
        r"(server|api|internal|provider|upstream)[ _]error|unavailable",
        r"timed? ?out|deadline|try again|disconnect|\"code\": \"?5\d\d\b",
    ),
}
_BUSY = 429, 529


def reason_for(status: int | None, said: str) -> Reason:
    """`status` is 200 for an error inside a stream, and None for an agent's own words."""
    if status == 402:
        return "credit"
    is_refusal = status is not None and 400 <= status < 500 and status not in (408, 409)
    for reason, wordings in _WORDINGS.items():
        if re.search("|".join(wordings), said, re.I) and not (
            # A gateway calls whatever it passes on a provider's error.
            (reason == "outage" and is_refusal)
            or (reason in ("context", "outage") and status in _BUSY)
        ):
            return reason
    if status in _BUSY:
        return "busy"
    if status == 413:
        return "context"
    return "unknown" if is_refusal or status in (200, None) else "outage"
