"""A client of a stdio MCP server in the sandbox, for an agent that has none of its own."""

from __future__ import annotations

import asyncio
import itertools
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pytest_reeval.harness.json_lines import Lines, parse_object
from pytest_reeval.spec.layout import Server

if TYPE_CHECKING:
    from pytest_reeval.provision.site import Site
    from pytest_reeval.sandbox.process import Process

_HELLO = {
    "protocolVersion": "2025-06-18",
    "capabilities": {},
    "clientInfo": {"name": "pytest-reeval", "version": "1"},
}


class McpError(Exception):
    """The server refused a request, or exited."""


class McpClient:
    """Starts its server on the first request, and asks one thing at a time."""

    def __init__(self, site: Site, server: Server) -> None:
        self._site = site
        self._server = server
        self._process: Process | None = None
        self._ids = itertools.count(1)
        self._asking = asyncio.Lock()

    async def tools(self) -> list[dict[str, Any]]:
        """Raises `McpError`."""
        page = await self._ask("tools/list", {})
        tools = list(page.get("tools", ()))
        while cursor := page.get("nextCursor"):
            page = await self._ask("tools/list", {"cursor": cursor})
            tools += page.get("tools", ())
        return tools

    async def call(self, tool: str, arguments: Mapping[str, Any]) -> tuple[str, bool]:
        """The tool's text, and whether it succeeded."""
        try:
            result = await self._ask("tools/call", {"name": tool, "arguments": arguments})
        except McpError as error:
            return str(error), False
        match result:
            case {"content": [*blocks]}:
                text = "\n".join(block["text"] for block in blocks if "text" in block)
                return text, not result.get("isError")
        return json.dumps(result), False

    async def close(self) -> None:
        if self._process:
            await self._process.kill()

    async def _ask(self, method: str, params: Mapping[str, Any]) -> dict[str, Any]:
        async with self._asking:
            if not self._process:
                server = self._server
                env = {**self._site.agent_env, **server.env}
                self._process = await self._site.sandbox.spawn(
                    [server.command, *server.args], env=env
                )
                self._lines = Lines(self._process.stdout)
                await self._exchange(self._process, "initialize", _HELLO)
                await _send(self._process, method="notifications/initialized")
            return await self._exchange(self._process, method, params)

    async def _exchange(
        self, process: Process, method: str, params: Mapping[str, Any]
    ) -> dict[str, Any]:
        id = next(self._ids)
        await _send(process, id=id, method=method, params=params)
        async for line in self._lines:
            answer = parse_object(line) or {}
            if answer.get("id") != id or "method" in answer:
                continue
            match answer:
                case {"result": dict(result)}:
                    return result
                case {"error": {"message": str(message)}}:
                    raise McpError(message)
            raise McpError(json.dumps(answer))
        stderr = process.stderr_tail.decode(errors="replace")
        raise McpError(f"the server exited without an answer. {stderr}".strip())


async def call_mcp(
    site: Site, server: Server, tool: str, arguments: Mapping[str, Any]
) -> tuple[str, bool]:
    """Start the server for one call."""
    client = McpClient(site, server)
    try:
        return await client.call(tool, arguments)
    finally:
        await client.close()


async def _send(process: Process, **message: object) -> None:
    await process.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
