"""Make a request ready for its cloud: rewritten, and then authorised as the very last step."""

from __future__ import annotations

import string
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple
from urllib.parse import quote

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.clouds.base import encode
from pytest_reeval.models.clouds.credentials import ChainFailed, Credentials, chain_for
from pytest_reeval.models.clouds.routes import adapter_for, check_setup, uses_chain
from pytest_reeval.models.loose_json import load
from pytest_reeval.network.connection import Converter
from pytest_reeval.network.peers import Headers, without
from pytest_reeval.network.swap import masks
from pytest_reeval.spec.models import Route

MIN_MASKED_LENGTH = 8


class SignedRequest(NamedTuple):
    """A request that is good for one try, because its signature has the time in it."""

    target: str
    headers: Headers
    body: bytes
    convert: Converter | None = None

    masks: Mapping[bytes, bytes] = {}
    """The replacements that hide the credentials and the signature in a reply."""

    renew: Callable[[], None] | None = None
    """Makes the next request use new credentials, if there can be any."""


async def sign_for_cloud(
    route: Route, path: str, headers: Headers, body: bytes, variables: Mapping[str, str]
) -> SignedRequest:
    """Turn a request to one of the API's ordinary paths into one for the route's cloud."""
    adapter, (path, _, query) = adapter_for(route.cloud), path.partition("?")
    own = {name.lower().encode() for name in route.headers}
    # These headers choose who pays and which guardrails apply, which is not the agent's to say.
    clouds = {n.lower() for n, _ in headers if n.lower().startswith((b"x-amz", b"x-goog-user"))}
    headers = without(headers, *({b"authorization", *clouds} - own))
    adapted = adapter.adapt(route, path, headers, load(body))
    url = route.url(f"{adapted.path}?{query if route.api == 'google' else ''}")
    target = quote("/" + url.split("/", 3)[-1], safe=string.punctuation)
    request = SignedRequest(target, adapted.headers, encode(adapted.body), adapted.convert)
    added: Headers = []
    if key := route.key(variables):
        added = [adapter.key_header(route, key)]
    elif uses_chain(route):
        chain = chain_for((route.gateway, *adapter.chain_arguments(route.api)), variables)
        try:
            credentials = await chain.get()
        except ChainFailed as error:
            raise _no_credentials(route, variables, error) from None
        added = await adapter.authorize(route, target, request.headers, request.body, credentials)
        renew = partial(chain.discard, credentials)
        request = request._replace(masks=_masks(credentials, added), renew=renew)
    return request._replace(headers=request.headers + without(added, *own))


def _no_credentials(route: Route, variables: Mapping[str, str], error: ChainFailed) -> ReevalError:
    check_setup(route, variables)
    adapter = adapter_for(route.cloud)
    keys = adapter.key_variables(route.api)
    other = f", or set an API key in {keys[0]}" if keys else ""
    message = f"there are no valid credentials for {route.cloud}. {adapter.sign_in}{other}."
    return ReevalError(Code.KEY_REJECTED, f"{message} Its library said: {error}")


def _masks(credentials: Credentials, headers: Headers) -> dict[bytes, bytes]:
    signature = dict(headers)[b"authorization"].decode().partition("Signature=")[2]
    secrets = credentials.token, credentials.access_key, credentials.secret_key, signature
    long_enough = (secret for secret in secrets if len(secret) >= MIN_MASKED_LENGTH)
    return {old: new for each in long_enough for old, new in masks(each, "[REDACTED]").items()}
