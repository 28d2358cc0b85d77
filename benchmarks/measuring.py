"""What a whole process costs, and tables of it."""

import os
import subprocess
import sys
import sysconfig
import tempfile
import time
from dataclasses import dataclass

PYTEST = [sys.executable, "-m", "pytest", "-q"]
REEVAL = [os.path.join(sysconfig.get_path("scripts"), "reeval")]


@dataclass(frozen=True, order=True)
class Cost:
    seconds: float

    megabytes: float
    """The peak RSS of the largest process."""

    processor_seconds: float
    """Of the process, and of the children that it waited for."""


def timed(command, folder, env=None, codes=(0,)):
    """Run a command, which must exit with one of `codes`."""
    # Without bytecode every run would compile pytest's plugins again, which no user's does.
    env = os.environ | {"PYTHONDONTWRITEBYTECODE": ""} | (env or {})
    with tempfile.TemporaryFile("w+") as output:
        started = time.perf_counter()
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output
        )
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode not in codes:
            output.seek(0)
            sys.exit(f"{output.read()[-5000:]}\n{command} exited with {process.returncode}")
    megabytes = usage.ru_maxrss / (1024**2 if sys.platform == "darwin" else 1024)
    return Cost(seconds, megabytes, usage.ru_utime + usage.ru_stime)


def least_processor_time(command, folder, repeats=3):
    return min(timed(command, folder).processor_seconds for _ in range(repeats))


def heading(*titles):
    row(*titles)
    row("---", *["--:"] * (len(titles) - 1))


def row(title, *cells):
    print(f"| {title:<34} |", *(f"{cell:>17} |" for cell in cells), flush=True)
