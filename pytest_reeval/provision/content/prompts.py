"""A plugin's subagents and commands, for a harness that takes them as loose Markdown files."""

from __future__ import annotations

import re

from pytest_reeval.provision.content.plugins import PluginFolder
from pytest_reeval.provision.content.skills import FRONT_MATTER
from pytest_reeval.provision.content.tree import TreeEntry, inside
from pytest_reeval.spec.layout import PluginPart

_DESCRIPTION = re.compile(r"^description:.*\n(?:[ \t\r].*\n|\n)*", re.MULTILINE)


def prompts_of(plugin: PluginFolder, part: PluginPart) -> dict[str, TreeEntry]:
    """By the names that Claude Code gives them, so that one eval's prompts work on every agent."""
    return {
        f"{plugin.name}:{path.removesuffix('.md').replace('/', ':')}": _portable(item, plugin)
        for path, item in inside(part, plugin.files).items()
        if path.endswith(".md")
    }


def _portable(item: TreeEntry, plugin: PluginFolder) -> TreeEntry:
    """Other fields name Claude Code's own tools and models, which another agent would refuse."""
    text = plugin.rooted(item).read().decode("utf-8-sig", errors="replace")
    if front := FRONT_MATTER.match(text):
        description = "".join(_DESCRIPTION.findall(front[1]))
        text = f"---\n{description}---{text[front.end() :]}"
    return TreeEntry(text.encode())
