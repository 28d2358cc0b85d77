"""The MCP server under test, with nothing to install."""

import json
import sys

SCHEMA = {"type": "object", "properties": {"sku": {"type": "string"}}, "required": ["sku"]}
TOOL = {
    "name": "count",
    "description": "How many of a product are in stock.",
    "inputSchema": SCHEMA,
}


def answer(method, params):
    if method == "initialize":
        about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "stock", "version": "1"}}
        return {"protocolVersion": params["protocolVersion"], **about}
    if method == "tools/call":
        count = 7 if params["arguments"].get("sku") == "A-1" else 0
        return {"content": [{"type": "text", "text": str(count)}]}
    return {"tools": [TOOL]} if method == "tools/list" else {}


for request in map(json.loads, sys.stdin):
    if "id" in request:
        result = answer(request["method"], request.get("params"))
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], "result": result}), flush=True)
