import pytest

from pytest_reeval import ReevalError, bubblewrap
from pytest_reeval.common.errors import Code
from pytest_reeval.sandbox.docker import Docker


async def test_without_a_cgroup_a_kill_for_memory_takes_both_signs(start, plain, bubblewrap_works):
    """A container runs out of memory in the machine's place, which raises the same count."""
    sandbox, small = await start(bubblewrap()), await start(Docker(image=plain.image, memory="64m"))
    endings = "exit 1", "sleep 600", "kill -9 $$"
    fails, is_stopped, is_killed = [await sandbox.spawn(f"cat; {each}") for each in endings]
    await sandbox.exec("true")
    assert (await small.exec(["python3", "-c", "b'x' * 500_000_000"])).exit_code == 137

    await fails.close_stdin()
    await is_stopped.kill()
    assert (await fails.wait(), await is_stopped.wait()) == (1, 137)
    assert (await sandbox.exec("kill -9 $$")).exit_code == 137
    await sandbox.check_health()

    await is_killed.close_stdin()
    await is_killed.wait()
    with pytest.raises(ReevalError, match="1 process killed as this machine ran out") as raised:
        await sandbox.check_health()
    assert raised.value.code is Code.OUT_OF_MEMORY
