"""100 attempts on a provider that allows a tenth of their load: python benchmarks/rate_limit.py"""

import json
import math
import tempfile
import time
from pathlib import Path

from measuring import PYTEST, heading, row, timed

from pytest_reeval.testing import ScriptedModel
from pytest_reeval.testing.scripted.model import _Fault

ATTEMPTS, REQUESTS, REPLY_SECONDS, CONCURRENCY = 100, 2, 0.2, 8
ALLOWED = CONCURRENCY / REPLY_SECONDS / 10
"""Requests a second."""

EVAL = "async def test_e(c):\n    assert await c.send('go')\n"


class Limited(ScriptedModel):
    """It allows `burst` requests at once, and gets them back steadily or all at a window's end."""

    def __init__(self, burst, *, is_window, says_when):
        super().__init__([[{"sleep": REPLY_SECONDS}, {"exec": "true"}, {"sleep": REPLY_SECONDS}]])
        self.burst, self.is_window, self.says_when = burst, is_window, says_when
        self.left, self.counted_at, self.refused = burst, None, 0

    def _admit(self, request):
        with self._lock:
            now, step = time.monotonic(), (self.burst if self.is_window else 1) / ALLOWED
            self.counted_at = self.counted_at or now
            steps = (now - self.counted_at) // step
            self.left = min(self.burst, self.left + round(steps * step * ALLOWED))
            self.counted_at += steps * step
            if self.left:
                self.left -= 1
                return None
            self.refused += 1
            wait = math.ceil(self.counted_at + step - now) if self.says_when else None
            return _Fault(429, after=0, times=1, retry_after=wait)


def measure(title, model, *options):
    with model, tempfile.TemporaryDirectory() as folder:
        harness = {"kind": "model", "model": "anthropic/claude-haiku-5-5", "base_url": model.url}
        config = {
            "harness": harness,
            "sandbox": {"kind": "fake"},
            "runs": ATTEMPTS,
            "timeout": "5s",
        }
        Path(folder, "reeval.yaml").write_text(json.dumps(config))
        Path(folder, "test_e.py").write_text(EVAL)
        flags = ["--reeval-allow-unsandboxed", f"--reeval-concurrency={CONCURRENCY}", *options]
        seconds = timed([*PYTEST, *flags], folder).seconds
    least = (ATTEMPTS * REQUESTS - model.burst) / ALLOWED + REPLY_SECONDS
    row(title, f"{seconds:.0f} s", f"{seconds / least:.2f}x", model.refused)


if __name__ == "__main__":
    heading("The limit", "Time", "Of the least possible", "Refusals")
    measure("Steady, with Retry-After", Limited(8, is_window=False, says_when=True))
    measure("The same, under -n 4", Limited(8, is_window=False, says_when=True), "-n4")
    measure("Steady, with no header", Limited(8, is_window=False, says_when=False))
    measure("10 s windows, with Retry-After", Limited(40, is_window=True, says_when=True))
    measure("10 s windows, with no header", Limited(40, is_window=True, says_when=False))
