"""The proxy and the certificate authorities that this machine's variables name."""

from __future__ import annotations

import functools
import re
import ssl
from collections.abc import Mapping
from urllib.parse import urlsplit

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.spec.egress import is_loopback

_CA_BUNDLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "NODE_EXTRA_CA_CERTS")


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
