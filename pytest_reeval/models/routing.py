"""Who serves a model, at which address, and with which key."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from pytest_reeval.common.errors import Code, ReevalError, suggest
from pytest_reeval.spec.gateways import ModelGateway
from pytest_reeval.spec.models import Api, Route


@dataclass(frozen=True)
class Provider:
    """A maker of models, with an API of its own."""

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

_MAKERS = {
    "anthropic": r"claude-",
    "openai": r"gpt-\d|o\d+(-|$)",
    "google": r"gemini-",
    "xai": r"grok-",
}
"""How the names of the models start that only their maker has."""


@dataclass(frozen=True, kw_only=True)
class _Reseller:
    """A service that serves many providers' models, each named `provider/model`, for one key."""

    base_urls: Mapping[Api, str]
    spellings: Mapping[str, str]
    """Where its names differ from the providers' own: patterns, and what replaces them."""

    price_list: str | None
    """None if it charges each provider's own prices."""

    key_variable: str
    other_key_variable: str | None = None


_DOTTED_CLAUDE = {r"^(anthropic/\D+\d)-(\d)\b": r"\1.\2"}


_RESELLERS = {
    "openrouter": _Reseller(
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
    "vercel": _Reseller(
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
    pinned: ModelGateway | None,
    base_url: str | None,
) -> Route:
    """The way to a model for a client that speaks `apis`, which are in its order of preference."""
    if base_url:
        return _to_own_server(provider, model, apis, base_url)
    if provider in _MAKERS:
        # A harness puts its own maker before a bare name.
        provider = maker_of(model) or provider
    listed = ", ".join(map(str, gateways))
    if pinned and pinned not in gateways:
        raise ReevalError(
            Code.INVALID_OPTION,
            f'the model "{provider}/{model}" is pinned to {pinned}, which is not in the config\'s '
            f"gateway ({listed}). Add it there, or drop the pin.",
        )
    for gateway in [pinned] if pinned else gateways:
        if gateway.kind == "direct":
            route = _to_provider(provider, model, apis)
        else:
            route = _to_reseller(gateway.kind, provider, model, apis)
        if route:
            return route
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
    name = model.rpartition("/")[2]
    return next((maker for maker, start in _MAKERS.items() if re.match(start, name)), None)


def own_first(provider: str, apis: Iterable[Api]) -> list[Api]:
    """A gateway that translates between formats loses some things, such as prompt caching."""
    own = PROVIDERS[provider].api if provider in PROVIDERS else None
    return sorted(apis, key=lambda api: api != own)


def unused_key_hint(gateways: Sequence[ModelGateway], variables: Mapping[str, str]) -> str:
    """What to add when a key is missing: a gateway's key does nothing by being set."""
    return "".join(
        f" {reseller.key_variable} is set, but the config's gateway does not list {kind}."
        for kind, reseller in _RESELLERS.items()
        if variables.get(reseller.key_variable) and all(kind != used.kind for used in gateways)
    )


def _provider_named(name: str) -> Provider:
    """A provider that is not known speaks OpenAI's API, and has a key named after it."""
    key_variable = re.sub(r"\W", "_", name).upper() + "_API_KEY"
    return PROVIDERS.get(name) or Provider("openai", "", name, key_variable)


def _to_provider(name: str, model: str, apis: Sequence[Api]) -> Route | None:
    provider = PROVIDERS.get(name)
    if not provider or provider.api not in apis:
        return None
    return Route(
        api=provider.api,
        provider=provider.price_list,
        model=model,
        base_url=provider.base_url,
        key_variable=provider.key_variable,
        other_key_variable=provider.other_key_variable,
    )


def _to_reseller(kind: str, provider: str, model: str, apis: Sequence[Api]) -> Route | None:
    reseller = _RESELLERS[kind]
    api = next((api for api in apis if api in reseller.base_urls), None)
    if not api:
        return None
    name = f"{provider}/{model}"
    for pattern, spelling in reseller.spellings.items():
        name = re.sub(pattern, spelling, name)
    return Route(
        api=api,
        provider=reseller.price_list or _provider_named(provider).price_list,
        model=name,
        base_url=reseller.base_urls[api],
        gateway=kind,
        key_variable=reseller.key_variable,
        other_key_variable=reseller.other_key_variable,
    )


def _to_own_server(name: str, model: str, apis: Sequence[Api], base_url: str) -> Route:
    provider = _provider_named(name)
    api = next(api for api in (provider.api, "openai", *apis) if api in apis)
    given = base_url.rstrip("/")
    root = re.sub(r"(?<!/)/v1(beta)?$" if api == "google" else r"(?<!/)/v1$", "", given)
    has_version = api == "openai" and root == given and re.search(r"(?<!/)/v\d", root)
    return Route(
        api=api,
        provider=provider.price_list,
        model=model,
        base_url=root,
        has_version=bool(has_version),
        key_variable=provider.key_variable,
        other_key_variable=provider.other_key_variable,
        key_required=False,
    )
