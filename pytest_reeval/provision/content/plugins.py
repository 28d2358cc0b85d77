"""Reads a plugin's folder, and checks that a harness can load its parts."""

from __future__ import annotations

import json
import posixpath
import re
from dataclasses import dataclass
from typing import Any

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.evals import without_evals
from pytest_reeval.common.text import comma_separated
from pytest_reeval.provision.content.files import refuse_clashes
from pytest_reeval.provision.content.skills import FRONT_MATTER, named_skills, skill_folders
from pytest_reeval.provision.content.tree import Tree, TreeEntry, inside, self_contained
from pytest_reeval.spec.layout import Layout, McpServer, PluginPart
from pytest_reeval.spec.plugins import AnyPlugin, Build

MANIFEST = ".claude-plugin/plugin.json"
ROOT_VARIABLE = "CLAUDE_PLUGIN_ROOT"

DEFAULT_PLACES: dict[PluginPart, str] = {
    "skills": "skills/",
    "agents": "agents/",
    "commands": "commands/",
    "hooks": "hooks/hooks.json",
    "mcp": ".mcp.json",
    "rules": "rules/",
}
_OWN_EVALS = re.compile(r"(skills/[^/]+/)?evals/")
_DESCRIPTION = re.compile(r"^description:.*\n(?:[ \t\r].*\n|\n)*", re.MULTILINE)


@dataclass(frozen=True)
class PluginFolder:
    """A plugin, with only the parts that its `only` selects."""

    name: str
    files: Tree
    parts: tuple[PluginPart, ...]
    skills: dict[str, Tree]
    servers: dict[str, McpServer]
    build: Build | None

    @property
    def root(self) -> str:
        """The plugin's folder in the sandbox. A built one stays where it was built in the image."""
        return f"{'/opt/reeval' if self.build else '~/.reeval'}/plugins/{self.name}"

    def rooted(self, prompt: TreeEntry) -> TreeEntry:
        """Return a prompt with the plugin's folder in place of ${CLAUDE_PLUGIN_ROOT}."""
        root = self.root.replace("~", "$HOME", 1)
        return TreeEntry(prompt.read().replace(f"${{{ROOT_VARIABLE}}}".encode(), root.encode()))

    def prompts(self, part: PluginPart) -> dict[str, TreeEntry]:
        """Return its subagents or commands, for a harness that takes them as Markdown files.

        They have the names that Claude Code gives them, so an eval's prompts work on every agent.
        """
        return {
            f"{self.name}:{path.removesuffix('.md').replace('/', ':')}": self._portable(item)
            for path, item in inside(part, self.files).items()
            if path.endswith(".md")
        }

    def _portable(self, prompt: TreeEntry) -> TreeEntry:
        """Drop all front matter but the description, since it names Claude Code's own tools."""
        text = self.rooted(prompt).read().decode("utf-8-sig", errors="replace")
        if front := FRONT_MATTER.match(text):
            description = "".join(_DESCRIPTION.findall(front[1]))
            text = f"---\n{description}---{text[front.end() :]}"
        return TreeEntry(text.encode())


def read_plugin(declared: AnyPlugin, tree: Tree) -> PluginFolder:
    what = f'{declared.called}("{declared.address}")'
    if MANIFEST not in tree:
        raise _bad(f"{what} has no {MANIFEST}. Point it at the folder that has that file.")
    manifest = read_json(tree, MANIFEST, what)
    name = manifest.get("name")
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name, re.ASCII):
        raise _bad(f'{MANIFEST} in {declared.address} needs a "name", such as "code-review"')
    title = f"the {name} plugin"
    _refuse_moved_parts(manifest, title)

    has = [
        part
        for part, place in DEFAULT_PLACES.items()
        if any(path.startswith(place) for path in tree)
        or (part == "mcp" and manifest.get("mcpServers"))
    ]
    for part in declared.only or ():
        if part not in has:
            listed = comma_separated(has)
            raise _bad(f"{title} has no {part}, so only cannot name it (it has {listed})")
    parts = tuple(part for part in has if part in (declared.only or has))
    dropped = tuple(DEFAULT_PLACES[part] for part in has if part not in parts)
    files = {p: i for p, i in tree.items() if not p.startswith(dropped) and not _OWN_EVALS.match(p)}
    files = self_contained(without_evals(files), title)
    refuse_clashes(files)
    manifest = {
        key: value
        for key, value in manifest.items()
        if key not in DEFAULT_PLACES and (key != "mcpServers" or "mcp" in parts)
    }
    files[MANIFEST] = TreeEntry(json.dumps(manifest, indent=2).encode())
    skills = named_skills(skill_folders(inside("skills", files)), title)
    servers = _servers(files, manifest, title)
    return PluginFolder(name, files, parts, skills, servers, declared.build)


def refuse_unloadable(plugin: PluginFolder, layout: Layout, harness: str) -> None:
    placeable = {"skills", "mcp", *layout.plugin_folders}
    loadable = layout.plugin_parts if layout.loads_plugins else layout.plugin_parts & placeable
    if missing := [part for part in plugin.parts if part not in loadable]:
        named = " and ".join(f"{part} ({DEFAULT_PLACES[part]})" for part in missing)
        rest = [part for part in plugin.parts if part in loadable]
        narrow = f"use only={json.dumps(rest)}, or " if rest else ""
        raise ReevalError(
            Code.UNSUPPORTED,
            f"{harness} cannot load the {plugin.name} plugin's {named}: "
            f"{narrow}leave the plugin out of this cell",
        )


def read_json(tree: Tree, path: str, owner: str) -> dict[str, Any]:
    try:
        data = json.loads(tree[path].read().decode("utf-8-sig"))
    except (ValueError, RecursionError) as error:
        raise _bad(f"{path} in {owner} is not valid JSON ({error})") from None
    if not isinstance(data, dict):
        raise _bad(f"{path} in {owner} must hold a JSON object")
    return data


def _refuse_moved_parts(manifest: dict[str, Any], title: str) -> None:
    for part, place in DEFAULT_PLACES.items():
        key = "mcpServers" if part == "mcp" else part
        match manifest.get(key, place):
            case dict() if key == "mcpServers":
                pass
            case str(path) | [str(path)] if posixpath.normpath(path) == place.rstrip("/"):
                pass
            case _:
                raise _bad(
                    f'{title}\'s manifest sets "{key}", which is not read: '
                    f"keep each part in its default place ({', '.join(DEFAULT_PLACES.values())})"
                )


def _servers(files: Tree, manifest: dict[str, Any], title: str) -> dict[str, McpServer]:
    listed = read_json(files, ".mcp.json", title) if ".mcp.json" in files else {}
    servers: dict[str, Any] = {}
    for given in (listed.get("mcpServers", listed), manifest.get("mcpServers")):
        if isinstance(given, dict):
            servers |= given
    return {name: _server(s, f'{title}\'s MCP server "{name}"') for name, s in servers.items()}


def _server(data: object, title: str) -> McpServer:
    defaults: dict[str, object] = {"args": [], "env": {}, "headers": {}}
    match defaults | data if isinstance(data, dict) else None:
        case {"command": str(command), "args": list(args), "env": dict(env)}:
            env = {name: str(value) for name, value in env.items()}
            words = tuple(map(str, args))
            return McpServer(transport="stdio", command=command, args=words, env=env)
        case {"url": str(url), "headers": dict(headers), **rest}:
            headers = {name: str(value) for name, value in headers.items()}
            is_sse = rest.get("type") == "sse"
            return McpServer(transport="sse" if is_sse else "http", url=url, headers=headers)
    raise _bad(f"{title} needs a command with a list of args, or a url")


def _bad(message: str) -> ReevalError:
    return ReevalError(Code.BAD_PART, message)
