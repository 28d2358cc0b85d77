"""How the host itself reaches a server: with which key, proxy and certificate authorities."""

from __future__ import annotations

import functools
import re
import ssl
from collections.abc import Mapping
from urllib.parse import urlsplit

from pytest_reeval.spec.egress import is_loopback
from pytest_reeval.spec.errors import Code, ReevalError
from pytest_reeval.spec.models import Route

_KEY_HEADERS = {"anthropic": "x-api-key", "google": "x-goog-api-key"}
_CA_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


def key_name(route: Route) -> str:
    return " or ".join(route.key_variables)


def rejected_key(route: Route, status: int, said: str) -> ReevalError:
    return ReevalError(
        Code.KEY_REJECTED,
        f"the API rejected {key_name(route)}: set a valid key in the environment or .env.local. "
        f"HTTP {status}: {said}",
    )


def auth_headers(
    route: Route, variables: Mapping[str, str], *, bearer: bool = False
) -> dict[str, str]:
    """The header that carries the route's real key. A route that needs none may get none."""
    key = route.key(variables)
    if not key:
        if route.key_required:
            message = f"{key_name(route)} is not set. Set it in the environment or .env.local."
            raise ReevalError(Code.BAD_CREDENTIALS, message)
        return {}
    if odd := re.search(r"[^!-~]", key):
        problem = f"has whitespace or an odd character in it (character {odd.end()})"
        message = f"{key_name(route)} {problem}. Set it again as one line."
        raise ReevalError(Code.BAD_CREDENTIALS, message)
    if not bearer and route.gateway == "direct" and route.api in _KEY_HEADERS:
        return {_KEY_HEADERS[route.api]: key}
    return {"authorization": f"Bearer {key}"}


def proxy_for(url: str, variables: Mapping[str, str]) -> str | None:
    """The URL of the proxy that the host's variables name for `url`, if any."""

    def setting(name: str) -> str:
        return variables.get(name) or variables.get(name.upper(), "")

    target = urlsplit(url)
    name = f"{target.scheme}_proxy"
    proxy = setting(name).strip()
    if not proxy or is_loopback(target.hostname or ""):
        return None

    from urllib.request import proxy_bypass_environment  # type: ignore[attr-defined]

    if proxy_bypass_environment(target.netloc, {"no": setting("no_proxy")}):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    if not re.fullmatch(r"https?://([^/\s]*@)?([\w.-]+|\[[\da-fA-F:]+\])(:\d{1,5})?/?", proxy):
        message = f"{name.upper()} must be an http(s) URL, such as http://proxy.example.com:3128"
        raise ReevalError(Code.INVALID_OPTION, message)
    return proxy


def tls_context(variables: Mapping[str, str]) -> ssl.SSLContext:
    """Trusts the usual authorities and the host's own bundles. The first call blocks a while."""
    return _trusting(tuple((name, variables[name]) for name in _CA_BUNDLES if variables.get(name)))


@functools.cache
def _trusting(bundles: tuple[tuple[str, str], ...]) -> ssl.SSLContext:
    import certifi

    context = ssl.create_default_context()
    # The system's store is empty for some builds of Python, such as python.org's for macOS.
    context.load_verify_locations(certifi.where())
    for path, name in {path: name for name, path in bundles}.items():
        try:
            context.load_verify_locations(path)
        except OSError:
            message = f"{name} must name a readable file of PEM certificates (got {path})"
            raise ReevalError(Code.INVALID_OPTION, message) from None
    return context
