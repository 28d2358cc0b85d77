import json
import re
import shlex
import sys

import pytest
import yaml

SCHEMA = {"type": "object", "properties": {"on": {"enum": ["no", "2026-01-31", "007"]}}}
TOOLS = [{"name": "find", "description": "Trouvé.\nNote: #1", "inputSchema": SCHEMA}, {"name": "b"}]
SERVER = """
from mcp.server import MCPServer

server = MCPServer("shop")

@server.tool()
def price(item: str, count: int = 1) -> str:
    "What an item costs."

server.run()
"""


def test_an_imported_library_is_the_servers_own_once_filled_in(project, reeval):
    answer = {"jsonrpc": "2.0", "id": 1, "result": {"tools": TOOLS}}
    printed = reeval("mcp-import", "-", "--tool=find", stdin=json.dumps(answer)).stdout
    case = "{name: a, task: b, tools: [ref: find], trajectory: {forbidden: [find]}}"
    project.write("a.eval.yaml", f"tool_libraries: [t.yaml]\ncases: [{case}]")

    project.write("t.yaml", printed)
    assert 'returns in tool "find" at t.yaml:' in project.run().out
    project.write("t.yaml", re.sub(r"TODO\S+", "", printed))
    assert project.run().code == 0
    (tool,) = yaml.safe_load(printed)["tools"]
    assert (tool["description"], tool["input_schema"]) == (TOOLS[0]["description"], SCHEMA)


def test_import_asks_a_real_server(project, reeval):
    project.write("the server.py", SERVER)

    done = reeval("mcp-import", "--command", shlex.join([sys.executable, "the server.py"]))

    (tool,) = yaml.safe_load(done.stdout)["tools"]
    assert (tool["name"], tool["input_schema"]["required"]) == ("price", ["item"])


@pytest.mark.parametrize(
    ("words", "stdin", "told"),
    [
        ([], "", "needs either a file"),
        (["none.json"], "", "none.json cannot be read"),
        (["-"], "tools:", "stdin is not JSON"),
        (["-"], '{"error": {}}', "stdin lists no tools"),
        (["-"], '[{"name": "a.b"}]', "tools[0].name in stdin must be"),
        (["-", "--tool=fin"], json.dumps(TOOLS), 'Did you mean "find"?'),
        (["--command", "no-such-program"], "", "cannot be started"),
        (["--command", "true"], "", "exited without an answer"),
    ],
)
def test_import_refuses(reeval, words, stdin, told):
    done = reeval("mcp-import", *words, stdin=stdin)

    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert told in done.stderr
