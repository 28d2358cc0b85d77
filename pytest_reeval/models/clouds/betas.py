"""Fit a request for Anthropic's API to Bedrock and Vertex AI, which refuse a beta that they lack.

An agent takes the egress proxy for Anthropic, and so asks for all of Anthropic's betas. What is
kept here follows what Claude Code sends when it is set up for one of these clouds itself.
"""

from __future__ import annotations

import re
from collections.abc import Collection

from pytest_reeval.models.loose_json import Json, dig, items, merged
from pytest_reeval.network.peers import Headers, without

_ON_BOTH_CLOUDS = {
    *("compact", "computer-use", "context-1m", "context-management", "effort"),
    *("interleaved-thinking", "per-turn-control", "thinking-binding-controls"),
    *("thinking-display-updates", "thinking-token-count", "tool-search-tool"),
}
"""Names without their dates."""

_RENAMED = {"advanced-tool-use-2025-11-20": "tool-search-tool-2025-10-19"}


def with_known_betas(
    headers: Headers, body: Json, also: Collection[str] = ()
) -> tuple[Headers, Json, list[str]]:
    """Return the headers without any betas, the body, and the betas that the cloud knows."""
    known = {*_ON_BOTH_CLOUDS, *also}
    edits = items(dig(body, "context_management"), "edits")
    kept = [edit for edit in edits if not str(dig(edit, "type")).startswith("clear_thinking")]
    body = merged(body, {"context_management": {"edits": kept} if kept else None})
    if not kept:
        known.remove("context-management")
    if dig(body, "thinking", "type") == "enabled":
        body = merged(body, {"thinking": {"display": None}})
    asked = b",".join(value for name, value in headers if name.lower() == b"anthropic-beta")
    named = (_RENAMED.get(beta, beta) for beta in re.findall(r"[\w-]+", asked.decode("latin-1")))
    betas = [beta for beta in dict.fromkeys(named) if re.sub(r"-[\d-]{8,}$", "", beta) in known]
    return without(headers, b"anthropic-beta"), body, betas


def beta_header(betas: list[str]) -> Headers:
    return [(b"anthropic-beta", ",".join(betas).encode())] if betas else []
