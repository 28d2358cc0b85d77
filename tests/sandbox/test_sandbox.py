import asyncio
import tracemalloc

import pytest

from pytest_reeval.common.errors import Code, ReevalError


@pytest.mark.parametrize(
    ("command", "options", "complaint"),
    [
        ("#" * 200_000, {}, "under 128 KiB"),
        (["echo", *(letter * 100_000 for letter in "abcdefghijk")], {}, "fit in 1024 KiB"),
        ("echo \0", {}, "no NUL"),
        ([], {}, "cannot be empty"),
        ("true", {"env": {"A=B": ""}}, "name of a variable"),
        ("true", {"cwd": "a\0"}, "NUL"),
    ],
    ids=["long", "many", "nul", "empty", "variable", "cwd"],
)
async def test_a_command_that_cannot_be_is_misuse(sandbox, command, options, complaint):
    with pytest.raises(ReevalError, match=complaint) as raised:
        await sandbox.exec(command, **options)
    assert raised.value.code is Code.MISUSE
    assert (await sandbox.exec("echo " + "x" * 100_000)).exit_code == 0


async def test_a_folder_that_is_not_there_fails_the_command(sandbox):
    done = await sandbox.exec("true", cwd="gone")
    assert done.exit_code == 127
    assert done.stderr.endswith(b"/gone: No such file or directory\n")


async def test_a_command_starts_as_from_a_shell(sandbox):
    done = await sandbox.exec(
        "yes | head -1; umask; for n in 3 4 5 6; do test -e /dev/fd/$n && echo $n; done"
    )
    assert (done.stdout, done.stderr) == (b"y\n0022\n", b"")


async def test_many_commands_run_at_once(sandbox):
    results = await asyncio.gather(*(sandbox.exec("cat", stdin=b"%d" % n) for n in range(40)))
    assert [done.stdout for done in results] == [b"%d" % n for n in range(40)]


async def test_a_command_that_is_killed_as_it_starts_leaves_nothing(sandbox):
    for _ in range(10):
        assert (await sandbox.exec("sleep 600 & sleep 600", timeout=0)).timed_out
    assert not await sandbox.has_orphans()


async def test_marks_taken_at_once_agree(sandbox):
    await sandbox.write({f"f{n}": b"%d" % n for n in range(50)})
    assert len(set(await asyncio.gather(*(sandbox.mark() for _ in range(5))))) == 1


async def test_a_gigabyte_of_output_takes_little_memory(sandbox):
    tracemalloc.start()
    try:
        done = await sandbox.exec("head -c 1000000000 /dev/zero; echo end")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert done.truncated
    assert done.stdout.endswith(b"\0end\n")
    assert peak < 40 << 20
