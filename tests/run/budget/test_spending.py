"""What a run's money buys, and what a busy or unpaid provider costs it."""

import json
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler

import pytest

from pytest_reeval.testing import ScriptedModel

from ...support import wait_until

EVAL = """
@pytest.mark.reeval(runs={runs}, timeout={timeout})
async def test_e(c):
    turn = await c.send("go")
    assert turn.stayed_within(duration={timeout})
"""


class Provider(BaseHTTPRequestHandler):
    """Its model calls a tool `steps` times, and writes `output` tokens if the limit allows."""

    def do_POST(self):
        request, server = (
            json.loads(self.rfile.read(int(self.headers["content-length"]))),
            self.server,
        )
        status, headers, reply = server.refusal() or (200, {}, self.answer(request))
        data = json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"content-length": len(data), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(data)

    def answer(self, request):
        written = min(self.server.output, request["max_tokens"])
        self.server.written.append(written)
        call = {"type": "tool_use", "id": "t", "name": "shell", "input": {"command": "true"}}
        goes_on = len(request["messages"]) // 2 < self.server.steps
        return {
            "model": self.server.model,
            "content": [call if goes_on else {"type": "text", "text": "Done."}],
            "stop_reason": "max_tokens" if written < self.server.output else "end_turn",
            "usage": {"input_tokens": 10, "output_tokens": written},
        }


@pytest.fixture
def provider(http_server):
    server = http_server(Provider)
    server.steps, server.output, server.written, server.refusal = 0, 5000, [], lambda: None
    server.model = "house"
    return server


@pytest.fixture
def prepare(project, provider):
    def prepare(runs, timeout=600, price="{house: {input: 0, output: 75}}"):
        url = f"http://127.0.0.1:{provider.server_port}"
        harness = f"{{kind: model, model: anthropic/house, base_url: '{url}'}}"
        project.config(f"sandbox: {{kind: fake}}\nharness: {harness}\nprices: {price}")
        project.evals(EVAL.format(runs=runs, timeout=timeout))
        return "--reeval-allow-unsandboxed", "--reeval-concurrency=8"

    return prepare


def test_a_budget_for_six_attempts_of_ten_buys_results(project, provider, prepare):
    provider.steps = 9
    flags = prepare(10)

    first = project.run(*flags)
    paid = sum(provider.written) * 75e-6
    assert (first.code, first.record["status"]) == (1, "budget")
    assert first.record["summary"]["pass"] >= 5
    assert first.record["summary"]["costUsd"] == pytest.approx(paid)
    assert paid <= 25
    assert "stopped by the budget: " in first.out

    resumed = project.resume(*flags)
    assert (resumed.code, resumed.record["summary"]["pass"]) == (0, 10)
    assert resumed.record["summary"]["costUsd"] == pytest.approx(sum(provider.written) * 75e-6)


def test_a_model_with_no_price_has_a_default_cap(project, provider, prepare):
    provider.steps, provider.output = 9, 8000

    result = project.run(*prepare(20, price="{}"))

    assert (result.code, result.record["status"]) == (1, "budget")
    assert 800_000 < sum(provider.written) <= 1_000_000
    assert "models with no price is 1,000,000" in result.out


@pytest.mark.parametrize("processes", ["-n0", "-n2"])
def test_a_rate_limit_costs_only_time(project, provider, prepare, processes):
    lock, refused, opens_at = threading.Lock(), [], []

    def refusal():
        with lock:
            opens_at[:] = opens_at or [time.monotonic() + 4]
            if (left := opens_at[0] - time.monotonic()) > 0:
                refused.append(left)
                return 429, {"retry-after": f"{left:.2f}"}, {"error": {"message": "Slow down."}}
        return None

    provider.refusal = refusal
    result = project.run(*prepare(12, timeout=3), processes)

    assert (result.code, result.outcomes) == (0, {"passed": 12})
    assert len(refused) <= 16
    assert result.out.count("is busy (HTTP 429)") == 1


@pytest.mark.parametrize("processes", ["-n0", "-n2"])
def test_an_account_without_credit_stops_the_run_at_once(project, provider, prepare, processes):
    refused, said = [], {"error": {"code": "insufficient_quota", "message": "No more."}}
    provider.refusal = lambda: refused.append(1) or (429, {}, said)
    flags = prepare(30)

    stopped = project.run(*flags, processes)
    assert (stopped.code, stopped.record["status"]) == (3, "interrupted")
    assert len(refused) <= 8
    assert "out of credit or quota" in stopped.record["stopReason"]

    provider.refusal = lambda: None
    assert project.resume(*flags).outcomes == {"passed": 30}


def test_what_a_killed_run_paid_is_in_the_record(project, provider, prepare):
    provider.steps, go_on = 2, threading.Event()
    provider.refusal = lambda: len(provider.written) == 2 and not go_on.wait()
    flags = prepare(1)
    with subprocess.Popen([sys.executable, "-m", "pytest", *flags]) as process:
        paid = ".reeval/runs/*/payments.ndjson"
        wait_until(lambda: [p.read_text().count("\n") for p in project.root.glob(paid)] == [2])
        process.send_signal(signal.SIGKILL)
    go_on.set()

    record = project.resume(*flags).record

    assert record["otherCostUsd"] == pytest.approx(2 * 0.375)
    assert record["summary"]["costUsd"] == pytest.approx(5 * 0.375)


def test_nothing_more_is_paid_once_a_result_cannot_be_saved(project, provider, prepare):
    provider.steps = 9
    project.write(
        "conftest.py",
        """
        import resource

        def pytest_runtest_setup(item):
            if "run2" in item.name:
                resource.setrlimit(resource.RLIMIT_FSIZE, (0, resource.RLIM_INFINITY))
        """,
    )
    command = [sys.executable, "-m", "pytest", "-s", *prepare(16), "--reeval-budget-usd=1000"]

    ran = subprocess.run(command, capture_output=True, text=True)

    assert (ran.returncode, "cannot write" in ran.stdout) == (2, True)
    assert len(provider.written) <= 8


def test_a_small_budget_runs_claude_code_on_opus_several_at_a_time(project, docker_engine):
    class Counting(ScriptedModel):
        four = threading.Barrier(4)

        def _respond(self, request):
            if len(self.requests) <= 4:
                self.four.wait(120)
            return super()._respond(request)

    with Counting([[{"exec": "true"}, {"exec": "true"}]]) as model:
        project.config(f"""
            harness: {{kind: claude-code, model: claude-opus-5, base_url: "{model.url}"}}
            budget: {{usd: 2}}
        """)
        project.evals("async def test_e(c): assert (await c.send('x')).text == 'Done.'")
        result = project.run("--reeval-runs=8", "--reeval-concurrency=8")

    assert (result.code, model.four.broken) == (0, False)


def test_streams_that_are_cut_are_charged_an_estimate(project, docker_engine):
    with ScriptedModel() as model:
        model.cut(times=6)
        project.config(f"harness: {{kind: codex, model: gpt-5.5, base_url: '{model.url}'}}")
        project.evals("async def test_e(c): assert (await c.send('x')).text == 'Done.'")
        result = project.run("--reeval-runs=6")

    assert result.outcomes == {"passed": 6}
    assert 0 < result.record["summary"]["estimateUsd"] < result.record["summary"]["costUsd"] < 3
    assert "is an estimate for cut replies" in " ".join(result.out.split())


def test_a_dearer_model_that_answers_is_reserved_for(project, provider, prepare):
    provider.model, provider.output = "claude-opus-5", 8000
    flags = prepare(20)[:1]
    config = (project.root / "reeval.yaml").read_text()
    project.config(config.replace("anthropic/house", "anthropic/claude-haiku-5-5"))

    result = project.run(*flags, "--reeval-concurrency=1", "--reeval-budget-usd=1")

    assert result.record["status"] == "budget"
    assert 0.5 < result.record["summary"]["costUsd"] <= 1
