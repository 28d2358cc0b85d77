"""Send a route's API key, hide it in replies, and word the error when it is rejected."""

from __future__ import annotations

import re
from collections.abc import Mapping

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.apis import FORMATS
from pytest_reeval.network.peers import Headers
from pytest_reeval.network.swap import masks
from pytest_reeval.spec.models import Route

MIN_KEY_LENGTH = 8
"""A shorter key is a local server's dummy, such as "test". Masking it would garble replies."""


def key_name(route: Route) -> str:
    return " or ".join(route.key_variables)


def rejected_key(route: Route, status: int, said: str) -> ReevalError:
    return ReevalError(
        Code.KEY_REJECTED,
        f"the API rejected {key_name(route)}: set a valid key in the environment or .env.local. "
        f"HTTP {status}: {said}",
    )


def auth_headers(route: Route, variables: Mapping[str, str], *, bearer: bool = False) -> Headers:
    """Return the header that carries the route's real key, or none if no key is set or needed."""
    key = route.key(variables)
    if not key:
        if route.key_required:
            message = f"{key_name(route)} is not set. Set it in the environment or .env.local."
            raise ReevalError(Code.BAD_CREDENTIALS, message)
        return []
    if odd := re.search(r"[^!-~]", key):
        problem = f"has whitespace or an odd character in it (character {odd.end()})"
        message = f"{key_name(route)} {problem}. Set it again as one line."
        raise ReevalError(Code.BAD_CREDENTIALS, message)
    own = FORMATS[route.api].key_header if route.api in FORMATS else None
    if own and not bearer and route.gateway == "direct":
        return [(own.encode(), key.encode())]
    return [(b"authorization", f"Bearer {key}".encode())]


def key_masks(route: Route, variables: Mapping[str, str], mask: str) -> dict[bytes, bytes]:
    """Return the replacements that hide the route's key in a reply that echoes it."""
    key = route.key(variables) or ""
    return masks(key, mask) if len(key) >= MIN_KEY_LENGTH else {}
