"""Time the studio's pages over many runs, and its largest attempts in a real browser."""

import argparse
import json
import random
import shutil
import statistics
import tempfile
import threading
import time
from pathlib import Path

import httpx
from history_speed import SHAPES, make_run
from playwright.sync_api import sync_playwright

from pytest_reeval.results.store import Store
from pytest_reeval.studio import paths
from pytest_reeval.studio.server import StudioServer


def large_files():
    """10,000 events, and a patch of 5 MB."""
    call = {"type": "tool", "tool": "shell", "input": {"command": "npm test"}, "ok": True}
    events = [call | {"output": "ok 1 - adds\n" * 40}, {"type": "text", "text": "It passes. " * 20}]
    transcript = "".join(f"{json.dumps(events[n % 2] | {'atMs': n})}\n" for n in range(10_000))
    lines = "".join(
        f"+export const value{n:04} = compute(input, {n:04}, 'xyz');\n" for n in range(500)
    )
    patch = "".join(f"diff --git a/{n}.js b/{n}.js\n@@ -0,0 +1,500 @@\n{lines}" for n in range(200))
    assert len(patch) >= 5_000_000
    return {"transcript.jsonl": transcript.encode(), "diff.patch": patch.encode()}


def median_ms(action, repeats):
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


def measure(root, shape, count, repeats):
    store, rng = Store(root), random.Random(0)
    for number in range(count):
        store.save_run(run := make_run(number, shape, rng))
    case = run.evals[0]
    store.save_attempt(run.run_id, case.attempts[-1], large_files())
    large = paths.attempt(run.run_id, case, case.attempts[-1])
    pages = {
        "runs": paths.runs(),
        "runs, last page": paths.runs(-(-count // 100)),
        "evals": "evals.html",
        "an eval's history": paths.history(case.id),
        "a run": paths.run(run.run_id),
        "two runs compared": paths.comparison(run.run_id),
        "an attempt's checks": paths.tab(large, "checks"),
    }
    tabs = {"10,000 events": paths.tab(large), "a 5 MB diff": paths.tab(large, "diff")}
    with StudioServer(root, root / "history") as server, httpx.Client(trust_env=False) as client:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        top = f"http://127.0.0.1:{server.port}/"
        client.get(server.url)
        yield (
            "the first page, indexing every run",
            median_ms(lambda: client.get(top, timeout=600), 1),
        )
        for name, path in (pages | tabs).items():
            yield name, median_ms(lambda p=path: client.get(top + p).raise_for_status(), repeats)
        with sync_playwright() as playwright:
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            page.goto(server.url)

            def paint(path):
                page.goto(top + path)
                page.evaluate("new Promise((r) => requestAnimationFrame(() => setTimeout(r)))")

            for name, path in tabs.items():
                yield f"{name}, painted in Chromium", median_ms(lambda p=path: paint(p), repeats)
        server.shutdown()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    for title, shape in SHAPES.items():
        print(f"{options.runs:,} runs of {title}")
        with tempfile.TemporaryDirectory() as folder:
            for name, ms in measure(Path(folder), shape, options.runs, options.repeats):
                print(f"  {name:<40}{ms:8,.0f} ms", flush=True)


if __name__ == "__main__":
    main()
