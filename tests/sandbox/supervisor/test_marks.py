"""Marks, the files that they cover, and the diffs between them."""

import io
import random
import tarfile

import pytest

from pytest_reeval.sandbox.diff import Diff, FileChange, combined
from pytest_reeval.sandbox.fake import FakeSandbox
from pytest_reeval.sandbox.supervisor.records.changes import MAX_PATCH_BYTES

REPO = "echo a > a; echo b > b; git init -q; git add .; git commit -qm one"


def listed(diff):
    return " ".join(f"{change.status[0].upper()}:{change.path}" for change in diff.files)


async def packed(sandbox, paths, mark):
    await sandbox.pack(paths, archive := io.BytesIO(), mark)
    return archive.getvalue()


@pytest.fixture(params=["idle", "busy"])
async def sandbox(sandbox, request):
    """While anything runs, the supervisor leaves even small work to a fork."""
    if request.param == "busy":
        await sandbox.spawn("sleep 600")
    return sandbox


@pytest.fixture
def changes(sandbox, sh):
    async def changes(setup, agent):
        await sh(sandbox, setup)
        before = await sandbox.mark()
        await sh(sandbox, agent)
        return await sandbox.diff([(before, await sandbox.mark())])

    return changes


CASES = {
    "nothing": (REPO, "touch a; git status", ""),
    "commit": (REPO, "echo 1 > a; echo 1 > c; git add .; git commit -qm two", "M:a A:c"),
    "staged": (REPO, "git mv a c; echo 1 > b; git add b", "D:a M:b A:c"),
    "stash": (REPO, "echo 1 > a; git stash -q; echo 1 > b", "M:b"),
    "init": ("echo a > a", "echo 1 > a; git init -q; git add .; git commit -qm x", "M:a"),
    "no .git": (REPO, "mv .git ~/away; echo 1 > a", "M:a"),
    "nested repository": (REPO, f"mkdir n; cd n; {REPO}", "A:n/a A:n/b"),
    "assume unchanged": (REPO, "git update-index --assume-unchanged a; echo 1 > a", "M:a"),
    "info/exclude": (REPO, "mkdir -p .git/info; echo c >> .git/info/exclude; touch c", "A:c"),
    "global excludes": ("", "mkdir -p ~/.config/git; echo c > ~/.config/git/ignore; :>c", "A:c"),
    "mode": (REPO, "git config core.fileMode false; chmod +x a", "M:a"),
    "link": (REPO, "rm a; ln -s /etc/passwd a; ln -s . loop", "M:a A:loop"),
    "file to folder": (REPO, "rm a; mkdir a; touch a/x", "D:a A:a/x"),
    "folder to file": ("mkdir a; touch a/x", "rm -r a; touch a", "A:a D:a/x"),
    "all deleted": (REPO, "rm a b", "D:a D:b"),
    "fifo": (REPO, "rm a; mkfifo a .gitignore", "D:a"),
    "kept mtime": ("echo a > a; touch -r a ~/t", "echo b > a; touch -r ~/t a", "M:a"),
    "swapped folders": (
        "mkdir a b; echo 1 > a/x; echo 2 > b/x; touch -r a/x b/x; sleep 0.02",
        "mv a c; mv b a; mv c b",
        "M:a/x M:b/x",
    ),
    "ignored": (
        r"printf '*.log\n!keep.log\nbuild/\n' > .gitignore",
        "mkdir -p build s/build t; touch a.log keep.log build/x s/build/x t/build",
        "A:keep.log A:t/build",
    ),
    "ignored but for one": (
        r"printf 'out/*\n!out/keep\n' > .gitignore",
        "mkdir out; touch out/keep out/other",
        "A:out/keep",
    ),
    "nested rules": ("mkdir s; echo /x > s/.gitignore", "touch x s/x s/y", "A:s/y A:x"),
    "rules with CRLF and a BOM": (
        r"printf '\357\273\277x\r\ny\r\n' > .gitignore",
        "touch x y z",
        "A:z",
    ),
    "rules that ignore themselves": ("echo '*' > .gitignore", "touch x", ""),
    "later rules": ("touch a", "echo '*' > .gitignore; echo 1 > a; :>c", "A:.gitignore M:a A:c"),
    "removed rules": ("echo x > .gitignore", "rm .gitignore; touch x", "D:.gitignore"),
    "folder rule, then a file": (
        "echo 'x/' > .gitignore; mkdir x",
        "rmdir x; touch x",
        "A:x",
    ),
    "tracked though ignored": (
        f"mkdir d; touch d/old; {REPO}; printf 'a\\nd/\\n' > .gitignore",
        "echo 1 > a; echo 1 > d/old; touch d/new",
        "M:a M:d/old",
    ),
    "new dependencies": (
        "",
        "for d in s s/node_modules __pycache__ .venv; do mkdir $d; touch $d/x; done",
        "A:s/x",
    ),
    "vendored dependencies": (
        "mkdir node_modules __pycache__; touch node_modules/x __pycache__/x",
        "echo 1 > node_modules/x; echo 1 > __pycache__/x",
        "M:node_modules/x",
    ),
}


@pytest.mark.parametrize(("setup", "agent", "expected"), CASES.values(), ids=CASES)
async def test_what_a_diff_lists(changes, setup, agent, expected):
    assert listed(await changes(setup, agent)) == expected


async def test_git_settings_have_no_say(changes, sandbox):
    diff = await changes(
        REPO,
        r"""
        echo '* text eol=lf filter=f -diff ident export-ignore' > .gitattributes
        for scope in --local --global; do
            git config $scope filter.f.clean 'touch ~/ran; echo hidden'
            git config $scope core.fsmonitor 'touch ~/ran'
            git config $scope core.autocrlf true
            git config $scope diff.noprefix true
        done
        printf 'new $Id: 1 $\r\n' > a
        """,
    )
    assert b"+++ b/a\n@@ -1 +1 @@\n-a\n+new $Id: 1 $\r\n" in diff.raw
    assert await sandbox.read("~/ran") is None
    archive = await packed(sandbox, [".gitattributes", "a"], await sandbox.mark())
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        assert tar.extractfile("a").read() == b"new $Id: 1 $\r\n"


ODD_NAMES = ["-rf", ":(top)x", "a b", 'q"uote', "back\\slash", "new\nline", "t\tab", "*", "é/ü"]


async def test_odd_names_and_contents_make_a_patch_that_applies(sandbox, start):
    files = {name: random.Random(name).randbytes(200) for name in ODD_NAMES}
    files |= {"no newline": b"diff --git a/x b/x", "latin": b"caf\xe9\n"}
    if await sandbox.read("/proc/self/limits"):  # Other systems refuse such a name.
        files["bad\udcff"] = b"x\n"
    copy = await start(FakeSandbox())
    for each in (sandbox, copy):
        await each.write({".gitignore": b"unrelated\n"})
    before = await sandbox.mark()
    await sandbox.write(files)
    await sandbox.exec("chmod +x latin; ln -s latin link")
    after = await sandbox.mark()
    diff = await sandbox.diff([(before, after)])
    assert {change.path for change in diff.files} == {*files, "link"}
    assert "caf\ufffd" in diff.patch
    assert (await copy.exec("git apply", stdin=diff.raw)).exit_code == 0
    assert await copy.mark() == after


async def test_every_quick_edit_of_the_same_size_and_mtime_is_seen(sandbox, sh):
    marks = set()
    for n in range(10, 30):
        await sh(sandbox, f"echo {n} > a; touch -t 202001010000 a")
        marks.add(await sandbox.mark())
    assert len(marks) == 20


async def test_changes_between_spans_stay_out(sandbox, sh):
    marks = []
    for script in (
        "echo 0 > both; echo 0 > gone; echo 0 > undone",
        "echo 1 > both; echo 1 > brief; rm gone; echo 1 > undone",
        "echo check > report; echo check > hidden",
        "echo 2 > both; rm brief; echo 2 >> hidden; echo 0 > undone",
    ):
        await sh(sandbox, script)
        marks.append(await sandbox.mark())
    diff = await sandbox.diff([(marks[0], marks[1]), (marks[2], marks[3])])
    assert listed(diff) == "M:both D:gone M:hidden"
    assert "-0\n+2\n" in diff.patch
    assert " check\n+2\n" in diff.patch
    assert await sandbox.diff([]) == await sandbox.diff([marks[:2], marks[1::-1]]) == Diff()


@pytest.mark.parametrize(
    "make",
    [
        f"yes {'x' * 200} | head -c {MAX_PATCH_BYTES // 3} | tee b1 b2 > b3",
        "dd if=/dev/null of=b3 bs=1048576 seek=50000; touch b1 b2",
    ],
    ids=["long patch", "huge file"],
)
async def test_what_does_not_fit_is_listed_but_left_out_of_the_patch(changes, make):
    diff = await changes("", f"{make}; echo small > c")
    assert (listed(diff), diff.truncated) == ("A:b1 A:b2 A:b3 A:c", True)
    assert b"b/b3" not in diff.raw
    assert diff.raw.endswith(b"+small\n")


async def test_pack_holds_the_paths_as_they_were(sandbox, sh):
    await sh(sandbox, "mkdir d; echo 1 > d/x; echo 1 > run; chmod +x run; ln -s run link; :>other")
    mark = await sandbox.mark()
    await sh(sandbox, "echo 2 > run")
    await sandbox.unpack(await packed(sandbox, ["d", "d/x", "run", "link", "gone"], mark), "~/out")
    await sandbox.unpack(await packed(sandbox, [], mark), "~/out")
    assert await sh(sandbox, "cd ~/out; test -x run -a -L link; ls; cat run d/x") == (
        "d\nlink\nrun\n1\n1\n"
    )


async def test_a_thawed_sandbox_takes_its_own_ignore_rules(sandbox, start, sh):
    await sh(sandbox, "echo a > .gitignore; touch a b; echo 1 > c; touch -r c ~/t; sleep 0.02")
    await sandbox.mark()
    await sh(sandbox, "echo 2 > c; touch -r ~/t c")
    frozen = await sandbox.freeze()
    restored = await start(FakeSandbox(), frozen)
    await FakeSandbox().discard(frozen)
    await sh(restored, "echo b > .gitignore")
    before = await restored.mark()
    await sh(restored, "echo 3 | tee a b c")
    diff = await restored.diff([(before, await restored.mark())])
    assert listed(diff) == "M:a M:c"
    assert "-2\n+3\n" in diff.patch


async def test_a_mark_names_what_changed_at_home_but_not_an_agents_own(sandbox, sh):
    await sh(sandbox, "cd; mkdir -p bin .local/share/kept; touch bin/tool .local/share/kept/a")
    await sandbox.mark()
    await sh(
        sandbox,
        """
        cd; mkdir -p .local/lib/site .local/share/opencode .claude .cache/pip
        touch .local/lib/site/a .local/share/opencode/a .claude/a .claude.json .cache/pip/a
        rm bin/tool; touch .gitconfig
        """,
    )
    await sandbox.mark()
    assert [each.path for each in sandbox.unmarked] == ["~/.gitconfig", "~/.local/lib", "~/bin"]


async def test_every_quick_edit_of_an_ignored_file_is_seen(sandbox, sh):
    await sh(sandbox, "echo .env > .gitignore; touch .env")
    await sandbox.mark()
    for n in range(10, 30):
        await sh(sandbox, f"echo {n} > .env; touch -t 202001010000 .env")
        await sandbox.mark()
        assert sandbox.unmarked == (FileChange(".env", "modified"),)


async def test_a_change_is_seen_among_any_number_of_ignored_files(sandbox, sh):
    await sandbox.write({".gitignore": b"data/"} | {f"data/{n}/a": b"" for n in range(1500)})
    await sandbox.mark()
    await sh(sandbox, "echo 1 > data/999/a; rm -r data/1499")
    await sandbox.mark()
    assert sandbox.unmarked == (
        FileChange("data/1499/a", "deleted"),
        FileChange("data/999/a", "modified"),
    )


async def test_a_long_log_does_not_crowd_the_work_out_of_the_patch(changes):
    logs = f"yes {'x' * 999} | head -c {MAX_PATCH_BYTES // 3 - 9000} | tee a1 a2 > a3"
    diff = await changes("", f"{logs}; seq 10000 > work")
    assert (diff.truncated, diff.raw.endswith(b"+10000\n")) == (True, True)


@pytest.mark.parametrize("seed", range(3))
async def test_the_changes_of_several_spans_combine_as_git_combines_them(sandbox, sh, seed):
    pick, spans, changes = random.Random(seed), [], []
    edits = ["echo 1 > @", "echo 2 > @", "ln -s x @", "mkdir @; :>@/f", ":>@; chmod +x @", ":"]
    for _ in range(6):
        before = await sandbox.mark()
        for name in pick.sample(["a", "a.b", "é"], 2):
            await sh(sandbox, f"rm -rf @; {pick.choice(edits)}".replace("@", name))
        spans.append((before, await sandbox.mark()))
        changes += (await sandbox.diff(spans[-1:])).files
        await sh(sandbox, "echo check >> between")
        assert combined(changes) == (await sandbox.diff(spans)).files
