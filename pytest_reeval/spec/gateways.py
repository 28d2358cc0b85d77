"""Model gateways: the ways to reach a model that a config can list."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Annotated, Literal, get_args

from pydantic import AfterValidator, BeforeValidator

from pytest_reeval.common.errors import suggest
from pytest_reeval.spec.declared import Declared, Invalid, Unknown
from pytest_reeval.spec.values import ONE_OR_MORE

_Kind = Literal["direct", "openrouter", "vercel"]


class ModelGateway(Declared):
    """A way to reach models: each provider's own API, or a service such as OpenRouter."""

    kind: _Kind

    def __str__(self) -> str:
        return f"{self.kind}()"


def direct() -> ModelGateway:
    """Reach each model at its provider's own API, with that provider's key. This is the default.

    Example:
        ```python
        from pytest_reeval import claude_code, direct

        harness = claude_code("claude-sonnet-5-6", gateway=direct())
        ```
    """
    return ModelGateway.model_construct(kind="direct")


def openrouter() -> ModelGateway:
    """Reach models through OpenRouter, with the key in `OPENROUTER_API_KEY`.

    The config's `gateway` must list it too.

    Example:
        ```python
        from pytest_reeval import opencode, openrouter

        harness = opencode("openai/gpt-5.5", gateway=openrouter())
        ```
    """
    return ModelGateway.model_construct(kind="openrouter")


def vercel() -> ModelGateway:
    """Reach models through Vercel AI Gateway, with the key in `AI_GATEWAY_API_KEY`.

    The config's `gateway` must list it too.

    Example:
        ```python
        from pytest_reeval import opencode, vercel

        harness = opencode("openai/gpt-5.5", gateway=vercel())
        ```
    """
    return ModelGateway.model_construct(kind="vercel")


def _from_its_name(value: object) -> object:
    data = {"kind": value} if isinstance(value, str) else value
    kinds = get_args(_Kind)
    if isinstance(data, Mapping) and (kind := data.get("kind", "direct")) not in kinds:
        raise Unknown("gateway", kind, suggest(str(kind), kinds))
    if not isinstance(data, Mapping | ModelGateway):
        raise Invalid(f"must be one of {', '.join(kinds)}")
    return data


def _each_once(gateways: tuple[ModelGateway, ...]) -> tuple[ModelGateway, ...]:
    if not gateways or len(set(gateways)) < len(gateways):
        raise Invalid("must list one or more gateways, each once")
    return gateways


AnyGateway = Annotated[ModelGateway, BeforeValidator(_from_its_name)]


Gateways = Annotated[tuple[AnyGateway, ...], ONE_OR_MORE, AfterValidator(_each_once)]


DEFAULT_GATEWAYS = (direct(),)
