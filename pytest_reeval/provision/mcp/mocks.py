"""Puts an `mcp.mock` in the sandbox, as a script and its answers in the home folder."""

from __future__ import annotations

import json
from pathlib import Path

from pytest_reeval.common import subset
from pytest_reeval.provision.content.tree import Tree, TreeEntry, under
from pytest_reeval.spec.layout import McpServer
from pytest_reeval.spec.mock import Mock

_FOLDER = ".reeval/mcp"


def mock_files(name: str, mock: Mock) -> Tree:
    tools = [
        {
            "name": tool.name,
            "description": tool.description,
            "inputSchema": tool.arguments_schema,
            "returns": [each if isinstance(each, str) else dict(each) for each in tool.returns],
        }
        for tool in mock.tools
    ]
    files = {
        f"{name}.json": TreeEntry(json.dumps(tools).encode()),
        "server.py": TreeEntry(Path(__file__).with_name("mock_server.py").read_bytes()),
        "pytest_reeval/common/subset.py": TreeEntry(Path(subset.__file__).read_bytes()),
    }
    return under(f"~/{_FOLDER}", files)


def mock_server(name: str, home: str, python: str) -> McpServer:
    # -E and -S keep the environment's own Python settings and packages out of it.
    args = ("-ES", f"{home}/{_FOLDER}/server.py", f"{home}/{_FOLDER}/{name}.json")
    return McpServer(transport="stdio", command=python, args=args)
