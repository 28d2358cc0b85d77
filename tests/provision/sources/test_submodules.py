import shutil

import pytest

from pytest_reeval import ReevalError, git, skill
from pytest_reeval.common.errors import Code
from pytest_reeval.provision.prepare import prepare
from pytest_reeval.provision.sources.git import resolve_url

from ... import support
from .test_workspace import AN_EVAL, TOKEN, next_run

LOCAL = ("-c", "protocol.file.allow=always")
NESTED = [".gitmodules", "app.py", "my lib/.gitmodules", "my lib/deep/deep.py", "my lib/lib.py"]


@pytest.fixture
def link(tmp_path):
    """Commit a submodule to the repository `name`, without a copy of it."""

    def link(name, path, url, sha, **options):
        def run(*words):
            return support.git(*words, cwd=tmp_path / name)

        for key, value in ({"path": path, "url": url} | options).items() if url else ():
            run("config", "--file=.gitmodules", f"submodule.{path}.{key}", value)
            run("add", ".gitmodules")
        run("update-index", "--add", "--cacheinfo", f"160000,{sha},{path}")
        run("commit", "--quiet", "--message=link")
        return run("rev-parse", "HEAD")

    return link


@pytest.fixture
def app(commit, link):
    """The SHA of `app`, which has `lib`, which has `deep`. Both have later commits."""
    deep = commit("deep", {"deep.py": "old"})
    commit("lib", {"lib.py": "old"})
    lib = link("lib", "deep", "../deep", deep)
    commit("deep", {"deep.py": "later"})
    link("lib", "deep", "../deep", commit("deep", {"later.py": ""}))
    commit("app", {"app.py": ""})
    return link("app", "my lib", "../lib", lib)


@pytest.mark.parametrize("how", ["http", "old server", "file", "folder"])
async def test_nested_submodules_come_as_pinned(open_sandbox, app, remote, tmp_path, ls, sh, how):
    remote.is_old = how == "old server"
    repo = {"file": (tmp_path / "app").as_uri(), "folder": tmp_path / "app"}.get(how, remote.url)
    ready = await open_sandbox(workspace=git(repo))
    assert await ls(ready) == NESTED
    assert await sh(ready, "cat my*/lib.py my*/deep/deep.py") == "oldold"


async def test_a_commit_on_no_branch_comes_and_reruns_offline(
    recipe, host, commit, link, remote, tmp_path
):
    commit("lib", {"a": "1"})
    support.git("checkout", "--quiet", "--detach", cwd=tmp_path / "lib")
    loose = commit("lib", {"a": "2"})
    support.git("checkout", "--quiet", "main", cwd=tmp_path / "lib")
    commit("app", {"b": ""})
    pinned = recipe(workspace=git(remote.url, ref=link("app", "lib", "../lib", loose)))
    first = await prepare(pinned, next_run(host))
    remote.failures = 100
    assert await prepare(pinned, next_run(host)) == first


@pytest.mark.parametrize("is_checked_out", [True, False])
async def test_the_users_own_copy_has_a_commit_that_was_never_pushed(
    open_sandbox, app, commit, tmp_path, sh, is_checked_out
):
    support.git(*LOCAL, "clone", "--quiet", "--recurse-submodules", "app", "mine", cwd=tmp_path)
    (tmp_path / "mine/my lib/lib.py").write_text("new")
    support.commit_all(tmp_path / "mine/my lib")
    support.commit_all(tmp_path / "mine")
    (tmp_path / "mine/my lib/lib.py").write_text("uncommitted")
    for gone in ("lib", "deep", *([] if is_checked_out else ["mine/my lib"])):
        shutil.rmtree(tmp_path / gone)
    ready = await open_sandbox(workspace=git(tmp_path / "mine"))
    assert await sh(ready, "cat my*/lib.py my*/deep/deep.py") == "newold"


async def test_a_clone_without_submodules_finds_them_beside_its_remote(
    open_sandbox, app, remote, tmp_path, ls
):
    support.git("clone", "--quiet", "app", "elsewhere/mine", cwd=tmp_path)
    support.git("remote", "set-url", "origin", remote.url, cwd=tmp_path / "elsewhere/mine")
    assert await ls(await open_sandbox(workspace=git(tmp_path / "elsewhere/mine"))) == NESTED
    assert remote.requests


async def test_only_what_is_wanted_is_fetched(open_sandbox, app, link, remote, ls, sh, said):
    link("app", "private", "../gone", app)
    link("app", "optional", "../gone", app, update="none")
    link("app", "stray", None, app)
    ready = await open_sandbox(workspace=git(remote.url, exclude=["/private/", "lib.py"]))
    assert await ls(ready) == NESTED[:-1]
    await sh(ready, "rmdir optional stray && test ! -e private")
    assert "warning: stray is a submodule with no URL in .gitmodules" in "".join(said)
    inner = await open_sandbox(workspace=git(remote.url, path="my lib/deep"))
    assert await ls(inner) == ["deep.py"]


@pytest.mark.parametrize(
    ("url", "told"),
    [
        ("../gone", "/gone: it could not be fetched"),
        ("../deep", "/deep: the repository has no ref"),
        ("{tmp}/app", "it is on this machine, where a remote repository may not lead"),
    ],
)
async def test_one_that_cannot_be_fetched_is_refused(
    recipe, host, app, link, remote, tmp_path, url, told
):
    link("app", "vendor/x", url.format(tmp=tmp_path), app)
    with pytest.raises(ReevalError, match=f"the submodule vendor/x, at .*{told}") as caught:
        await prepare(recipe(workspace=git(remote.url)), host)
    assert caught.value.code is Code.FETCH_FAILED
    assert caught.value.message.endswith("To do without it, list it in exclude=.")


async def test_a_token_goes_to_the_submodules_of_its_own_server_alone(
    recipe, host, app, commit, link, remote
):
    remote.token = host.variables["GIT_TOKEN"] = TOKEN
    deep = commit("deep", {"a": ""})
    link("app", "by-ssh", "git@127.0.0.1:deep", deep)
    host.variables["GIT_SSH_COMMAND"] = "false"
    private = recipe(workspace=git(remote.url, token="GIT_TOKEN"))
    await prepare(private, next_run(host))

    other = remote.start()
    link("app", "other", f"http://127.0.0.1:{other}/deep", deep)
    with pytest.raises(ReevalError, match="not readable with this machine's git credentials"):
        await prepare(private, next_run(host))
    assert {login for port, login in remote.logins if port == other} == {""}


async def test_a_project_that_is_a_submodule_keeps_its_evals_out(
    open_sandbox, commit, link, tmp_path, ls
):
    evals = commit(".", {"test_it.py": AN_EVAL, "known.py": "", "hidden/a.py": "", "README": ""})
    commit("app", {"app.py": ""})
    link("app", "checks", str(tmp_path), evals)
    ready = await open_sandbox(workspace=git(tmp_path / "app"), eval_files=[tmp_path / "known.py"])
    assert await ls(ready) == [".gitmodules", "app.py", "checks/README"]


async def test_a_skill_may_be_a_submodule(open_sandbox, commit, link, remote):
    sha = commit("review", {"SKILL.md": "---\nname: review\ndescription: Reviews.\n---\nLook."})
    commit("app", {"README": ""})
    link("app", "skills/review", "../review", sha)
    ready = await open_sandbox(skills=skill.git(remote.url))
    assert ready.installed.skills == ("review",)


@pytest.mark.parametrize("init", [False, True])
async def test_only_its_own_ignore_rules_apply_in_one(open_sandbox, commit, link, remote, sh, init):
    lib = commit("lib", {".gitignore": "/out/\n*.o", "a.gen": "", "build/a": ""})
    commit("app", {"web/.gitignore": "vendor/\nbuild/\n*.gen"})
    link("app", "web/vendor/lib", "../lib", lib)
    ready = await open_sandbox(workspace=git(remote.url, path="web", init=init))
    before = await ready.sandbox.mark()
    await sh(ready, "touch a.gen vendor/a; cd vendor/lib; mkdir out; touch out/a a.o new.gen")
    await sh(ready, "cd vendor/lib; echo fixed | tee a.gen build/a")
    diff = await ready.sandbox.diff([(before, await ready.sandbox.mark())])
    edited = [change.path.removeprefix("vendor/lib/") for change in diff.files]
    assert edited == ["a.gen", "build/a", "new.gen"]


def test_an_edit_inside_one_is_diffed_sealed_and_regraded(project, app, remote):
    project.config("""
        sandbox: {kind: fake}
        harness: {kind: fake, files: {my lib/deep/deep.py: fixed}}
    """)
    project.evals(f"""
        @pytest.mark.reeval(environment=Environment("e", workspace=git("{remote.url}", init=True)))
        async def test_e(c):
            assert await c.exec("git submodule update --init && git diff --exit-code")
            turn = await c.send("Go.")
            assert [change.path for change in turn.diff.files] == ["my lib/deep/deep.py"]
            assert (await c.exec("git diff --name-only")).stdout.strip() == "my lib/deep/deep.py"
            assert await (await c.seal(keep="/my lib/")).has_file("my lib/deep/deep.py", "fixed")
    """)
    first = project.run()
    assert first.attempt["outcome"] == "pass"
    project.config("sandbox: {kind: fake}\nharness: {kind: fake}")
    assert project.run("--reeval-regrade", first.record["runId"]).attempt["outcome"] == "pass"


@pytest.mark.parametrize(
    ("url", "base", "resolved"),
    [
        ("../lib.git", "https://example.com/acme/app.git/", "https://example.com/acme/lib.git"),
        ("./lib", "https://example.com/app", "https://example.com/app/lib"),
        ("../../other/lib", "git@example.com:acme/app", "git@example.com:other/lib"),
        ("../lib", "ssh://git@example.com:22/app", "ssh://git@example.com:22/lib"),
        (
            "../../../example.org/lib",
            "https://example.com/a",
            "https://example.com/example.org/lib",
        ),
        ("../lib", "file:///srv/app", "file:///srv/lib"),
        ("../lib", "/srv/a:b/app", "/srv/a:b/lib"),
    ],
)
def test_a_relative_url_stays_on_its_parents_server(url, base, resolved):
    assert resolve_url(url, base) == resolved
