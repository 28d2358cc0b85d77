"""Where a model's traffic goes, and with which key."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field

from pytest_reeval.common.errors import suggest
from pytest_reeval.common.secret_names import looks_secret
from pytest_reeval.spec.clouds import Azure, Bedrock, Vertex
from pytest_reeval.spec.declared import Declared, Invalid, Unknown, must
from pytest_reeval.spec.gateways import (
    CloudGateway,
    CompanyGateway,
    CustomHeaders,
    Direct,
    HeadersOption,
    KeyOption,
    ModelGateway,
    OpenRouter,
    Vercel,
)
from pytest_reeval.spec.secrets import Secret
from pytest_reeval.spec.values import ONE_OR_MORE, Url

Api = Literal["anthropic", "openai", "google", "typesafe", "cursor"]

_Gateway = Direct | OpenRouter | Vercel | CompanyGateway | Bedrock | Vertex | Azure
GATEWAY_KINDS = {model.model_fields["kind"].default: model for model in get_args(_Gateway)}


def _kind_and_settings(value: object) -> tuple[str, dict[str, object]]:
    data = {"kind": value} if isinstance(value, str) else value
    if not isinstance(data, Mapping) or "kind" not in data:
        problem = f"must be one of {', '.join(GATEWAY_KINDS)}, or a mapping with that kind"
        raise Invalid(problem, show_value=not isinstance(data, Mapping))
    settings = dict(data)
    if (kind := str(settings.pop("kind"))) not in GATEWAY_KINDS:
        raise Unknown("gateway", kind, suggest(kind, GATEWAY_KINDS))
    return kind, settings


def _gateway(value: object) -> object:
    if isinstance(value, ModelGateway):
        return value
    kind, settings = _kind_and_settings(value)
    return GATEWAY_KINDS[kind].model_validate(settings)


def _gateway_or_its_kind(value: object) -> object:
    """Accept a kind alone even if it has required settings, since the config's list has those."""
    if not isinstance(value, ModelGateway):
        kind, settings = _kind_and_settings(value)
        if not settings or settings == {"headers": {}}:
            return ModelGateway(kind=kind)
    return _gateway(value)


def _each_once(gateways: tuple[ModelGateway, ...]) -> tuple[ModelGateway, ...]:
    if not gateways or len(set(gateways)) < len(gateways):
        raise Invalid("must list one or more gateways, each once", show_value=False)
    return gateways


AnyGateway = Annotated[_Gateway | ModelGateway, BeforeValidator(_gateway_or_its_kind)]
Gateways = Annotated[
    tuple[Annotated[_Gateway, BeforeValidator(_gateway)], ...],
    ONE_OR_MORE,
    AfterValidator(_each_once),
]


class ModelAccess(Declared):
    """The options of a harness or a judge that say how its model is reached.

    Args:
        base_url: Where to send the model's requests in place of its provider, such as a local
            server or a `ScriptedModel`.
        gateway: The model gateway to use: the kind of one that the config lists, or one with
            settings of its own. The default is the first in the config that serves the model.
        key: The variable that holds the API key. The default is the provider's or the gateway's.
        headers: Headers to add to the model's requests, each as text or a `secret()`. They are
            added on your machine, so no sandbox sees them.
    """

    base_url: Url | None = None
    gateway: AnyGateway | None = None
    key: KeyOption = None
    headers: HeadersOption = CustomHeaders()

    def credentials_suit(self, changed: Declared) -> bool:
        """Return whether the key and the headers may still be sent after an override."""
        assert isinstance(changed, ModelAccess)
        if server := self.base_url or self.gateway:
            return server == (changed.base_url or changed.gateway)
        return self._provider() in (None, changed._provider())

    def _provider(self) -> str | None:
        prefix, slash, _ = str(getattr(self, "model", "")).partition("/")
        return prefix if slash else getattr(self, "provider", None)


def secret_variables(declared: object) -> set[str]:
    """Return the variables that a harness, a judge or a gateway names as its key or in headers."""
    if not isinstance(declared, ModelAccess | ModelGateway):
        return set()
    names = {secret.variable for secret in declared.headers.secrets}
    # A key with the usual kind of name is hidden anyway, unless it is a dummy such as "test".
    if isinstance(key := getattr(declared, "key", None), Secret) and not looks_secret(key.variable):
        names.add(key.variable)
    inner = (getattr(declared, name, None) for name in ("gateway", "model"))
    return names.union(*map(secret_variables, inner))


@dataclass(frozen=True, kw_only=True)
class Route:
    """How the host reaches one model."""

    api: Api
    """The family of wire formats, which also says how the key is sent."""

    provider: str
    """The provider whose price list applies."""

    model: str
    """The name that is sent in requests."""

    base_url: str
    """The address without its query."""

    query: str = field(default="", repr=False)
    """The query that is added to every request, without its `?`."""

    has_version: bool = False
    """True if `base_url` has a version of its own, such as `/api/paas/v4`, in place of `/v1`."""

    gateway: str = "direct"
    """The model gateway's kind. All but `direct` take a key as a bearer token, whatever the API."""

    cloud: CloudGateway | None = None
    """The cloud that serves the model, whose credentials are added when a request is sent."""

    is_own_server: bool = False
    """True at an address that the user gave, where a model's name may be an alias."""

    headers: CustomHeaders = field(default_factory=CustomHeaders)

    key_variable: str = ""
    other_key_variable: str | None = None
    key_required: bool = True
    """False for a user's own `base_url`, where a local server needs no key."""

    is_keyless: bool = False
    """True if the project is known to have no value for the key that is sent by default."""

    is_login: bool = False
    """True if the key is a subscription's token, which only the agent's own CLI may send."""

    @property
    def is_metered(self) -> bool:
        """False if the egress proxy cannot read the replies, so that no budget can limit them."""
        return self.api != "cursor"

    def url(self, path: str) -> str:
        """Return the URL for one of the API's own paths, such as `/v1/messages?beta=true`.

        Where the path's query and the route's have the same parameter, the route's wins.
        """
        path, _, asked = path.partition("?")
        own = {part.partition("=")[0] for part in self.query.split("&")}
        kept = (part for part in asked.split("&") if part.partition("=")[0] not in own)
        query = "&".join(filter(None, (self.query, *kept)))
        url = self.base_url + (path.removeprefix("/v1") if self.has_version else path)
        return f"{url}?{query}" if query else url

    @property
    def key_variables(self) -> tuple[str, ...]:
        return tuple(filter(None, (self.key_variable, self.other_key_variable)))

    def key(self, variables: Mapping[str, str]) -> str | None:
        return next(filter(None, map(variables.get, self.key_variables)), None)


_Rate = Annotated[float, Field(strict=True, ge=0), must("be dollars per million tokens")]


class Price(Declared):
    """Dollars per million tokens, for a model that the price list does not know."""

    input: _Rate
    output: _Rate
    cache_read: _Rate | None = None
    cache_write: _Rate | None = None
