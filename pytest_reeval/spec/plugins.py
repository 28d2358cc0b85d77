"""Plugins in Claude Code's layout, and where they come from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from pytest_reeval.spec.declared import Declared, Invalid
from pytest_reeval.spec.layout import PluginPart
from pytest_reeval.spec.sources import GitSource, NpmSource, Ref, Token, locate_repository
from pytest_reeval.spec.validators import NOT_EMPTY, InnerPath, one_of
from pytest_reeval.spec.values import ONE_OR_MORE, HostPath, Text


class Build(Declared):
    """Commands that run in the plugin's folder while the image is built."""

    run: Annotated[tuple[Text, ...], ONE_OR_MORE, NOT_EMPTY]
    cwd: InnerPath = "."


def _commands_as_build(value: object) -> object:
    return {"run": value} if isinstance(value, str | list | tuple) else value


class Plugin(Declared):
    kind: Literal["plugin"] = "plugin"
    only: Annotated[tuple[PluginPart, ...], ONE_OR_MORE, NOT_EMPTY] | None = None
    build: Annotated[Build, BeforeValidator(_commands_as_build)] | None = None


class LocalPlugin(Plugin):
    source: Literal["local"] = "local"
    path: HostPath

    called = "plugin.local"
    positional = ("path",)

    @property
    def address(self) -> str:
        return str(self.path)


class GitPlugin(GitSource, Plugin):
    source: Literal["git"] = "git"

    called = "plugin.git"


class NpmPlugin(NpmSource, Plugin):
    source: Literal["npm"] = "npm"

    called = "plugin.npm"


def _entry_in_marketplace(spec: str) -> str:
    entry, _, marketplace = spec.partition("@")
    if not entry or not marketplace or ":" in entry:
        problem = 'must be name@marketplace, such as "lint@github:acme/tools"'
        raise Invalid(problem, show_value=False)
    return f"{entry}@{locate_repository(marketplace)}"


class MarketplacePlugin(Plugin):
    source: Literal["marketplace"] = "marketplace"
    spec: Annotated[Text, AfterValidator(_entry_in_marketplace)]
    ref: Ref | None = None
    token: Token | None = None

    called = "plugin.marketplace"
    positional = ("spec",)

    @property
    def address(self) -> str:
        return f"{self.spec}#{self.ref}" if self.ref else self.spec


class plugin:
    local: Callable[..., LocalPlugin] = LocalPlugin
    git: Callable[..., GitPlugin] = GitPlugin
    npm: Callable[..., NpmPlugin] = NpmPlugin
    marketplace: Callable[..., MarketplacePlugin] = MarketplacePlugin


AnyPlugin = LocalPlugin | GitPlugin | NpmPlugin | MarketplacePlugin

_BY_SOURCE = one_of(
    "source",
    {"local": LocalPlugin, "git": GitPlugin, "npm": NpmPlugin, "marketplace": MarketplacePlugin},
    'plugin.local("plugins/review")',
)
Plugins = Annotated[tuple[Annotated[AnyPlugin, _BY_SOURCE], ...], ONE_OR_MORE]
