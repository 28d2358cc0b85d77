"""The MCP servers that plugins bring, whose settings name variables as `${NAME}`."""

from __future__ import annotations

import dataclasses
import posixpath
import re
from collections.abc import Iterable, Iterator, Mapping

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.provision.content.plugins import ROOT_VARIABLE, PluginFolder
from pytest_reeval.provision.content.recipe import ContentRecipe
from pytest_reeval.spec.declared import Invalid
from pytest_reeval.spec.layout import McpServer
from pytest_reeval.spec.mcp import address_of
from pytest_reeval.spec.secrets import REFERENCE

_DOWNLOADERS = {"npx": "npm", "bunx": "npm", "uvx": "pypi", "pipx": "pypi"}


def check_servers(plugin: PluginFolder, recipe: ContentRecipe) -> Iterator[str]:
    """Refuse a server that could not start, and yield notes on the others."""
    for name, server in plugin.servers.items():
        title = f'the {plugin.name} plugin\'s MCP server "{name}"'
        joined = f"{plugin.name}:{name}"
        if joined in recipe.environment.mcp:
            problem = f"{title} would join mcp as {joined}, which mcp already names"
            raise ReevalError(Code.BAD_PART, f'{problem}: rename mcp["{joined}"]')
        recipe.require_transport(server.transport, title)
        try:
            _check_variables(server, recipe)
            _check_reach(server, recipe)
        except Invalid as error:
            message = f"{title} {error.problem}. {error.fix}"
            raise ReevalError(Code.BAD_PART, message.strip()) from None
        program = posixpath.basename(server.command)
        if (registry := _DOWNLOADERS.get(program)) and not plugin.build:
            problem = f"{title} runs {program}, which downloads a package when it starts"
            if recipe.egress.is_restricted and not any(registry in h for h in recipe.egress.allow):
                fix = "Add a build that installs it, or allow the registry in egress."
                raise ReevalError(Code.BAD_PART, f"{problem}. {fix}")
            yield f"{problem}. A build would install it once."


def refuse_similar_names(plugins: Iterable[PluginFolder], recipe: ContentRecipe) -> None:
    """Raise if two servers' names are equal after an agent has normalised them for its model."""
    names = list(recipe.environment.mcp)
    if not recipe.layout.loads_plugins:
        names += [f"{plugin.name}:{name}" for plugin in plugins for name in plugin.servers]
    seen: dict[str, str] = {}
    for name in names:
        first = seen.setdefault(re.sub(r"[^a-z0-9]", "_", name.lower()), name)
        if first != name:
            raise ReevalError(
                Code.BAD_PART,
                f'the MCP servers "{first}" and "{name}" differ only in case or punctuation, '
                "so an agent may take them for one: rename one",
            )


def _check_variables(server: McpServer, recipe: ContentRecipe) -> None:
    for found in REFERENCE.finditer("\n".join((server.command, *server.args))):
        if found[1] != ROOT_VARIABLE:
            raise Invalid(
                f"names {found[0]} in its command, where only ${{{ROOT_VARIABLE}}} is filled in",
                "Pass the variable through the server's env.",
            )
    settings = (server.url, *server.env.values(), *server.headers.values())
    for found in REFERENCE.finditer("\n".join(settings)):
        name, default = found.groups()
        if name != ROOT_VARIABLE and default is None and name not in recipe.agent_variables:
            raise Invalid(
                f"needs {name}, and a plugin is never given the host's variables",
                f"Declare {name} in the environment's env, "
                "or leave mcp out of only and declare the server in mcp.",
            )


def _check_reach(server: McpServer, recipe: ContentRecipe) -> None:
    if server.url and not REFERENCE.search(server.url):
        address = address_of(server.url)
        if address and not recipe.egress.permits(*address):
            raise Invalid(f"is at {address[0]}, which egress does not allow", "Add it to egress.")


def fill_in(server: McpServer, variables: Mapping[str, str]) -> McpServer:
    """Return the server with each `${NAME}` replaced by its value or its default."""

    def fill(text: str) -> str:
        return REFERENCE.sub(lambda found: variables.get(found[1]) or found[2] or "", text)

    return dataclasses.replace(
        server,
        command=fill(server.command),
        args=tuple(map(fill, server.args)),
        env={name: fill(value) for name, value in server.env.items()},
        url=fill(server.url),
        headers={name: fill(value) for name, value in server.headers.items()},
    )
