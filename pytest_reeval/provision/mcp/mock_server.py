"""The server of `mcp.mock`. It runs in the sandbox, on any Python from 3.8, with no packages."""

from __future__ import annotations

import json
import sys
from pathlib import Path
from typing import Any

from pytest_reeval.common.subset import is_subset

_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", "2025-11-25")


class MockServer:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._tools = {tool["name"]: tool for tool in json.loads(path.read_bytes())}

    def respond(self, method: object, params: dict[str, Any]) -> dict[str, Any]:
        if method == "initialize":
            asked = params.get("protocolVersion")
            result: dict[str, Any] = {
                "protocolVersion": asked if asked in _VERSIONS else _VERSIONS[-1],
                "capabilities": {"tools": {}},
                "serverInfo": {"name": self._path.stem, "version": "1"},
            }
        elif method == "tools/list":
            listed = ("name", "description", "inputSchema")
            result = {"tools": [{key: t[key] for key in listed} for t in self._tools.values()]}
        elif method == "tools/call":
            text = self._answer(str(params.get("name")), params.get("arguments") or {})
            result = {"content": [{"type": "text", "text": text}]}
        elif method == "ping":
            result = {}
        else:
            return {"error": {"code": -32601, "message": f"unknown method {method}"}}
        return {"result": result}

    def _answer(self, name: str, arguments: object) -> str:
        returns = self._tools[name]["returns"] if name in self._tools else []
        if returns and isinstance(returns[0], str):
            return str(returns[min(self._count_call(name), len(returns)) - 1])
        for entry in returns:
            if is_subset(entry["when"] or {}, arguments):
                return str(entry["value"])
        shown = json.dumps(arguments, sort_keys=True, ensure_ascii=False)
        return f"no response is scripted for {name} with arguments {shown}"

    def _count_call(self, name: str) -> int:
        """Count a call in a file, since most agents start their servers anew for each turn."""
        with open(f"{self._path}.{name}.calls", "ab", buffering=0) as calls:
            calls.write(b".")
            return calls.tell()


def main() -> None:
    server = MockServer(Path(sys.argv[1]))
    for line in filter(bytes.strip, sys.stdin.buffer):
        try:
            request = json.loads(line)
            if "id" not in request or "method" not in request:
                continue
            response = server.respond(request["method"], request.get("params") or {})
            response["id"] = request["id"]
        except (ValueError, TypeError, AttributeError, RecursionError):
            response = {"id": None, "error": {"code": -32700, "message": "not a request"}}
        print(json.dumps({"jsonrpc": "2.0", **response}), flush=True)


if __name__ == "__main__":
    main()
