from dataclasses import replace
from pathlib import Path

import pytest

from pytest_reeval import ReevalError, directory
from pytest_reeval.common.errors import Code
from pytest_reeval.provision.problems import arguments_of
from pytest_reeval.provision.seal import SealArguments, seal
from pytest_reeval.sandbox.diff import Span
from pytest_reeval.sandbox.supervisor.records.marks import MAX_COPIES

FILES = {"src/app.py": "bug", "src/old/gone.py": "", "tests/test_app.py": "test"}


def sealing(keep, files=None):
    return arguments_of("seal()", SealArguments, {"keep": keep, "files": files or {}}, Path.cwd())


@pytest.fixture
async def sealed_after(open_sandbox, backend, sh):
    """Let the agent run a command, then seal."""
    sealed = []

    async def sealed_after(command, keep, files=None, given=None, then="true"):
        given = FILES | (given or {})
        ready = await open_sandbox(sandbox=backend, files=given, setup="echo ready > ~/set-up")
        before = await ready.sandbox.mark()
        await sh(ready, command)
        after = await ready.sandbox.mark()
        diff = replace(await ready.sandbox.diff([(before, after)]), ignored=ready.sandbox.unmarked)
        spans = [Span(before, after, diff)]
        await sh(ready, f"echo by a check > src/later; {then}")
        sealed.append(await seal(ready, spans, sealing(keep, files)))
        return sealed[-1]

    yield sealed_after
    for ready in sealed:
        await ready.close()


async def test_only_changes_under_keep_are_carried(sealed_after, folder, ls, sh):
    sealed = await sealed_after(
        """
        echo fixed > src/app.py; rm -r src/old; echo 'echo ran' > 'src/my tool'; chmod +x src/my*
        rm tests/test_app.py; echo rigged | tee conftest.py tests/conftest.py tests/hidden.py
        mkdir -p ~/.local/bin; touch ~/.local/bin/pytest; echo 'exit 0' > ~/.profile
        sleep 600 &
        """,
        keep="src/**",
        files={"tests": directory(folder("hidden", {"hidden.py": "real"}))},
    )
    assert await ls(sealed) == ["src/app.py", "src/my tool", "tests/hidden.py", "tests/test_app.py"]
    assert await sh(sealed, "cat src/app.py ~/set-up; src/my*; cat tests/hidden.py") == (
        "fixed\nready\nran\nreal"
    )
    await sh(sealed, "test ! -e src/old && test ! -e ~/.local && ! grep -s 'exit 0' ~/.profile")
    assert not await sealed.sandbox.has_orphans()


async def test_a_symlink_leads_only_to_the_agents_own_work(sealed_after, sh):
    sealed = await sealed_after(
        """
        cd src; ln -s app.py fine; ln -s ./old/ fine-too; ln -s "$HOME" out; ln -s ../.. up
        ln -s ../tests/test_app.py unkept; ln -s spec/answer.py answer; ln -s spec answers
        ln -s . here; ln -s here/../../src/app.py twisted; ln -s old spec
        """,
        keep=["src"],
        files={"src/spec/answer.py": "hidden"},
    )
    assert await sh(sealed, "find . -type l | sort") == "./src/fine\n./src/fine-too"
    assert await sh(sealed, "cat src/spec/answer.py; ls src/old") == "hiddengone.py"


async def test_files_and_folders_can_change_places(sealed_after, ls):
    sealed = await sealed_after(
        "rm -r src/*; mkdir -p src/app.py src/hidden; touch src/app.py/a src/old src/hidden/a",
        keep=["src"],
        files={"src/hidden": ""},
    )
    assert await ls(sealed, "src") == ["app.py/a", "hidden", "old"]


async def test_ignored_work_is_carried_but_no_tools_folder(sealed_after, ls, sh):
    sealed = await sealed_after(
        """
        cd src; mkdir -p lib/__pycache__ dist node_modules ../lib
        echo 'echo ran' > lib/new; chmod +x lib/new; rm lib/stale; ln -s new lib/link
        ln -s /etc lib/out; touch lib/__pycache__/new.pyc dist/a node_modules/a ../lib/unkept
        """,
        keep=["/src/"],
        given={".gitignore": "lib/\ndist/", "src/lib/stale": ""},
    )
    found = "find . ! -type d ! -name '*.py' ! -name .gitignore | sort; src/lib/link"
    assert await sh(sealed, found) == "./src/dist/a\n./src/lib/link\n./src/lib/new\nran"


async def test_ignored_work_comes_as_the_agent_left_it(sealed_after, sh):
    sealed = await sealed_after(
        "cd src; mkdir lib; cd lib; echo agent | tee a b c; chmod +x b; ln -s a link",
        then="cd src/lib; echo eval > a; chmod -x b; rm c; ln -sf b link",
        keep=["/src/"],
        given={".gitignore": "lib/"},
    )
    found = await sh(sealed, "cd src/lib; test -x b && cat a c && readlink link")
    assert found == "agent\nagent\na"


async def test_more_ignored_files_than_are_copied_all_come(sealed_after, sh):
    sealed = await sealed_after(
        f"mkdir src/lib; for n in $(seq {MAX_COPIES + 5}); do echo $n > src/lib/$n; done",
        keep=["/src/"],
        given={".gitignore": "lib/"},
    )
    assert int(await sh(sealed, "cat src/lib/* | wc -l")) == MAX_COPIES + 5


async def test_a_package_called_venv_is_carried_but_no_virtual_environment(sealed_after, ls, sh):
    sealed = await sealed_after(
        "echo new > src/venv/__init__.py; python3 -m venv --without-pip src/old/venv",
        keep=["/src/"],
        given={".gitignore": "venv/", "src/venv/__init__.py": "old"},
    )
    assert await sh(sealed, "cat src/venv/__init__.py; ls -A src/old") == "new\ngone.py"


async def test_the_folders_that_the_agent_left_empty_come(sealed_after, sh):
    sealed = await sealed_after(
        "mkdir unkept; cd src; mkdir -p 'é 1/deep' logs node_modules/a; rm old/gone.py",
        then="touch src/logs/a; mkdir src/evals",
        keep=["/src/"],
        given={".gitignore": "logs/"},
    )
    found = await sh(sealed, "find . -type d -empty | LC_ALL=C sort")
    assert found.splitlines() == ["./src/logs", "./src/old", "./src/é 1/deep"]


async def test_a_file_too_large_for_a_mark_is_carried_whole(sealed_after, sh):
    grow = "dd if=/dev/null of=src/big bs=1048576 seek=101; echo end >> src/big"
    sealed = await sealed_after(grow, keep=["/src/"])
    assert await sh(sealed, "wc -c < src/big; tail -c 4 src/big") == f"{(101 << 20) + 4}\nend"


async def test_sealing_before_any_turn_gives_the_environment(open_sandbox, ls):
    sealed = await seal(await open_sandbox(files=FILES), [], sealing(["src"]))
    try:
        assert await ls(sealed) == sorted(FILES)
    finally:
        await sealed.close()


@pytest.mark.parametrize(
    ("keep", "files", "told"),
    [
        ([], None, r"keep in seal\(\) must"),
        ([1], None, r"keep\[0\] in seal\(\) must be text"),
        (["src"], {"../x": ""}, "is outside the sandbox's folders"),
    ],
)
def test_misuse(keep, files, told):
    with pytest.raises(ReevalError, match=told) as caught:
        sealing(keep, files)
    assert caught.value.code is Code.MISUSE
