"""Whether the agent can answer a question with an MCP server."""

import pytest

from pytest_reeval import Attempt, Environment, file, mcp

stocked = Environment(
    "stocked",
    files={"~/stock_server.py": file("stock_server.py")},
    mcp={"stock": mcp.stdio("sh", ["-c", "exec python3 ~/stock_server.py"])},
)


@pytest.mark.reeval(environment=stocked)
async def test_looks_up_the_stock(c: Attempt):
    turn = await c.send("How many of A-1 are in stock?")

    assert turn.called_mcp("stock", "count", {"sku": "A-1"}), "asks the server"
    assert "7" in turn.text, "gives its answer"
