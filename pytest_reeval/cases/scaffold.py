"""Writing a library of mock tools to start from. It runs once its placeholders are filled in."""

from __future__ import annotations

from collections.abc import Collection
from pathlib import Path
from typing import Any

import yaml

from pytest_reeval.cases.document import PLACEHOLDER
from pytest_reeval.common.errors import Code, ReevalError, suggest
from pytest_reeval.spec.declared import Origin
from pytest_reeval.spec.mock import Mock


def tool_library(listing: object, source: str, only: Collection[str] = ()) -> str:
    """Return YAML for a server's answer to `tools/list`, or for its `result` or its `tools`."""
    match listing:
        case {"result": {"tools": [*listed]}} | {"tools": [*listed]} | [*listed] if listed:
            tools = [_mock(tool) for tool in listed]
        case _:
            message = f"{source} lists no tools. It must be a server's answer to tools/list."
            raise ReevalError(Code.BAD_PART, message)
    names = [str(tool["name"]) for tool in tools]
    for name in only:
        if name not in names:
            message = f'{source} has no tool "{name}". {suggest(name, names)}'
            raise ReevalError(Code.UNKNOWN_OPTION, message)
    library = {"tools": [tool for tool in tools if not only or str(tool["name"]) in only]}
    Mock.from_data(library, Origin(source, Path.cwd()))
    return yaml.safe_dump(library, sort_keys=False, allow_unicode=True)


def _mock(listed: object) -> dict[str, Any]:
    tool = listed if isinstance(listed, dict) else {}
    return {
        "name": tool.get("name"),
        "description": tool.get("description") or "",
        "input_schema": tool.get("inputSchema") or {"type": "object"},
        "returns": f"{PLACEHOLDER} what a call gives",
    }
