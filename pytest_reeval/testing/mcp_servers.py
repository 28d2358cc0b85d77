"""The Python source of small MCP servers to test an agent with."""

ECHO_SERVER = """
import json, sys

def answer(message):
    if message["method"] == "initialize":
        return {"protocolVersion": message["params"]["protocolVersion"],
                "capabilities": {"tools": {}}, "serverInfo": {"name": "demo", "version": "1"}}
    if message["method"] == "tools/list":
        schema = {"type": "object", "properties": {"text": {"type": "string"}}}
        return {"tools": [{"name": "echo", "description": "Echoes.", "inputSchema": schema}]}
    if message["method"] == "tools/call":
        text = message["params"]["arguments"].get("text")
        return {"content": [{"type": "text", "text": f"echo: {text}"}], "isError": not text}

def reply(message):
    result = answer(message)
    outcome = {"result": result} if result else {"error": {"code": -32601, "message": "unknown"}}
    return json.dumps({"jsonrpc": "2.0", "id": message["id"], **outcome})

if __name__ == "__main__":
    for message in map(json.loads, sys.stdin):
        if "id" in message:
            print(reply(message), flush=True)
"""
"""A stdio server. Its tool `echo` fails unless it is given `text`."""

REMOTE_SERVER = """
import queue, sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from echo import json, reply

outbox = queue.Queue()

class Handler(BaseHTTPRequestHandler):
    def begin(self, status, kind):
        self.send_response(status if self.headers["X-Team"] == "blue" else 403)
        self.send_header("Content-Type", kind)
        self.end_headers()

    def do_GET(self):
        if self.path != "/sse":
            return self.begin(405, "text/plain")
        self.begin(200, "text/event-stream")
        self.wfile.write(b"event: endpoint\\ndata: /inbox\\n\\n")
        while True:
            self.wfile.write(f"event: message\\ndata: {outbox.get()}\\n\\n".encode())

    def do_POST(self):
        message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == "/sse":
            return self.begin(405, "text/plain")
        if "id" in message and self.path == "/mcp":
            self.begin(200, "application/json")
            return self.wfile.write(reply(message).encode())
        if "id" in message:
            outbox.put(reply(message))
        self.begin(202, "text/plain")

server = ThreadingHTTPServer(("127.0.0.1", 8123), Handler)
print("listening", flush=True)
server.serve_forever()
"""
"""The same tool over HTTP at /mcp and over SSE at /sse.

It imports `ECHO_SERVER` as echo.py, and refuses requests that lack the header `X-Team: blue`.
"""
