"""Send a route's API key, hide it in replies, and word the error when it is rejected."""

from __future__ import annotations

import re
from collections.abc import Mapping

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.apis import FORMATS
from pytest_reeval.network.peers import Headers, without
from pytest_reeval.network.swap import masks
from pytest_reeval.spec.gateways import header_problem
from pytest_reeval.spec.models import Route
from pytest_reeval.spec.secrets import REFERENCE, Secret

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


def authorized(
    headers: Headers, route: Route, variables: Mapping[str, str], *, bearer: bool = False
) -> Headers:
    """Return a request's headers with the route's real key and its custom headers.

    Each replaces any earlier header of its name. Raise if one of their variables is unset or bad.
    """
    for added in auth_headers(route, variables, bearer=bearer), _custom_headers(route, variables):
        headers = without(headers, *(name.lower() for name, _ in added)) + added
    return headers


def _custom_headers(route: Route, variables: Mapping[str, str]) -> Headers:
    values = ((name, _value(name, given, variables)) for name, given in route.headers.items())
    return [(name.encode(), value.encode()) for name, value in values if value]


def _value(header: str, given: str | Secret, variables: Mapping[str, str]) -> str:
    def read(name: str, default: str | None) -> str:
        value = variables.get(name, "").strip() or default
        if value is None:
            problem = "is not set. Set it in the environment or .env.local."
        elif odd := header_problem(value):
            problem = f"{odd}. Set it again as one line."
        else:
            return value
        raise ReevalError(Code.BAD_CREDENTIALS, f"{name}, for the header {header}, {problem}")

    if isinstance(given, Secret):
        return read(given.variable, "" if given.optional else None)
    return REFERENCE.sub(lambda reference: read(reference[1], reference[2]), given).strip()


def auth_headers(route: Route, variables: Mapping[str, str], *, bearer: bool = False) -> Headers:
    """Return the header that carries the route's real key, or none if no key is set or needed."""
    assert not route.is_login, "the host never sends a subscription's token"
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
