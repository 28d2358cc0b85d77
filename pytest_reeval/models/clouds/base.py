"""What the module of each cloud must provide."""

from __future__ import annotations

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar
from urllib.parse import urlsplit

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.clouds.credentials import Credentials
from pytest_reeval.models.loose_json import Json
from pytest_reeval.network.connection import Converter
from pytest_reeval.network.peers import Headers
from pytest_reeval.spec.clouds import Cloud
from pytest_reeval.spec.declared import Origin, current_origin
from pytest_reeval.spec.models import Api, Route

C = TypeVar("C", bound=Cloud)

SNAPSHOTS = {
    "claude-haiku-4-5": "20251001",
    "claude-sonnet-4-5": "20250929",
    "claude-opus-4-5": "20251101",
    "claude-opus-4-1": "20250805",
}
"""The dates of the older models that Bedrock and Vertex know only with their date."""


@dataclass(frozen=True)
class CloudRequest:
    """A request as a cloud takes it, before it is authorised."""

    path: str
    headers: Headers
    body: Json

    convert: Converter | None = None
    """Turns the reply into the API's ordinary format, if it comes in another."""


class CloudAdapter(ABC, Generic[C]):
    """Names a cloud's models, and turns a request in an API's ordinary format into the cloud's."""

    title: ClassVar[str]
    price_list: ClassVar[str]

    requirement: ClassVar[str]
    libraries: ClassVar[tuple[str, ...]]
    """The package in the cloud's extra, and the modules that it installs."""

    apis: ClassVar[Mapping[str, Api]] = {"anthropic": "anthropic", "openai": "openai"}
    """The providers whose models the cloud serves, with the API of each."""

    api_paths: ClassVar[str]
    """A pattern for the ends of the URLs that the cloud's console shows, which we add ourselves."""

    model_fix: ClassVar[str]
    access_fix: ClassVar[str]

    def __init__(self, gateway: C) -> None:
        self.gateway = gateway

    @property
    @abstractmethod
    def place(self) -> str:
        """Where the models are, in words such as "in us-east-1"."""

    @property
    @abstractmethod
    def sign_in(self) -> str:
        """What the user can do to get credentials, as a sentence without its full stop."""

    @abstractmethod
    def key_variables(self, api: Api) -> tuple[str, ...]:
        """Return the variables that may hold an API key, which then replaces the chain."""

    @abstractmethod
    def chain_arguments(self, api: Api) -> tuple[str, ...]:
        """Return the arguments of the cloud's function in `credential_chains.py`."""

    @abstractmethod
    def with_defaults(self, variables: Mapping[str, str]) -> C:
        """Return the gateway with unset options read from variables. Raise if one is missing."""

    @abstractmethod
    def own_url(self, route: Route) -> str:
        """Return the cloud's address for a model."""

    @abstractmethod
    def adapt(self, route: Route, path: str, headers: Headers, body: Json) -> CloudRequest:
        """Rewrite a request to one of the API's ordinary paths."""

    @abstractmethod
    def key_header(self, route: Route, key: str) -> tuple[bytes, bytes]:
        """Return the header that carries an API key."""

    async def authorize(
        self, route: Route, target: str, headers: Headers, body: bytes, credentials: Credentials
    ) -> Headers:
        """Return the headers that authorise a request with credentials from the chain."""
        return [bearer(credentials.token)]

    def usual_id(self, model: str) -> str:
        """Return the cloud's id for a model that `models` does not list."""
        return model

    def model_id(self, model: str) -> str:
        listed = self.listed(model)
        return listed or self.usual_id(model)

    def listed(self, model: str) -> str | None:
        """Return the id that `models` gives for a name, or for its family, such as "haiku"."""
        models = self.gateway.models
        models = {name.partition("/")[2]: id for name, id in models.items()} | models
        family = re.match(r"claude-([a-z]+)-", model)
        return models.get(model) or (models.get(family[1]) if family else None)

    def price_names(self, asked: str, served: str) -> tuple[str, ...]:
        """Return the names under which the cloud's price list may have a model, best first."""
        return (asked,) if served == self.listed(asked) else (served, asked)

    def price_factor(self, model: str) -> float:
        """Return what the listed price is multiplied by in the gateway's region."""
        return 1

    def url(self, route: Route) -> str:
        """Return the address to which the paths from `adapt` are added."""
        if not self.gateway.base_url:
            return self.own_url(route)
        given = re.split("[?#]", self.gateway.base_url)[0].rstrip("/")
        return re.sub(f"(?<!/)({self.api_paths})$", "", given)

    def query(self) -> str:
        """Return the query of `base_url`, which is added to every request."""
        return urlsplit(self.gateway.base_url or "").query

    def _with(self, option: str, variables: Mapping[str, str], *names: str) -> C:
        """Return the gateway with an unset option read from the first of these variables."""
        name = next((name for name in names if variables.get(name)), None)
        if getattr(self.gateway, option) or not name:
            return self.gateway
        origin = Origin(name, current_origin().folder)
        checked = type(self.gateway).from_data({option: variables[name].strip()}, origin)
        return self.gateway.model_copy(update={option: getattr(checked, option)})

    def _missing(self, option: str, variable: str) -> ReevalError:
        message = f"{self.gateway} has no {option}. Give it {option}, or set {variable}."
        return ReevalError(Code.INVALID_OPTION, message)


def bearer(token: str) -> tuple[bytes, bytes]:
    return b"authorization", f"Bearer {token}".encode()


def encode(body: Json) -> bytes:
    return json.dumps(body, separators=(",", ":")).encode()
