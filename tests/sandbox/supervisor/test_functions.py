import pytest

from pytest_reeval.sandbox.supervisor.functions import QUICK_BYTES, QUICK_ENTRIES


@pytest.mark.parametrize("size", [QUICK_BYTES - 100, QUICK_BYTES - 1, QUICK_BYTES + 1])
async def test_a_file_is_whole_on_either_side_of_the_limit(sandbox, size):
    before = await sandbox.mark()
    await sandbox.write({"f": b"x" * size})
    assert await sandbox.read("f") == b"x" * size
    assert b"+" + b"x" * size + b"\n" in (await sandbox.diff([(before, await sandbox.mark())])).raw


async def test_a_workspace_can_grow_past_the_limit_and_shrink_again(sandbox, sh):
    empty = await sandbox.mark()
    await sandbox.write({str(n): b"" for n in range(QUICK_ENTRIES + 1)})
    assert len((await sandbox.diff([(empty, await sandbox.mark())])).files) == QUICK_ENTRIES + 1
    await sh(sandbox, "rm *")
    assert await sandbox.mark() == empty


async def test_quick_work_has_the_agents_rights_and_leaves_the_supervisor_its_own(container, sh):
    status = "grep -E '^(Uid|Gid|Umask|CapEff)' /proc/1/status"
    before = await sh(container, status)
    await container.write({"a": b"a"})
    await container.mark()
    assert await container.read("/reeval/private/store/state") is None
    await sh(container, "ln -s /proc/1/maps link")
    assert await container.read("link") is None
    assert await sh(container, "stat -c %U:%G:%a a") == "reeval:reeval:644\n"
    assert await sh(container, status) == before
