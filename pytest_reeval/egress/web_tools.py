"""Remove the provider's own web tools from a request, as they would get round an egress policy."""

from __future__ import annotations

import re
from typing import Any

from pytest_reeval.models.loose_json import dig, items
from pytest_reeval.network.peers import Refused

SEARCH_PATH = "/v1/alpha/search"
"""The endpoint at which Codex has OpenAI search the web and open pages."""

_TYPE = re.compile(r"(\w+[:.])?((web|x|browser)_(search|fetch)|mcp|(exa|parallel|perplexity)_)")
_FIELDS = {
    *("mcp_servers", "web_search_options", "search_parameters"),
    *("googleSearch", "googleSearchRetrieval", "googleMaps", "urlContext", "mcpServers"),
    *("google_search", "google_search_retrieval", "google_maps", "url_context"),
}
"""The fields of a request, or of one of Gemini's tools, that switch a web tool on."""


def without_web_tools(request: dict[str, Any], path: str) -> dict[str, Any]:
    """Return the request without its web tools.

    A request with no other tool is refused, because its model would make up what it found.
    """
    kept = _without_tools(request)
    if any(dig(item, "tools") for item in items(request, "input")):
        kept["input"] = [_without_tools(i) if dig(i, "tools") else i for i in request["input"]]
    if plugins := items(request, "plugins"):
        kept["plugins"] = [plugin for plugin in plugins if dig(plugin, "id") != "web"]
    is_for_the_web = request.get("tools") and not kept["tools"]
    is_online = str(request.get("model")).endswith(":online")
    if is_for_the_web or is_online or path == SEARCH_PATH:
        raise Refused("the provider's web tools are off, as they would get round the egress policy")
    if _is_a_web_tool(request.get("tool_choice")):
        del kept["tool_choice"]
    return kept


def _without_tools(holder: dict[str, Any]) -> dict[str, Any]:
    kept = _without_fields(holder)
    if tools := holder.get("tools"):
        # Google takes one tool in place of a list.
        kept["tools"] = [
            _without_fields(tool) if isinstance(tool, dict) else tool
            for tool in (tools if isinstance(tools, list) else [tools])
            if not _is_a_web_tool(tool)
        ]
    return kept


def _without_fields(holder: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in holder.items() if key not in _FIELDS}


def _is_a_web_tool(tool: object) -> bool:
    if isinstance(tool, dict) and tool and tool.keys() <= _FIELDS:
        return True
    return bool(_TYPE.match(str(dig(tool, "type"))))
