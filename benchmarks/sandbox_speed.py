"""How long a sandbox's operations take: python benchmarks/sandbox_speed.py [IMAGE | KIND]"""

import asyncio
import statistics
import sys
import time
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from pytest_reeval.common.host import Host
from pytest_reeval.sandbox.docker import Docker
from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.sandbox.local.bubblewrap import Bubblewrap
from pytest_reeval.sandbox.sandbox import Sandbox

WITHOUT_IMAGE = {"bubblewrap": Bubblewrap(), "fake": FakeSandbox()}

MAKE_FILES = """
import os
for n in range(20_000):
    os.makedirs(f"src/{n // 1000}/{n // 20}", exist_ok=True)
    open(f"src/{n // 1000}/{n // 20}/{n}.py", "w").write(f"value = {n}\\n" * 50)
open(".gitignore", "w").write("*.log\\nbuild/\\n")
"""


async def report(title, work, times=1):
    lengths = []
    for _ in range(times):
        started = time.perf_counter()
        await work()
        lengths.append(time.perf_counter() - started)
    print(f"{title:50} {statistics.median(lengths) * 1000:9.1f} ms")


@asynccontextmanager
async def opened(backend, image):
    sandbox = await Sandbox.start(backend, image, trace=lambda *_, **__: None)
    try:
        yield sandbox
    finally:
        await sandbox.close()


async def time_to_ready(backend, image):
    async with AsyncExitStack() as stack:
        await report("ready", lambda: stack.enter_async_context(opened(backend, image)), 21)


async def many(backend, image, count, at_once):
    attempts = asyncio.Semaphore(at_once)
    everyone = asyncio.Barrier(count if count == at_once else 1)

    async def one():
        async with attempts, opened(backend, image) as sandbox:
            await sandbox.exec("true")
            await everyone.wait()

    await asyncio.gather(*(one() for _ in range(count)))


async def change_and_diff(sandbox, before):
    await sandbox.exec("echo x >> changed")
    assert len((await sandbox.diff([(before, await sandbox.mark())])).files) == 1


async def download(sandbox):
    async def send(reader, writer):
        for _ in range(1000):
            writer.write(bytes(100_000))
            await writer.drain()

    port = await sandbox.listen(send)
    client = f"import socket\ns = socket.create_connection(('127.0.0.1', {port}))\n"
    await sandbox.exec(["python3", "-c", client + "while s.recv(1 << 20): pass"])


async def main(image):
    backend = WITHOUT_IMAGE.get(image) or Docker(image=image)
    if image in WITHOUT_IMAGE:
        image = await backend.prepare([], Host(root=Path.cwd(), variables={}, say=print, once=None))
    await time_to_ready(backend, image)
    async with opened(backend, image) as sandbox:
        await report("one command", lambda: sandbox.exec("true"), 300)
        await report("1 GB of output", lambda: sandbox.exec("head -c 1000000000 /dev/zero"))
        await report("100 MB over a connection", lambda: download(sandbox), 3)
        before = await sandbox.mark()
        await report("a mark, nothing changed", sandbox.mark, 30)
        await report("a change, a mark and a diff", lambda: change_and_diff(sandbox, before), 30)
    async with opened(backend, image) as sandbox:
        await sandbox.exec(["python3", "-c", MAKE_FILES])
        await report("20,000 files: the first mark", sandbox.mark)
        frozen = await sandbox.freeze()
    started = time.perf_counter()
    async with opened(backend, frozen) as sandbox:
        print(
            f"{'20,000 files, frozen: start':50} {(time.perf_counter() - started) * 1000:9.1f} ms"
        )
        await report("20,000 files, frozen: the first mark", sandbox.mark)
        before = await sandbox.mark()
        title = "20,000 files, frozen: a change, a mark and a diff"
        await report(title, lambda: change_and_diff(sandbox, before), 5)
    await backend.discard(frozen)
    for count, at_once in ((1, 1), (20, 4), (32, 32), (200, 200)):
        title = f"start, a command and close: {count}, {at_once} at once"
        await report(title, lambda c=count, a=at_once: many(backend, image, c, a))


asyncio.run(main(sys.argv[1] if len(sys.argv) > 1 else "reeval-test-plain"))
