import io
import tarfile

import pytest

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.sandbox import functions


def tar_of(*members):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, data, attributes in members:
            info = tarfile.TarInfo(name).replace(**attributes)
            info.size = len(data)
            info.type = tarfile.SYMTYPE if info.linkname else tarfile.REGTYPE
            tar.addfile(info, io.BytesIO(data))
    return buffer.getvalue()


@pytest.mark.parametrize(
    "plant",
    [
        "mkdir d; echo planted > d/f; chmod 400 d/f; chmod 500 d",
        "mkdir -p d/f/deep; touch d/f/deep/x; chmod 500 d/f/deep",
        "mkdir d; mkfifo d/f",
        "mkdir d; ln -s ~/decoy/f d/f",
        "mkdir d; ln ~/decoy/f d/f",
        "ln -s ~/decoy d",
        "ln -s nowhere d",
        "touch d",
    ],
)
@pytest.mark.parametrize("how", ["write", "unpack"])
async def test_what_is_in_the_way_is_replaced(sandbox, sh, plant, how):
    await sh(sandbox, f"mkdir ~/decoy; echo decoy > ~/decoy/f; {plant}")
    if how == "write":
        await sandbox.write({"d/f": b"real\n"})
    else:
        await sandbox.unpack(tar_of(("d/f", b"real\n", {})))
    assert await sh(sandbox, "test ! -L d -a ! -L d/f; cat d/f ~/decoy/f") == "real\ndecoy\n"


async def test_a_rewritten_script_stays_executable(sandbox, sh):
    await sh(sandbox, "touch run; chmod +x run")
    await sandbox.write({"run": b"#!/bin/sh\necho new\n"})
    assert await sh(sandbox, "./run") == "new\n"


@pytest.mark.parametrize("make", ["mkfifo f", "mkdir f", "ln -s f f", "ln -s /dev/zero f"])
async def test_only_a_plain_file_is_read(sandbox, sh, make):
    await sh(sandbox, make)
    assert await sandbox.read("f") is None


async def test_a_file_past_the_limit_is_refused(sandbox, monkeypatch):
    await sandbox.write({"f": bytes(3 << 20)})
    monkeypatch.setattr(functions, "MAX_ANSWER_BYTES", 1 << 20)
    with pytest.raises(ReevalError, match="more than 1 MiB") as raised:
        await sandbox.read("f")
    assert raised.value.code is Code.LIMIT_EXCEEDED
    assert not await sandbox.has_orphans()


async def test_unpack_streams_a_file_with_its_modes_and_links(sandbox, sh, tmp_path):
    archive = tmp_path / "a.tar"
    members = ("bin/run", bytes(2 << 20), {"mode": 0o4755}), ("link", b"", {"linkname": "bin/run"})
    archive.write_bytes(tar_of(*members))
    await sandbox.unpack(archive, "~")
    assert await sh(sandbox, "cd; test -x link -a ! -u link; readlink link") == "bin/run\n"
    assert await sandbox.read("~/link") == bytes(2 << 20)


async def test_an_archive_cannot_write_outside_its_folder(sandbox):
    with pytest.raises(ReevalError, match="leads out of its folder"):
        await sandbox.unpack(tar_of(("../out", b"x", {})), "in")
    await sandbox.unpack(tar_of(("up", b"", {"linkname": ".."}), ("up/out", b"x", {})), "in")
    assert await sandbox.list_files() == ["in/up/out"]


@pytest.mark.parametrize("path", ["", "a\0b", "x" * 300, ".", "~", ".."])
async def test_a_path_that_cannot_be_written_is_misuse(sandbox, path):
    await sandbox.write({"kept": b""})
    with pytest.raises(ReevalError) as raised:
        await sandbox.write({path: b""})
    assert raised.value.code is Code.MISUSE
    assert await sandbox.list_files() == ["kept"]


async def test_a_folder_outside_a_fake_sandbox_is_never_replaced(sandbox, tmp_path):
    (tmp_path / "precious").touch()
    with pytest.raises(ReevalError, match="Is a directory"):
        await sandbox.write({str(tmp_path): b""})
    assert (tmp_path / "precious").exists()


async def test_files_are_listed_shallowest_first(sandbox):
    await sandbox.write(dict.fromkeys(["a/b/c", "a/x", "z", ".git/HEAD", "node_modules/m"], b""))
    assert await sandbox.list_files() == ["z", "a/x", "a/b/c"]
    assert await sandbox.list_files(limit=2) == ["z", "a/x"]
