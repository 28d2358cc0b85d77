"""Model gateways: the ways to reach a model that a config can list."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Annotated, Literal

from pydantic import WithJsonSchema

from pytest_reeval.spec.declared import Declared, Invalid
from pytest_reeval.spec.secrets import Secret, secrets_in, text_or_secret, validated_mapping
from pytest_reeval.spec.validators import validated_by
from pytest_reeval.spec.values import Url

MAX_HEADER_CHARACTERS = 16_384

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_FRAMING_HEADER = re.compile(
    r"(accept|content|transfer)-encoding|content-length|(proxy-)?connection|proxy-authorization"
    r"|expect|host|keep-alive|te|trailer|upgrade",
    re.IGNORECASE,
)


class CustomHeaders(dict[str, str | Secret]):
    """The headers that a user adds to a model's requests. Their values are never shown."""

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self.items()))

    def over(self, weaker: CustomHeaders) -> CustomHeaders:
        """Return these headers, and those of `weaker` that have other names."""
        replaced = set(map(str.lower, self))
        kept = {name: value for name, value in weaker.items() if name.lower() not in replaced}
        return CustomHeaders(kept | self)

    @property
    def secrets(self) -> list[Secret]:
        return [secret for value in self.values() for secret in secrets_in(value)]

    def __repr__(self) -> str:
        return f"{{{', '.join(f'{name!r}: ...' for name in self)}}}"


def header_problem(value: str) -> str | None:
    """Return why text cannot be sent as a header's value, or None if it can."""
    if odd := re.search(r"[\x00-\x08\x0a-\x1f\x7f-\x9f\ud800-\udfff]", value):
        return f"has a line break or a control character at position {odd.end()}"
    if len(value) > MAX_HEADER_CHARACTERS:
        return f"is longer than {MAX_HEADER_CHARACTERS:,} characters"
    return None


def _host_secret(secret: Secret) -> Secret:
    if not secret.name or secret.hosts or secret.expose or secret.to != "agent":
        fix = 'Write secret("GATEWAY_TOKEN"). Its value is sent to the model\'s server alone.'
        raise Invalid(
            "must be a secret with a name, and no hosts, expose or to", fix, show_value=False
        )
    return secret


def _header(name: object, value: object) -> str | Secret:
    if _FRAMING_HEADER.fullmatch(str(name)):
        raise Invalid("is a header that the connection sets", "Leave it out.", show_value=False)
    checked = text_or_secret(value)
    if isinstance(checked, Secret):
        return _host_secret(checked)
    if problem := header_problem(checked := checked.strip()):
        raise Invalid(problem, show_value=False)
    return checked


def _headers(given: object) -> CustomHeaders:
    return CustomHeaders(validated_mapping("header", _header, _with_valid_names(given)))


def _with_valid_names(given: object) -> object:
    """Refuse a bad name without showing it, since it may be a whole "Name: value" line."""
    seen = set()
    for position, name in enumerate(given if isinstance(given, Mapping) else (), 1):
        if not isinstance(name, str) or not _HEADER_NAME.fullmatch(name):
            fix = 'A name has no spaces or colons, as in {"X-Team": "evals"}.'
            raise Invalid(f"has an invalid name in entry {position}", fix, show_value=False)
        if name.lower() in seen:
            raise Invalid(f"sets {name} twice", "Keep one spelling.", show_value=False)
        seen.add(name.lower())
    return given


def _key(given: object) -> Secret | None:
    match given:
        case None:
            return None
        case Secret() | {"kind": _}:
            return _host_secret(Secret.model_validate(given)).model_copy(update={"optional": False})
        # Other text may be the key itself, which an error about an unset variable would print.
        case str() if re.fullmatch(r"[A-Z_][A-Z0-9_]*", given):
            return Secret(name=given)
    raise Invalid(
        'must name a variable, as "GATEWAY_KEY" or secret("gateway_key") do',
        "Set the key itself in the environment or .env.local.",
        show_value=False,
    )


HeadersOption = Annotated[CustomHeaders, validated_by(_headers), WithJsonSchema({"type": "object"})]
"""The type of the `headers` of a harness, a judge or a gateway."""

KeyOption = Annotated[
    Secret | None, validated_by(_key), WithJsonSchema({"type": ["string", "object", "null"]})
]
"""The type of `key`, which names the variable that holds an API key."""


class ModelGateway(Declared):
    """A way to reach models: each provider's own API, a cloud, or a service such as OpenRouter.

    An instance of this class itself stands for the config's gateways of its `kind`.

    Args:
        headers: Headers to add to every request through this gateway, each as text or a
            `secret()`. They are added on your machine, so no sandbox sees them.
    """

    kind: str
    headers: HeadersOption = CustomHeaders()

    def __str__(self) -> str:
        return f"{self.called or self.kind}()"

    def __hash__(self) -> int:
        # A kind may have a mapping among its fields, and routes are keys of dicts.
        return hash(self.kind)

    @property
    def has_settings(self) -> bool:
        fields = type(self).model_fields
        return any(value != fields[name].default for name, value in self if name != "kind")


class Direct(ModelGateway):
    """Reach each model at its provider's own API, with that provider's key. This is the default.

    Example:
        ```python
        from pytest_reeval import claude_code, direct

        harness = claude_code("claude-sonnet-5-6", gateway=direct())
        ```
    """

    kind: Literal["direct"] = "direct"


class OpenRouter(ModelGateway):
    """Reach models through OpenRouter.

    Args:
        key: The variable that holds the key. The default is `OPENROUTER_API_KEY`.

    Example:
        ```python
        from pytest_reeval import opencode, openrouter

        harness = opencode("openai/gpt-5.5", gateway=openrouter())
        ```
    """

    kind: Literal["openrouter"] = "openrouter"
    key: KeyOption = None

    called = "openrouter"


class Vercel(ModelGateway):
    """Reach models through Vercel AI Gateway.

    Args:
        key: The variable that holds the key. The default is `AI_GATEWAY_API_KEY`.

    Example:
        ```python
        from pytest_reeval import opencode, vercel

        harness = opencode("openai/gpt-5.5", gateway=vercel())
        ```
    """

    kind: Literal["vercel"] = "vercel"
    key: KeyOption = None


class CompanyGateway(ModelGateway):
    """Reach models through a server that your company runs, such as a LiteLLM proxy.

    No provider's key is sent to it.

    Args:
        base_url: The server's address. It may have a query, which is added to every request.
        key: The variable that holds the server's key. The default is `ANTHROPIC_AUTH_TOKEN`, if
            that is set and is for this server.

    Example:
        ```python
        from pytest_reeval import claude_code, company_gateway, secret

        gateway = company_gateway(
            "https://llm.example.com", key="LLM_KEY", headers={"X-Team": secret("TEAM_TOKEN")}
        )
        harness = claude_code("corp-claude", gateway=gateway)
        ```
    """

    kind: Literal["company"] = "company"
    base_url: Url
    key: KeyOption = None

    called = "company_gateway"
    positional = ("base_url",)


class CloudGateway(ModelGateway):
    """The base of gateways that are a cloud, whose requests carry that cloud's credentials."""


class ProjectGateways(tuple[ModelGateway, ...]):
    """A project's gateways, with its variables. Which keys are set also bears on a route."""

    variables: Mapping[str, str]

    @classmethod
    def of(cls, gateways: Iterable[ModelGateway], variables: Mapping[str, str]) -> ProjectGateways:
        listed = cls(gateways)
        listed.variables = variables
        return listed


DEFAULT_GATEWAYS = (Direct.model_construct(),)
