"""Looks up a plugin in a Claude Code marketplace, whose entries are not trusted."""

from __future__ import annotations

import json
import posixpath
import re
from typing import Any

from pytest_reeval.common.errors import Code, ReevalError, suggest
from pytest_reeval.common.text import comma_separated
from pytest_reeval.provision.content.plugins import DEFAULT_PLACES, read_json
from pytest_reeval.provision.content.tree import Tree
from pytest_reeval.spec.declared import Invalid
from pytest_reeval.spec.sources import (
    GitSource,
    NpmSource,
    checked_ref,
    is_registry_package,
    locate_repository,
)
from pytest_reeval.spec.validators import inner_path

CATALOG = ".claude-plugin/marketplace.json"
_NAME_THE_SOURCE = "Name the plugin's own source with plugin.git, plugin.npm or plugin.local."


def find(name: str, marketplace: GitSource, files: Tree) -> str | GitSource | NpmSource:
    """Return where the entry `name` is: a folder of the marketplace, or a source to fetch."""
    if CATALOG not in files:
        problem = f"{marketplace.repo} has no {CATALOG}, so it is not a Claude Code marketplace"
        raise ReevalError(Code.FETCH_FAILED, f"{problem}. {_NAME_THE_SOURCE}")
    catalog = read_json(files, CATALOG, "the marketplace")
    title = f"the {catalog.get('name', marketplace.repo)} marketplace"
    listed = catalog.get("plugins")
    entries = {
        str(entry.get("name")): entry
        for entry in (listed if isinstance(listed, list) else [])
        if isinstance(entry, dict)
    }
    if name not in entries:
        problem = f'{title} has no plugin "{name}"; it lists {comma_separated(entries)}'
        raise ReevalError(Code.FETCH_FAILED, f"{problem}. {suggest(name, entries)}")
    try:
        return _source(entries[name], catalog, marketplace)
    except Invalid as error:
        problem = f'{title}\'s entry "{name}" {error.problem}'
        raise ReevalError(
            Code.FETCH_FAILED, f"{problem}. {error.fix or _NAME_THE_SOURCE}"
        ) from None


def _source(
    entry: dict[str, Any], catalog: dict[str, Any], marketplace: GitSource
) -> str | GitSource | NpmSource:
    for key in (*DEFAULT_PLACES, "mcpServers"):
        if key in entry:
            fix = "Use a plugin that keeps each part in its own folder."
            raise Invalid(f'sets "{key}", which is not read', fix)
    source = entry.get("source")
    match source, catalog:
        case str(path), {"metadata": {"pluginRoot": str(root)}} if not path.startswith("."):
            return _path(posixpath.join(root, path))
        case str(path), _:
            return _path(path)
        case {"source": "github", "repo": str(repo), **rest}, _:
            return _git(f"github:{repo}", rest, marketplace)
        case {"source": "url" | "git-subdir", "url": str(url), **rest}, _:
            shorthand = re.fullmatch(r"\w[\w.-]*/[\w.-]+", url)
            return _git(f"github:{url}" if shorthand else url, rest, marketplace)
        case {"source": "npm", "package": str(package), **rest}, _:
            spec = f"{package}@{rest['version']}" if "version" in rest else package
            if not is_registry_package(spec):
                raise Invalid("names an npm package that is not a registry package's name")
            return NpmSource(spec=spec)
    raise Invalid(
        f"has source {json.dumps(source)[:100]}, which cannot be fetched: it must be a ./path "
        "in the marketplace, or a github, url, git-subdir or npm source"
    )


def _path(path: object) -> str:
    try:
        return inner_path(str(path))
    except Invalid:
        raise Invalid(f"has the path {path!r}, which leads out of its repository") from None


def _git(url: str, source: dict[Any, Any], marketplace: GitSource) -> GitSource:
    try:
        repo = locate_repository(url)
    except Invalid as error:
        raise Invalid(f"has a url that {error.problem}") from None
    if repo.startswith(("/", "file:")) and not marketplace.is_local:
        raise Invalid(f"names {url}, a path on this machine, which a remote marketplace may not")
    sha, ref = source.get("sha"), source.get("ref")
    if sha is not None and not re.fullmatch(r"[0-9a-f]{40}", str(sha)):
        raise Invalid(f"has sha {json.dumps(sha)}, which is not a commit's 40 characters")
    try:
        ref = checked_ref(str(ref)) if ref else None
    except Invalid:
        raise Invalid(f"has ref {json.dumps(ref)}, which is not a branch or tag") from None
    return GitSource(repo=repo, ref=sha or ref, path=_path(source.get("path", ".")))
