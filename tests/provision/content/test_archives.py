import random

import pytest

from pytest_reeval import Environment, directory
from pytest_reeval.provision.content.files import expand
from pytest_reeval.provision.content.hidden import HiddenFiles
from pytest_reeval.provision.content.packed_files import is_big, pack
from pytest_reeval.provision.content.tree import TreeEntry

from ..sources.test_workspace import next_run


@pytest.fixture
def big(folder):
    draw = random.Random(0)
    files = {f"src/{n % 20}/{n}.py": draw.randbytes(draw.randrange(8000)) for n in range(600)}
    return folder("big", files | {"src/7/data.bin": draw.randbytes(3 * 2**20), "empty": b""})


def disk_use(folder):
    files = [path.stat() for path in folder.rglob("*") if path.is_file()]
    return sum({found.st_ino: found.st_size for found in files}.values())


@pytest.mark.parametrize("is_hidden", [False, True])
async def test_an_edit_caches_little_more_than_its_file(big, host, is_hidden):
    async def run():
        source = directory(big)
        if is_hidden:
            source = directory(await HiddenFiles().keep(source, next_run(host)))
        pack(expand({".": (source,)}), host)
        return disk_use(host.cache)

    first = await run()
    (big / "src/7/7.py").write_text("edited")
    (big / "src/0/0.py").unlink()
    assert 0 < await run() - first < first / 5


@pytest.mark.parametrize("count", [1000, 10_000])
def test_many_files_are_big_however_small(host, count):
    assert is_big(pack({f"src/{n}": TreeEntry(b"") for n in range(count)}, host)) is (count > 1000)


async def test_every_byte_arrives_and_the_first_sandbox_takes_no_snapshot(
    open_sandbox, big, snapshots
):
    environment = Environment("e", files=directory(big))
    first = await open_sandbox(environment)
    assert snapshots == []
    later = [await open_sandbox(environment) for _ in range(2)]
    assert len(snapshots) == 1
    for path in (path for path in big.rglob("*") if path.is_file()):
        assert await first.sandbox.read(str(path.relative_to(big))) == path.read_bytes()
    assert await later[1].sandbox.mark() == await first.sandbox.mark()
