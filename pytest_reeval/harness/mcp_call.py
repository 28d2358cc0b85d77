"""One call to a stdio MCP server in the sandbox, for an agent that has no client of its own."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pytest_reeval.harness.json_lines import Lines, parse_object
from pytest_reeval.spec.layout import Server

if TYPE_CHECKING:
    from pytest_reeval.provision.site import Site

_HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "pytest-reeval", "version": "1"},
}


async def call_mcp(
    site: Site, server: Server, tool: str, arguments: Mapping[str, Any]
) -> tuple[str, bool]:
    """Start the server, call the tool, and return its text and whether it succeeded."""
    process = await site.sandbox.spawn(
        [server.command, *server.args], env={**site.agent_env, **server.env}
    )
    lines = Lines(process.stdout)

    async def send(**message: object) -> None:
        await process.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    async def ask(id: int, method: str, params: Mapping[str, Any]) -> dict[str, Any]:
        await send(id=id, method=method, params=params)
        async for line in lines:
            message = parse_object(line) or {}
            if message.get("id") == id and "method" not in message:
                return message
        stderr = process.stderr_tail.decode(errors="replace")
        return {"error": {"message": f"the server exited without an answer. {stderr}".strip()}}

    try:
        answer = await ask(1, "initialize", _HELLO)
        if "error" not in answer:
            await send(method="notifications/initialized")
            answer = await ask(2, "tools/call", {"name": tool, "arguments": arguments})
    finally:
        await process.kill()
    match answer:
        case {"result": {"content": [*blocks]} as result}:
            text = "\n".join(block["text"] for block in blocks if "text" in block)
            return text, not result.get("isError")
        case {"error": {"message": str(message)}}:
            return message, False
    return json.dumps(answer), False
