"""The base of agents whose CLI can sign in to its vendor's subscription."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Self

from pydantic import BeforeValidator, model_validator

from pytest_reeval.harness.cli import CliHarness
from pytest_reeval.models.routing import maker_of
from pytest_reeval.models.subscriptions import SUBSCRIPTIONS, with_login
from pytest_reeval.spec.declared import Invalid
from pytest_reeval.spec.gateways import DEFAULT_GATEWAYS, ModelGateway
from pytest_reeval.spec.models import Route
from pytest_reeval.spec.secrets import Secret


def _login(given: object) -> Secret | None:
    if given is None:
        return None
    # No value is shown, since it may be the token itself.
    if not isinstance(given, Secret | Mapping):
        fix = "Write secret(NAME, expose=True), or {kind: secret, name: NAME, expose: true}."
        raise Invalid("must be a secret that names the token's variable", fix, show_value=False)
    secret = Secret.model_validate(given)
    if not secret.expose:
        raise Invalid(
            "must be a secret with expose=True",
            "Only the vendor's own CLI may hold a subscription's token, so the real token goes "
            "into the sandbox, where the agent can read it. To keep it outside, use an API key.",
            show_value=False,
        )
    if secret.optional or secret.to != "agent":
        raise Invalid(
            "must be a secret with no optional or to", "Leave that out.", show_value=False
        )
    return secret


class LoginHarness(CliHarness):
    """A `CliHarness` that is given either a placeholder for a key, or a subscription's token.

    Args:
        login: A `secret(NAME, expose=True)` with the token of your subscription, to use in place of
            an API key. The agent can read the token, so the default egress becomes "deny-all".
    """

    login: Annotated[Secret | None, BeforeValidator(_login)] = None

    @model_validator(mode="after")
    def _login_is_for_the_vendor(self) -> Self:
        if not self.login:
            return self
        named = self.model.partition("/")[0] if "/" in self.model else maker_of(self.model)
        if named not in (None, self.provider):
            problem = f"a model of {named}"
        elif self.key or "authorization" in map(str.lower, self.headers):
            problem = "a key" if self.key else "an Authorization header"
        elif self.gateway and self.gateway.kind != "direct":
            problem = f"the gateway {self.gateway}"
        else:
            return self
        fix = f"A subscription is used with {self.provider} alone, and in place of a key. Drop one."
        raise Invalid(f"has both login and {problem}", fix, show_value=False)

    @property
    def login_variable(self) -> str | None:
        return (self.login.name or SUBSCRIPTIONS[self.apis[0]].variable) if self.login else None

    def routes(self, gateways: Sequence[ModelGateway]) -> tuple[Route, ...]:
        if not (variable := self.login_variable):
            return super().routes(gateways)
        # The config's other gateways are for keys, and must never see the token.
        direct = [gateway for gateway in gateways if gateway.kind == "direct"]
        (route,) = super().routes(direct or DEFAULT_GATEWAYS)
        return (with_login(route, variable),)
