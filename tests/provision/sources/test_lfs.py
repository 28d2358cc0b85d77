import hashlib
import shutil

import pytest

from pytest_reeval import ReevalError, git
from pytest_reeval.common.errors import Code
from pytest_reeval.provision.content.secret_files import drop_from_cache
from pytest_reeval.provision.prepare import prepare

from .test_workspace import TOKEN, next_run

MODEL = bytes(range(256)) * 2000
ATTRIBUTES = {".gitattributes": "*.bin filter=lfs diff=lfs merge=lfs -text\n"}


def oid(data):
    return hashlib.sha256(data).hexdigest()


def pointer(data):
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{oid(data)}\nsize {len(data)}\n"


@pytest.fixture
def git_lfs(require):
    require(shutil.which("git-lfs"), "git-lfs is not installed")


async def test_contents_come_with_the_token_and_rerun_offline(
    git_lfs, open_sandbox, recipe, host, commit, remote, sh
):
    remote.token = host.variables["GIT_TOKEN"] = TOKEN
    remote.lfs[oid(MODEL)] = MODEL
    files = {"é/a.bin": pointer(MODEL), "plain.bin": "no pointer", "a.txt": pointer(b"unmarked")}
    left = {".lfsconfig": "[lfs]\nfetchexclude = huge/*, x", "huge/a.bin": pointer(b"huge")}
    sha = commit("app", ATTRIBUTES | files | left | {"unwanted.bin": pointer(b"gone")})
    workspace = git(remote.url, ref=sha, token="GIT_TOKEN", exclude="unwanted.*", init=True)

    ready = await open_sandbox(workspace=workspace)

    contents = [await ready.sandbox.read(path) for path in (*files, "huge/a.bin")]
    assert contents == [MODEL, b"no pointer", files["a.txt"].encode(), pointer(b"huge").encode()]
    await ready.sandbox.write({"~/.gitconfig": b'[filter "lfs"]\nprocess = git-lfs filter-process'})
    assert await sh(ready, "touch é/a.bin; git status --short") == ""
    remote.failures = 100
    assert await prepare(recipe(workspace=workspace), next_run(host))


async def test_the_users_own_store_needs_no_server(open_sandbox, commit, folder, tmp_path):
    commit("app", ATTRIBUTES | {"data/a.bin": pointer(MODEL)})
    name = oid(MODEL)
    folder("app", {f".git/lfs/objects/{name[:2]}/{name[2:4]}/{name}": MODEL})
    ready = await open_sandbox(workspace=git(tmp_path / "app/data"))
    assert await ready.sandbox.read("a.bin") == MODEL


async def test_contents_that_the_server_lacks_are_refused(git_lfs, recipe, host, commit, remote):
    remote.token = host.variables["GIT_TOKEN"] = TOKEN
    commit("app", ATTRIBUTES | {"a.bin": pointer(MODEL)})
    told = r"Git LFS stores a.bin, which could not .*Object does not exist.*list it in exclude="
    with pytest.raises(ReevalError, match=told) as caught:
        await prepare(recipe(workspace=git(remote.url, token="GIT_TOKEN")), host)
    assert caught.value.code is Code.FETCH_FAILED
    assert not list((host.cache / "lfs").iterdir())


async def test_without_git_lfs_the_fix_is_to_install_it(recipe, host, commit, remote, tmp_path):
    commit("app", ATTRIBUTES | {"a.bin": pointer(MODEL)})
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/git").symlink_to(shutil.which("git"))
    host.variables["PATH"] = str(tmp_path / "bin")
    with pytest.raises(ReevalError, match="git-lfs is not on this machine's PATH"):
        await prepare(recipe(workspace=git(remote.url)), host)


async def test_a_secret_in_contents_is_masked_and_not_kept(
    git_lfs, open_sandbox, host, commit, remote
):
    key = host.variables["SHOP_API_KEY"] = "sk-4f9c2b7e1d8a6035c9e2b4f7a1d0"
    remote.lfs[oid(key.encode())] = key.encode()
    commit("app", ATTRIBUTES | {"a.bin": pointer(key.encode())})
    ready = await open_sandbox(workspace=git(remote.url))
    assert await ready.sandbox.read("a.bin") == b"REDACTED"
    drop_from_cache(host, [])
    stored = [path.read_bytes() for path in host.cache.rglob("*") if path.is_file()]
    assert not [data for data in stored if key.encode() in data]
