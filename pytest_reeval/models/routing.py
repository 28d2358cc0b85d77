"""Decide which server answers for a model, at which address, and with which key."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from pytest_reeval.common.errors import Code, ReevalError, suggest
from pytest_reeval.spec.gateways import CompanyGateway, CustomHeaders, ModelGateway
from pytest_reeval.spec.models import Api, ModelAccess, Route


@dataclass(frozen=True)
class Provider:
    """A company that serves its own models over its own API."""

    api: Api
    base_url: str
    price_list: str
    key_variable: str
    other_key_variable: str | None = None


PROVIDERS = {
    "anthropic": Provider(
        "anthropic", "https://api.anthropic.com", "anthropic", "ANTHROPIC_API_KEY"
    ),
    "openai": Provider("openai", "https://api.openai.com", "openai", "OPENAI_API_KEY"),
    "google": Provider(
        "google",
        "https://generativelanguage.googleapis.com",
        "google",
        "GOOGLE_GENERATIVE_AI_API_KEY",
        "GEMINI_API_KEY",
    ),
    "xai": Provider("openai", "https://api.x.ai", "x-ai", "XAI_API_KEY"),
    "cursor": Provider("cursor", "https://api2.cursor.sh", "cursor", "CURSOR_API_KEY"),
    "typesafe-ai": Provider(
        "typesafe", "https://api.typesafe.ai", "typesafe", "TYPESAFE_AI_API_KEY", "TYPESAFE_API_KEY"
    ),
}

_NAME_PREFIXES = {
    "anthropic": r"claude-",
    "openai": r"gpt-\d|o\d+(-|$)",
    "google": r"gemini-",
    "xai": r"grok-",
}
"""For each provider, a pattern for the start of the model names that belong to it alone."""


@dataclass(frozen=True, kw_only=True)
class _GatewayService:
    """A model gateway, which serves many providers' models as `provider/model` for one key."""

    base_urls: Mapping[Api, str]
    spellings: Mapping[str, str]
    """Patterns and their replacements, for the names that the gateway spells in its own way."""

    price_list: str | None
    """The gateway's id in the price list, or None if it charges each provider's own prices."""

    key_variable: str
    other_key_variable: str | None = None


_DOTTED_CLAUDE = {r"^(anthropic/\D+\d)-(\d)\b": r"\1.\2"}


_GATEWAYS = {
    "openrouter": _GatewayService(
        base_urls=dict.fromkeys(("anthropic", "openai", "typesafe"), "https://openrouter.ai/api"),
        spellings={
            **_DOTTED_CLAUDE,
            r"^xai/": "x-ai/",
            r"^typesafe-ai/(jev-\d+\.\d+)(\.0)?$": r"typesafe/\1",
            r"^typesafe-ai/": "",
        },
        price_list="openrouter",
        key_variable="OPENROUTER_API_KEY",
    ),
    "vercel": _GatewayService(
        base_urls={
            "anthropic": "https://ai-gateway.vercel.sh",
            "openai": "https://ai-gateway.vercel.sh",
            "typesafe": "https://ai-gateway.vercel.sh/typesafe",
        },
        spellings={**_DOTTED_CLAUDE, r"^xai/": "spacexai/"},
        price_list=None,
        key_variable="AI_GATEWAY_API_KEY",
        other_key_variable="VERCEL_OIDC_TOKEN",
    ),
}


def route_to(
    provider: str,
    model: str,
    *,
    apis: Sequence[Api],
    gateways: Sequence[ModelGateway],
    access: ModelAccess,
) -> Route:
    """Return the route to a model for a client that supports `apis`, in its order of preference.

    A `base_url` wins over every gateway. Otherwise the gateway that `access` names is used, or else
    the first of `gateways` that can serve the model.
    """
    if access.base_url:
        return _with_credentials(_to_own_server(provider, model, apis, access.base_url), access)
    if provider in _NAME_PREFIXES:
        # A harness puts its own provider before a bare name, even one of another's models.
        provider = maker_of(model) or provider
    listed = ", ".join(map(str, gateways))
    if pinned := access.gateway:
        same_kind = [gateway for gateway in gateways if gateway.kind == pinned.kind]
        gateways = [pinned] if pinned.has_settings else same_kind
    if not gateways:
        raise ReevalError(
            Code.INVALID_OPTION,
            f'the model "{provider}/{model}" is pinned to {pinned}, which is not in the config\'s '
            f"gateway ({listed}). Add it there, or drop the pin.",
        )
    for gateway in gateways:
        if route := _through(gateway, provider, model, apis):
            return _with_credentials(_with_credentials(route, gateway), access)
    if provider in PROVIDERS:
        problem = f"over the {' or '.join(apis)} API. Set base_url, or use another gateway."
    else:
        problem = (
            f'as the provider "{provider}" is not known. {suggest(provider, PROVIDERS)} '
            "For any other, set base_url or add openrouter() or vercel() to gateway."
        )
    raise ReevalError(
        Code.UNSUPPORTED, f'{pinned or listed} cannot serve "{provider}/{model}" {problem}'
    )


def maker_of(model: str) -> str | None:
    """Return the provider that made a model, if the model's name shows it."""
    name = model.rpartition("/")[2]
    return next((maker for maker, start in _NAME_PREFIXES.items() if re.match(start, name)), None)


def native_api_first(provider: str, apis: Iterable[Api]) -> list[Api]:
    """Sort `apis` so that the provider's own API comes first.

    A gateway that translates between APIs loses some features, such as prompt caching.
    """
    own = PROVIDERS[provider].api if provider in PROVIDERS else None
    return sorted(apis, key=lambda api: api != own)


def unused_key_hint(gateways: Sequence[ModelGateway], variables: Mapping[str, str]) -> str:
    """Return a sentence for each gateway whose key is set but which the config does not list.

    Users may expect the key alone to switch the gateway on, so this is added when a key is missing.
    """
    return "".join(
        f" {service.key_variable} is set, but the config's gateway does not list {kind}."
        for kind, service in _GATEWAYS.items()
        if variables.get(service.key_variable) and all(kind != used.kind for used in gateways)
    )


def _through(gateway: ModelGateway, provider: str, model: str, apis: Sequence[Api]) -> Route | None:
    """Return the route through a gateway, or None if it cannot serve the model over these APIs."""
    if isinstance(gateway, CompanyGateway):
        route = _to_own_server(provider, model, apis, gateway.base_url)
        return replace(route, key_variable="", other_key_variable=None)
    if gateway.kind in _GATEWAYS:
        return _to_gateway(gateway.kind, provider, model, apis)
    if provider in PROVIDERS and PROVIDERS[provider].api in apis:
        return _to_provider(PROVIDERS[provider], model)
    return None


def _with_credentials(route: Route, declared: ModelAccess | ModelGateway) -> Route:
    """Return the route with the key and the headers of a declaration, in place of its own."""
    if key := getattr(declared, "key", None):
        route = replace(
            route, key_variable=key.variable, other_key_variable=None, key_required=True
        )
    replaced = set(map(str.lower, declared.headers))
    kept = {name: value for name, value in route.headers.items() if name.lower() not in replaced}
    return replace(route, headers=CustomHeaders(kept | declared.headers))


def _provider_named(name: str) -> Provider:
    """Return a known provider, or else assume OpenAI's API and a key named after the provider."""
    key_variable = re.sub(r"\W", "_", name).upper() + "_API_KEY"
    return PROVIDERS.get(name) or Provider("openai", "", name, key_variable)


def _to_provider(provider: Provider, model: str) -> Route:
    return Route(
        api=provider.api,
        provider=provider.price_list,
        model=model,
        base_url=provider.base_url,
        key_variable=provider.key_variable,
        other_key_variable=provider.other_key_variable,
    )


def _to_gateway(kind: str, provider: str, model: str, apis: Sequence[Api]) -> Route | None:
    service = _GATEWAYS[kind]
    api = next((api for api in apis if api in service.base_urls), None)
    if not api:
        return None
    name = f"{provider}/{model}"
    for pattern, spelling in service.spellings.items():
        name = re.sub(pattern, spelling, name)
    return Route(
        api=api,
        provider=service.price_list or _provider_named(provider).price_list,
        model=name,
        base_url=service.base_urls[api],
        gateway=kind,
        key_variable=service.key_variable,
        other_key_variable=service.other_key_variable,
    )


def _to_own_server(name: str, model: str, apis: Sequence[Api], base_url: str) -> Route:
    provider = _provider_named(name)
    api = next(api for api in (provider.api, "openai", *apis) if api in apis)
    given, _, query = base_url.partition("#")[0].partition("?")
    given = given.rstrip("/")
    root = re.sub(r"(?<!/)/v1(beta)?$" if api == "google" else r"(?<!/)/v1$", "", given)
    has_version = api == "openai" and root == given and re.search(r"(?<!/)/v\d", root)
    return replace(
        _to_provider(provider, model),
        api=api,
        base_url=root,
        query=query,
        has_version=bool(has_version),
        is_own_server=True,
        key_required=False,
    )
