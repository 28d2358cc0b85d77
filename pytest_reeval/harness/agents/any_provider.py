"""The base of agents that take a model of any provider, and speak that provider's own API."""

from __future__ import annotations

from typing import ClassVar, Literal, Self

from pydantic import model_validator

from pytest_reeval.common import default_models
from pytest_reeval.harness.cli import CliHarness
from pytest_reeval.spec.declared import Invalid
from pytest_reeval.spec.models import Api, Route

WireFormat = Literal["anthropic", "google", "responses", "chat"]
"""The format of a model's requests. Servers that are "OpenAI-compatible" speak "chat"."""


class AnyProviderHarness(CliHarness):
    """An agent whose `model` is "provider/name".

    At a `base_url` or a company's gateway, a bare name is asked for over OpenAI's API.
    """

    provider = "openai"
    apis: ClassVar[tuple[Api, ...]] = ("openai", "anthropic", "google")

    @model_validator(mode="after")
    def _provider_is_named(self) -> Self:
        is_own_server = self.base_url or (self.gateway and self.gateway.kind == "company")
        if "/" not in self.model and not is_own_server:
            example = f"anthropic/{default_models.CLAUDE}"
            raise Invalid(f'needs a model such as "{example}", or a base_url')
        return self

    def wire(self, route: Route) -> WireFormat:
        """Return the format in which to call the model."""
        if route.api == "anthropic" or route.api == "google":
            return route.api
        is_openai = self.model.startswith("openai/") and (route.gateway == "direct" or route.cloud)
        return "responses" if is_openai else "chat"
