"""A cap in dollars, on a model that is known only by a gateway's alias for it."""

import json
from http.server import BaseHTTPRequestHandler

import pytest

EVAL = """
@pytest.mark.reeval(runs=12, questions=[{"question": "Why?"}])
async def test_e(c):
    await c.send("x")
    assert await c.judge("Is it fine?")
"""
USD_PER_TOKEN = 5e-6
"""The price of Claude Haiku 4.5's output."""


@pytest.fixture
def run(project, http_server):
    """Runs against a gateway whose model writes as much as it may, up to 4,000 tokens."""

    def run(config, *arguments, status=200):
        written = []

        class Gateway(BaseHTTPRequestHandler):
            def do_POST(self):
                request = json.loads(self.rfile.read(int(self.headers["content-length"])))
                written.append(min(request["max_tokens"], 4000))
                answer = json.dumps({"reason": "Fine.", "score": 1, "answer": "So."})
                reply = {
                    "model": "claude-haiku-4-5",
                    "content": [{"type": "text", "text": answer}],
                    "usage": {"input_tokens": 0, "output_tokens": written[-1]},
                }
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps(reply).encode())

        url = f"http://127.0.0.1:{http_server(Gateway).server_port}"
        project.config(f"""
            gateway: {{kind: company, base_url: "{url}"}}
            sandbox: {{kind: fake}}
            harness: {{kind: fake}}
            judge: {{model: anthropic/corp-small}}
            {config}
        """)
        project.evals(EVAL)
        return project.run(*arguments), written

    return run


@pytest.mark.parametrize("processes", ["-n0", "-n2"])
def test_the_cap_holds_from_the_first_request(run, processes):
    result, written = run("budget: {usd: 0.1}", processes)

    assert (result.code, result.record["status"]) == (1, "budget")
    assert result.record["summary"]["pass"] >= 3
    assert written.count(16) == 1
    assert result.record["summary"]["costUsd"] == pytest.approx(sum(written) * USD_PER_TOKEN)
    assert result.record["summary"]["costUsd"] <= 0.1
    assert "corp-small is priced as claude-haiku-4-5" in result.record["notes"][0]


def test_under_the_default_cap_the_replies_give_the_price(run):
    result, written = run("")

    assert (result.code, set(written)) == (0, {4000})
    assert result.record["summary"]["costUsd"] == pytest.approx(sum(written) * USD_PER_TOKEN)


def test_a_dry_run_asks_nothing(run):
    result, written = run("budget: {usd: 0.1}", "--reeval-dry-run")

    assert (result.code, written) == (0, [])


def test_a_rejected_key_is_reported_as_that(run):
    result, written = run("budget: {usd: 0.1}", status=401)

    assert (result.code, len(written)) == (3, 1)
    assert "rejected a request with no key" in result.out
