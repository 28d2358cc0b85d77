"""The MCP servers that an environment can declare."""

from __future__ import annotations

import re
from typing import Annotated, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import AfterValidator, Field, model_validator

from pytest_reeval.common.secret_names import looks_secret
from pytest_reeval.spec.declared import Declared, Invalid, must
from pytest_reeval.spec.egress import USERS_MACHINE, is_loopback
from pytest_reeval.spec.mock import Mock
from pytest_reeval.spec.secrets import (
    REFERENCE,
    Secret,
    Variables,
    mapping_of,
    secrets_in,
    text_or_secret,
)
from pytest_reeval.spec.validators import one_of
from pytest_reeval.spec.values import Text


def address_of(url: str) -> tuple[str, int] | None:
    """Return a server's host and port, or None if it is in the sandbox. Raise `Invalid` if bad."""
    try:
        parts = urlsplit(url)
        port = parts.port or {"http": 80, "https": 443}[parts.scheme]
    except (ValueError, KeyError):
        raise Invalid("must be an http(s) URL", show_value=False) from None
    if not parts.hostname or "@" in parts.netloc:
        raise Invalid("must have a host and no password", "Use headers.", show_value=False)
    return None if is_loopback(parts.hostname) else (parts.hostname, port)


def _url(url: str) -> str:
    address_of(url)
    return url


def _header(key: object, value: object) -> str | Secret:
    name = str(key)
    if not re.fullmatch(r"[\w-]+", name, re.ASCII):
        raise Invalid("is not a header's name", show_value=False)
    checked = text_or_secret(value)
    if isinstance(checked, Secret):
        if not checked.name or checked.to == "checks":
            problem = 'must be a secret for the agent, with a name: secret("DOCS_TOKEN")'
            raise Invalid(problem, show_value=False)
    elif not checked.isprintable():
        raise Invalid("must be one line", show_value=False)
    elif not REFERENCE.search(checked) and (
        looks_secret(name) or name.lower() in ("authorization", "cookie")
    ):
        fix = 'Write "Bearer ${DOCS_TOKEN}" or secret("DOCS_TOKEN"), naming a host variable.'
        raise Invalid("is a literal string", fix, show_value=False)
    return checked


_Headers = Annotated[dict[str, str | Secret], mapping_of("header", _header)]


class Stdio(Declared):
    """An MCP server that the agent starts in the sandbox.

    Args:
        command: The program to start. It must be in the sandbox.
        args: The program's arguments.
        env: Further variables for the server, each as text or a `secret()`.

    Example:
        ```python
        from pytest_reeval import Environment, mcp

        server = mcp.stdio("node", ["server.js"], env={"MODE": "test"})
        tools = Environment("tools", mcp={"stock": server})
        ```
    """

    kind: Literal["stdio"] = "stdio"
    command: Text
    args: Annotated[tuple[str, ...], must("be a list of strings")] = ()
    env: Variables = Field(default_factory=dict)

    called = "mcp.stdio"
    positional = ("command", "args")

    @property
    def secrets(self) -> list[Secret]:
        return [value for value in self.env.values() if isinstance(value, Secret)]

    @model_validator(mode="after")
    def _runs_as_the_agent(self) -> Self:
        if any(secret.to == "checks" for secret in self.secrets):
            problem = "has a secret that is for checks, but it is the agent that starts a server"
            raise Invalid(problem, 'Drop to="checks".', show_value=False)
        return self


class Remote(Declared):
    """The base of MCP servers that are reached at a URL.

    Args:
        url: The server's address. Every egress policy allows its host and port.
        headers: Headers to send, each as text or a `secret()`. A `${NAME}` in the text stands for
            that variable of your machine, whose value stays outside the sandbox.
    """

    url: Annotated[Text, AfterValidator(_url)]
    headers: _Headers = Field(default_factory=dict)

    positional = ("url",)

    @property
    def secrets(self) -> list[Secret]:
        return [secret for value in self.headers.values() for secret in secrets_in(value)]

    @model_validator(mode="after")
    def _can_protect_its_secrets(self) -> Self:
        if all(secret.expose for secret in self.secrets):
            return self
        if not (address := address_of(self.url)):
            problem = "is inside the sandbox, so a secret in its headers cannot be kept out"
            raise Invalid(problem, 'Pass it as secret("NAME", expose=True).', show_value=False)
        if urlsplit(self.url).scheme == "http" and address[0] != USERS_MACHINE:
            raise Invalid("would send a secret unencrypted", "Use https.", show_value=False)
        return self


class Http(Remote):
    """An MCP server that is reached over streamable HTTP.

    Example:
        ```python
        from pytest_reeval import Environment, mcp

        server = mcp.http("https://example.com/mcp", headers={"Authorization": "Bearer ${DOCS}"})
        tools = Environment("tools", mcp={"docs": server})
        ```
    """

    kind: Literal["http"] = "http"

    called = "mcp.http"


class Sse(Remote):
    """An MCP server that is reached over server-sent events.

    Example:
        ```python
        from pytest_reeval import Environment, mcp

        tools = Environment("tools", mcp={"events": mcp.sse("https://example.com/sse")})
        ```
    """

    kind: Literal["sse"] = "sse"

    called = "mcp.sse"


class mcp:
    """The kinds of MCP server that an environment can have: `stdio`, `http`, `sse` and `mock`.

    Example:
        ```python
        from pytest_reeval import Environment, mcp

        tools = Environment("tools", mcp={"stock": mcp.stdio("node", ["server.js"])})
        ```
    """

    stdio = Stdio
    http = Http
    sse = Sse
    mock = Mock


AnyServer = Stdio | Http | Sse | Mock

_Name = Annotated[
    str,
    Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_.:-]*$"),
    must("be named in letters, digits, _ or -"),
]
_BY_KIND = one_of("kind", get_args(AnyServer), 'mcp.stdio("node", ["a.js"])')
Servers = dict[_Name, Annotated[AnyServer, _BY_KIND]]
