"""The subscriptions that an agent's own CLI can sign in to, and how their vendors refuse them."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from urllib.parse import urlsplit

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.refusals import without_echoes
from pytest_reeval.spec.models import Api, Route


@dataclass(frozen=True, kw_only=True)
class Subscription:
    """A vendor's plan, which serves that vendor's models to that vendor's CLI."""

    variable: str
    """The variable from which the CLI reads the token."""

    base_url: str
    """The address of the models. If it has a path, that takes the place of `/v1`."""

    sign_in: Mapping[str, str] = field(default_factory=dict)
    """The server of each endpoint that the CLI must call before it will start."""

    prefix: str = ""
    """The start of every token that the CLI sends as it is."""

    takes_output_limit: bool = True
    how_to_get: str


SUBSCRIPTIONS: Mapping[Api, Subscription] = {
    "anthropic": Subscription(
        variable="CLAUDE_CODE_OAUTH_TOKEN",
        base_url="https://api.anthropic.com",
        how_to_get="Run `claude setup-token`",
    ),
    "openai": Subscription(
        variable="CODEX_ACCESS_TOKEN",
        base_url="https://chatgpt.com/backend-api/codex",
        sign_in={
            "GET /api/accounts/v1/user-auth-credential/whoami": "https://auth.openai.com",
            "GET /backend-api/wham/config/bundle": "https://chatgpt.com",
        },
        prefix="at-",
        takes_output_limit=False,
        how_to_get="Create an access token at https://chatgpt.com/admin/access-tokens",
    ),
}

_USAGE_LIMIT = re.compile(
    r"usage_limit_reached|usage_not_included|exceed your account's rate limit"
    r"|(extra usage|usage credits) (is|are) required|out of (extra usage|usage credits)",
    re.IGNORECASE,
)
_BAD_TOKEN = re.compile(r"\b(token|oauth|credential)\b", re.IGNORECASE)
_RESETS_AT = re.compile(r'"resets_at": ?(\d+)')


def takes_output_limit(route: Route) -> bool:
    """Return False if the server refuses a request to which the budget has added a limit."""
    return not route.is_login or SUBSCRIPTIONS[route.api].takes_output_limit


def with_login(route: Route, variable: str) -> Route:
    """Return the route on which a CLI sends the token in `variable`, in place of a key."""
    base_url = route.base_url if route.is_own_server else SUBSCRIPTIONS[route.api].base_url
    return replace(
        route,
        base_url=base_url,
        has_version=route.has_version or _root(route.api, base_url) != base_url,
        key_variable=variable,
        other_key_variable=None,
        key_required=True,
        is_login=True,
    )


def sign_in_route(route: Route, endpoint: str) -> Route | None:
    """Return the route for a request with which a CLI signs in, or None for any other request.

    A `base_url` stands in for all of the vendor's servers.
    """
    if not route.is_login or not (server := SUBSCRIPTIONS[route.api].sign_in.get(endpoint)):
        return None
    base_url = _root(route.api, route.base_url) if route.is_own_server else server
    return replace(route, base_url=base_url)


def _root(api: Api, base_url: str) -> str:
    return base_url.removesuffix(urlsplit(SUBSCRIPTIONS[api].base_url).path)


def check_tokens(routes: Collection[Route], variables: Mapping[str, str]) -> None:
    """Raise if a login has no usable token, or if a token would be sent as a key or a header."""
    names = {each.variable for each in SUBSCRIPTIONS.values()}
    names |= {route.key_variable for route in routes if route.is_login}
    tokens = {variables.get(name, "").strip() for name in names} - {""}
    for route in routes:
        if route.is_login:
            _check_token(route, variables)
        as_key = [name for name in route.key_variables if variables.get(name)][:1]
        sent = [secret.variable for secret in route.headers.secrets] + as_key * (not route.is_login)
        if name := next((n for n in sent if variables.get(n, "").strip() in tokens), None):
            raise ReevalError(
                Code.BAD_CREDENTIALS,
                f"{name} holds a subscription's token, which cannot be a key or a header for "
                f"{route.model}. Use an API key, or give the token as login to its vendor's agent.",
            )


def _check_token(route: Route, variables: Mapping[str, str]) -> None:
    token, prefix = route.key(variables), SUBSCRIPTIONS[route.api].prefix
    if not token:
        problem = "is not set"
    elif odd := re.search(r"[^!-~]", token):
        problem = f"has whitespace or an odd character at position {odd.end()}"
    elif not token.startswith(prefix):
        problem = f'does not start with "{prefix}", as an access token does'
    else:
        return
    raise ReevalError(Code.BAD_CREDENTIALS, f"{route.key_variable} {problem}. {_fix(route)}.")


def is_bad_token(status: int, said: str) -> bool:
    return status == 401 or (status == 403 and bool(_BAD_TOKEN.search(said)))


def rejected_token(route: Route, status: int, said: str = "") -> ReevalError:
    answer = f"HTTP {status}: {said.rstrip('.')}" if said else f"HTTP {status}"
    return ReevalError(
        Code.KEY_REJECTED,
        f"the token in {route.key_variable} has expired, was revoked or is wrong ({answer}). "
        f"{_fix(route)}, then resume the run.",
    )


def is_usage_limit(headers: Mapping[str, str], status: int | None, said: str) -> bool:
    """Return whether a refusal is about the plan's allowance, and not about a busy provider.

    Anthropic words both as a rate limit, and tells them apart in a header.
    """
    is_rejected = headers.get("anthropic-ratelimit-unified-status") == "rejected"
    return (status == 429 and is_rejected) or bool(_USAGE_LIMIT.search(without_echoes(said)))


def usage_limit(
    route: Route, headers: Mapping[str, str], details: str, problem: str
) -> ReevalError:
    """Return the error for a usage limit, with the time of its reset if the refusal gives one."""
    in_body = _RESETS_AT.search(details)
    reset = in_body[1] if in_body else headers.get("anthropic-ratelimit-unified-reset", "")
    when = "when the plan allows more"
    if re.fullmatch(r"[0-9]{10}", reset):
        when = f"after it resets, at {datetime.fromtimestamp(int(reset), UTC):%Y-%m-%d %H:%M} UTC"
    return ReevalError(
        Code.OUT_OF_CREDIT,
        f"the subscription in {route.key_variable} has reached a usage limit: its provider "
        f"{problem.rstrip('.')}. Resume the run {when}.",
    )


def _fix(route: Route) -> str:
    how = SUBSCRIPTIONS[route.api].how_to_get
    return f"{how}, and set {route.key_variable} to the token in the environment or .env.local"
