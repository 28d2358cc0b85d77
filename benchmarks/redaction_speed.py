"""Time the redactor on clean input: python benchmarks/redaction_speed.py"""

import base64
import random
import string
import sysconfig
import time
import zlib
from pathlib import Path

from pytest_reeval.results.redaction import Redactor

SECRETS = 5


def seconds(work, argument, times=1):
    start = time.process_time()
    for _ in range(times):
        work(argument)
    return (time.process_time() - start) / times


def binary_patch(content):
    deflated = zlib.compress(content)
    rows = (deflated[at : at + 52] for at in range(0, len(deflated), 52))
    lines = (
        (string.ascii_uppercase + string.ascii_lowercase)[len(row) - 1].encode()
        + base64.b85encode(row, pad=True)
        for row in rows
    )
    header = b"diff --git a/f b/f\nGIT binary patch\nliteral %d\n" % len(content)
    return header + b"\n".join(lines) + b"\n\n"


def main():
    rng = random.Random(0)
    keys = {
        f"KEY_{n}": base64.urlsafe_b64encode(rng.randbytes(75)).decode() for n in range(SECRETS)
    }
    redactor = Redactor(keys)
    print(f"first use, {SECRETS} secrets: {seconds(redactor.text, '') * 1e3:.0f} ms")
    line = "container started in 82ms for evals/test_greet.py::test_greets"
    print(f"a trace line: {seconds(redactor.text, line, 20_000) * 1e6:.1f} us")

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    source = b"".join(path.read_bytes() for path in files)
    text = source.decode()
    lines = [{"type": "tool", "output": text[at : at + 500]} for at in range(0, len(text), 500)]
    for name, work, argument in (
        ("text", redactor.text, text),
        ("transcript", redactor.json, lines),
        ("text patch", redactor.patch, b"+" + source.replace(b"\n", b"\n+")),
        ("binary patch", redactor.patch, binary_patch(rng.randbytes(len(source)))),
    ):
        print(f"{name}: {len(source) / 1e6 / seconds(work, argument):.0f} MB/s")


if __name__ == "__main__":
    main()
