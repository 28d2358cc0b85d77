"""Measure how the time and memory of one attempt grow with its turns.

    python benchmarks/turns.py

In each turn a fake agent writes 90 kB, to a new file or to the end of one.
"""

import tempfile
from pathlib import Path

from measuring import PYTEST, heading, row, timed

EVAL = """
import pytest
from pytest_reeval import fake_harness, fake_sandbox

agent = fake_harness(script=[[{{"exec": "head -c 67500 /dev/urandom | base64 {target}"}}]])

@pytest.mark.reeval(harness=agent, sandbox=fake_sandbox())
async def test_turns(c):
    for turn in range({turns}):
        assert (await c.send("Go on.")).changed()
        await c.write_file("between", str(turn))
"""


def main():
    heading("Turns", "Time", "A turn", "Peak memory")
    for title, target in (("a new file each", "> $(ls | wc -l).txt"), ("one file", ">> log")):
        for turns in (50, 200, 800) if target.startswith("> ") else (50, 200):
            with tempfile.TemporaryDirectory() as folder:
                Path(folder, "test_turns.py").write_text(EVAL.format(target=target, turns=turns))
                cost = timed(PYTEST, folder)
            each = f"{cost.seconds / turns * 1000:.0f} ms"
            row(f"{turns}, {title}", f"{cost.seconds:.1f} s", each, f"{cost.megabytes:.0f} MB")


if __name__ == "__main__":
    main()
