"""The work on the host that all the attempts of a recipe share: fetches, archives, the image."""

from __future__ import annotations

import asyncio
import posixpath
import shlex
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from pytest_reeval.provision.cache import cached, digest
from pytest_reeval.provision.contents import Contents
from pytest_reeval.provision.engines import on_each, once_it_answers
from pytest_reeval.provision.parcel import Parcel, pack
from pytest_reeval.provision.plugins import Plugin
from pytest_reeval.provision.problems import about
from pytest_reeval.provision.recipe import Recipe
from pytest_reeval.provision.tree import Tree, write_folder
from pytest_reeval.spec.backend import ImageLayer
from pytest_reeval.spec.errors import Code
from pytest_reeval.spec.host import Host
from pytest_reeval.spec.plugins import AnyPlugin
from pytest_reeval.spec.skills import AnySkill, InlineSkill

_BIG_BYTES = 4 * 2**20


@dataclass(frozen=True, kw_only=True)
class Prepared:
    """Made of JSON, so that `host.once` can share it."""

    image: str

    digest: str
    """Of the environment's content: not of where the host keeps it, nor of secrets' values."""

    tree: str | None
    """The id of the workspace's git tree."""

    parcel: Parcel
    skills: list[str]
    preloaded: list[str]
    commands: list[str]

    plugins: dict[str, str]
    """Each plugin's folder in the sandbox."""

    plugin_servers: dict[str, dict[str, Any]]
    """By plugin and by name, the fields of each `Server`, with its variables not filled in."""

    is_big: bool
    """Starting from a snapshot of the files is quicker than unpacking them."""


async def prepare(recipe: Recipe, host: Host) -> Prepared:
    """Prepare every engine that answers. The image is that of the first."""

    async def work() -> dict[str, Any]:
        return asdict(await on_each(recipe, host, prepare_engine))

    return Prepared(**await host.once(f"prepare {recipe.key}", work))


async def prepare_engine(recipe: Recipe, host: Host) -> Prepared:
    """For one of `recipe.per_engine`."""

    async def work() -> dict[str, Any]:
        return asdict(await _prepare(recipe, host))

    await recipe.backend.reach()
    return Prepared(**await once_it_answers(host, f"prepare engine {recipe.key}", work))


async def _prepare(recipe: Recipe, host: Host) -> Prepared:
    environment = recipe.environment
    tree, archives = None, []
    if environment.workspace:
        from pytest_reeval.provision.workspace import export

        tree, archive = await export(environment.workspace, recipe.eval_files, host)
        archives.append([archive, "."])

    fetched = await _fetch_parts(recipe, host)
    # The plan has checked all that is local, so a mistake now lies in what was fetched.
    with about(f"environment {environment.name}", Code.FETCH_FAILED if fetched else None):
        contents = await asyncio.to_thread(Contents, recipe, fetched)
        parcel = await asyncio.to_thread(pack, contents.tree, host)
        layers = [
            await asyncio.to_thread(_build_layer, plugin, host)
            for plugin in contents.plugins.values()
            if plugin.build
        ]
        content_digest = await asyncio.to_thread(
            digest,
            contents.unplaced,
            environment.workspace and (tree, environment.workspace.init),
            (environment.setup, environment.env, environment.mcp, environment.egress),
        )
    parcel["archives"][:0] = archives

    every_layer = (*recipe.harness_layers, *layers)
    image = await once_it_answers(
        host,
        f"image {digest(recipe.backend, every_layer)}",
        lambda: recipe.backend.prepare(every_layer, host),
    )
    return Prepared(
        image=image,
        digest=content_digest,
        tree=tree,
        parcel=parcel,
        skills=list(contents.skills),
        preloaded=sorted(contents.preloaded),
        commands=contents.commands,
        plugins={name: plugin.root for name, plugin in contents.plugins.items()},
        plugin_servers={
            name: {key: asdict(server) for key, server in plugin.servers.items()}
            for name, plugin in contents.plugins.items()
        },
        is_big=sum(Path(path).stat().st_size for path, _ in parcel["archives"]) > _BIG_BYTES,
    )


async def _fetch_parts(recipe: Recipe, host: Host) -> dict[AnySkill | AnyPlugin, Tree]:
    fetched: dict[AnySkill | AnyPlugin, Tree] = {}
    parts: tuple[AnySkill | AnyPlugin, ...] = (
        *recipe.environment.skills,
        *recipe.environment.plugins,
    )
    for part in parts:
        if part.source != "local" and not isinstance(part, InlineSkill):
            from pytest_reeval.provision.fetch import fetch

            fetched[part] = await fetch(part, host)
    return fetched


def _build_layer(plugin: Plugin, host: Host) -> ImageLayer:
    assert plugin.build
    folder = cached(host, digest(plugin.files), partial(write_folder, plugin.files))
    cwd = shlex.quote(posixpath.join(plugin.root, plugin.build.cwd))
    return ImageLayer(
        title=f"the build of the {plugin.name} plugin",
        run=tuple(f"cd {cwd} || exit; {command}" for command in plugin.build.run),
        context=(folder, plugin.root),
    )
