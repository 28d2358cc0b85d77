import asyncio
import os

import pytest

from pytest_reeval import Environment, ReevalError, directory, file
from pytest_reeval.common.errors import Code
from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.sandbox.sandbox import Sandbox


async def test_files_of_every_kind_arrive(open_sandbox, backend, folder, sh):
    source = folder("my app", {"run.sh": "#!/bin/sh\necho ran", "src/é.txt": "é", "a.txt": "old"})
    (source / "run.sh").chmod(0o755)
    (source / "link").symlink_to("src/é.txt")
    ready = await open_sandbox(
        sandbox=backend,
        files={
            "app/a.txt": "new\r\n",
            "app": directory(source),
            "data.bin": b"\xff\x00",
            "~/.config/tool.sh": file(source / "run.sh"),
        },
        rules="Be brief.",
    )
    assert await ready.sandbox.read("app/a.txt") == b"new\r\n"
    assert await ready.sandbox.read("data.bin") == b"\xff\x00"
    assert await ready.sandbox.read("AGENTS.md") == b"Be brief."
    assert (
        await sh(ready, "app/run.sh; ~/.config/tool.sh; readlink app/link") == "ran\nran\nsrc/é.txt"
    )
    await sh(ready, "touch app/src/mine ~/.config/mine && echo more >> app/run.sh")


async def test_small_files_take_one_write_and_leave_nothing_on_the_host(
    open_sandbox, snapshots, host, monkeypatch
):
    calls = []
    for name in ("write", "unpack", "exec", "mark"):
        real = getattr(Sandbox, name)

        def spy(*args, _name=name, _real=real, **options):
            calls.append(_name)
            return _real(*args, **options)

        monkeypatch.setattr(Sandbox, name, spy)
    ready = await open_sandbox(files={"a.txt": "a", "~/b.txt": "b"})
    assert await ready.sandbox.read("~/b.txt") == b"b"
    assert (calls, snapshots, host.cache.exists()) == (["write"], [], False)


async def test_a_child_lays_its_folder_over_its_parents(open_sandbox, folder, ls):
    base = Environment("base", files=[directory(folder("a", {"1": "a", "2": "a"})), {"2": "base"}])
    ready = await open_sandbox(
        base.extend("child", files=directory(folder("b", {"1": "b", "3": "b"})))
    )
    assert await ls(ready) == ["1", "2", "3"]
    assert [await ready.sandbox.read(name) for name in "123"] == [b"b", b"base", b"b"]


async def test_a_directory_leaves_out_keys_and_dependencies(open_sandbox, folder, ls):
    names = [".env", ".env.example", ".git/HEAD", "a.py", "lib/b.js", "node_modules/c.js"]
    source = folder("app", dict.fromkeys(names, ""))
    assert await ls(await open_sandbox(files=directory(source))) == [
        ".env.example",
        "a.py",
        "lib/b.js",
    ]
    assert await ls(await open_sandbox(files=directory(source, default_ignores=False))) == names
    narrowed = directory(source, glob="*.js", into="x")
    assert await ls(await open_sandbox(files=narrowed)) == ["x/lib/b.js"]


async def test_a_directory_that_holds_the_evals_comes_without_them(open_sandbox, folder, ls):
    project = folder("p", {"app.py": "", "evals/test_a.py": "", "evals/hidden/test_b.py": ""})
    ready = await open_sandbox(files=directory(project), eval_files=[project / "evals/test_a.py"])
    assert await ls(ready) == ["app.py"]


async def test_an_edit_on_the_host_during_the_run_reaches_no_attempt(open_sandbox, folder):
    source = folder("app", {"a.txt": "before"})
    await open_sandbox(files=directory(source))
    (source / "a.txt").write_text("after")
    ready = await open_sandbox(files=directory(source))
    assert await ready.sandbox.read("a.txt") == b"before"


async def test_later_sandboxes_get_a_big_workspace_from_one_snapshot(
    open_sandbox, backend, folder, snapshots, sh
):
    source = folder("big", {"blob": os.urandom(5 * 2**20), "a.txt": "a"})
    for _ in range(3):
        ready = await open_sandbox(sandbox=backend, files=directory(source))
    assert len(snapshots) == 1
    before = await ready.sandbox.mark()
    await sh(ready, "echo b > a.txt")
    diff = await ready.sandbox.diff([(before, await ready.sandbox.mark())])
    assert [change.path for change in diff.files] == ["a.txt"]


async def test_a_big_workspace_is_unpacked_each_time_without_snapshots(
    open_sandbox, folder, snapshots
):
    class NoSnapshots(FakeSandbox):
        has_snapshots = False

    source = folder("big", {"blob": (blob := os.urandom(5 * 2**20))})
    for _ in range(2):
        ready = await open_sandbox(sandbox=NoSnapshots(), files=directory(source))
        assert await ready.sandbox.read("blob") == blob
    assert snapshots == []


async def test_a_failed_or_cancelled_open_leaves_no_sandbox(open_sandbox, tmp_path, eventually):
    where = tmp_path / "where"
    with pytest.raises(ReevalError) as caught:
        await open_sandbox(setup=f"pwd > '{where}'; false")
    assert caught.value.code is Code.SETUP_FAILED
    assert not os.path.exists(where.read_text().strip())

    where.write_text("")
    opening = asyncio.create_task(open_sandbox(setup=f"pwd > '{where}'; sleep 600"))
    await eventually(where.read_text)
    opening.cancel()
    with pytest.raises(asyncio.CancelledError):
        await opening
    assert not os.path.exists(where.read_text().strip())


async def test_a_closing_callback_is_called_once(open_sandbox):
    calls = []
    ready = await open_sandbox()
    ready.on_close(lambda: calls.append("closed"))
    assert calls == []
    await ready.close()
    await ready.close()
    assert calls == ["closed"]
