"""Build the route to a model on a cloud."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.clouds.azure import AzureAdapter
from pytest_reeval.models.clouds.base import CloudAdapter
from pytest_reeval.models.clouds.bedrock import BedrockAdapter
from pytest_reeval.models.clouds.vertex import VertexAdapter
from pytest_reeval.spec.gateways import CloudGateway, ModelGateway
from pytest_reeval.spec.models import Api, Route

_ADAPTERS: dict[str, type[CloudAdapter[Any]]] = {
    "bedrock": BedrockAdapter,
    "vertex": VertexAdapter,
    "azure": AzureAdapter,
}


def adapter_for(cloud: CloudGateway | None) -> CloudAdapter[Any]:
    assert cloud
    return _ADAPTERS[cloud.kind](cloud)


def cloud_route(
    cloud: CloudGateway, provider: str, model: str, apis: Sequence[Api]
) -> Route | None:
    """Return the route to a model, or None if the cloud does not offer it over one of `apis`.

    The route has no address until `with_address` has read the variables.
    """
    adapter = adapter_for(cloud)
    # Each cloud serves other makers' models over OpenAI's API, under ids that cannot be guessed.
    api = adapter.apis.get(provider) or ("openai" if adapter.listed(model) else None)
    if not api or api not in apis:
        return None
    first, second, *_ = *adapter.key_variables(api), "", ""
    return Route(
        api=api,
        provider=adapter.price_list,
        model=model,
        base_url="",
        gateway=cloud.kind,
        cloud=cloud,
        key_variable=first,
        other_key_variable=second or None,
        key_required=False,
    )


def with_address(route: Route, variables: Mapping[str, str]) -> Route:
    """Complete a cloud's route from the variables, and return any other route as it is.

    The result has its region and its address, and a key variable only if that is what it will use.
    """
    if not route.cloud:
        return route
    adapter = adapter_for(adapter_for(route.cloud).with_defaults(variables))
    usable = (name for name in route.key_variables if route.key_required or variables.get(name))
    return replace(
        route,
        cloud=adapter.gateway,
        base_url=adapter.url(route),
        query=adapter.query(),
        key_variable=next(usable, ""),
        other_key_variable=None,
    )


def listed_ids(gateways: Sequence[ModelGateway], model: object) -> list[str]:
    """Return the ids that the clouds' `models` give for a harness's or a judge's model."""
    name = str(model).removesuffix("[1m]").split("/", 1)[-1]
    clouds = (adapter_for(each) for each in gateways if isinstance(each, CloudGateway))
    return [id for cloud in clouds if (id := cloud.listed(name))]


def served_name(route: Route, named: str | None) -> str | None:
    """Return the model that a reply names. A reply may only repeat the id that it was asked for."""
    is_an_echo = route.cloud and named == adapter_for(route.cloud).model_id(route.model)
    return route.model if is_an_echo else named


def lacks_web_tools(route: Route) -> bool:
    """Return whether a cloud lacks the web search that the model's own provider runs."""
    return bool(route.cloud) and (route.gateway == "bedrock" or route.api == "openai")


def uses_chain(route: Route) -> bool:
    """Return whether a route from `with_address` needs credentials from its cloud's library."""
    has_own = any(name.lower() in ("authorization", "api-key") for name in route.headers)
    return bool(route.cloud) and not (route.key_variable or has_own)


def check_setup(route: Route, variables: Mapping[str, str]) -> None:
    """Raise if a cloud's route lacks an option or its library. This makes no request."""
    if not route.cloud or not uses_chain(with_address(route, variables)):
        return
    adapter = adapter_for(route.cloud)
    if not all(map(_is_installed, adapter.libraries)):
        message = (
            f"{route.cloud} needs a library to get its credentials, which is in the extra "
            f'pytest-reeval[{route.gateway}]. Run: pip install "{adapter.requirement}"'
        )
        other = f", or set an API key in {route.key_variable}." if route.key_variable else ""
        raise ReevalError(Code.EXTRA_MISSING, message + other)


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:
        return False
