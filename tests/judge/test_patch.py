import os
import random
import shutil
import subprocess

import pytest

from pytest_reeval.judge.patch import MAX_LINE_CHARACTERS, show_files, show_patch
from pytest_reeval.sandbox.diff import Diff, FileChange


def everything(path):
    return True


@pytest.fixture
def git_diff(tmp_path):
    """The diff that git itself gives for adding these files."""

    def git(*args):
        env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        run = subprocess.run(["git", *args], cwd=root, env=env, check=True, capture_output=True)
        return run.stdout

    root = tmp_path / "repo"

    def git_diff(files, quote=True):
        shutil.rmtree(root, ignore_errors=True)
        for path, data in files.items():
            (root / path).parent.mkdir(parents=True, exist_ok=True)
            (root / path).write_bytes(data if isinstance(data, bytes) else data.encode())
        git("init", "-q")
        git("add", "-A")
        raw = git("-c", f"core.quotePath={quote}", "diff", "--cached", "--binary", "--no-renames")
        changes = tuple(FileChange(path, "added") for path in sorted(files))
        return Diff(files=changes, raw=raw, truncated=False)

    return git_diff


@pytest.mark.parametrize("seed", range(10))
def test_each_binary_file_gets_a_marker_whatever_other_files_contain(git_diff, seed):
    pick = random.Random(seed)
    names = ["a", "b", " ", " b/x", '"', "\\", "\t", "\n", "ß", "語", "diff --git a/x"]
    lines = [
        "diff --git a/x b/x",
        "GIT binary patch",
        "\r",
        "\x0c",
        "\u2028",
        "\n",
        "\n",
        "\0",
        "x",
    ]
    files = {
        f"{n}{''.join(pick.choices(names, k=4))}": "".join(pick.choices(lines, k=pick.randrange(9)))
        for n in range(10, 40)
    }
    diff = git_diff(files, quote=bool(seed % 2))

    assert show_patch(diff, everything).count("a binary file") == sum(
        "\0" in text for text in files.values()
    )


@pytest.mark.parametrize(
    ("path", "data", "marker"),
    [
        ("web/node_modules/x/i.js", "unread", "[web/node_modules/: dependencies or build output"),
        (".venv/lib/x.py", "unread", "[.venv/: dependencies"),
        ("pkg/dist/i.js", "unread", "[pkg/dist/: dependencies or build output"),
        (".next/x", "unread", "[.next/:"),
        ("build/x", "unread", "[build/:"),
        ("out/x", "unread", "[out/:"),
        ("web/package-lock.json", "unread", "[web/package-lock.json: a lockfile, not shown]"),
        ("yarn.lock", "unread", "a lockfile"),
        ("app.js.map", "unread", "[app.js.map: a source map, not shown]"),
        ("logo.png", b"\0unread", "[logo.png: a binary file, not shown]"),
        (
            "app.min.js",
            "unread".ljust(MAX_LINE_CHARACTERS + 1, "x"),
            "a changed line over 1,000 characters",
        ),
    ],
)
def test_what_nobody_would_read_becomes_a_marker(git_diff, path, data, marker):
    shown = show_patch(git_diff({path: data, "src/a.js": "kept"}), everything)
    assert marker in shown
    assert "unread" not in shown
    assert "+kept" in shown


def test_what_only_looks_generated_is_shown(git_diff):
    files = dict.fromkeys(["src/build/a.js", "redist/a.js", "dist", "world.map", "out.js"], "x")
    diff = git_diff(files | {"long.md": "é" * MAX_LINE_CHARACTERS})
    assert show_patch(diff, everything) == diff.raw.decode()


def test_a_bulk_folder_takes_one_line(git_diff):
    diff = git_diff({f"node_modules/p/node_modules/{n}.js": "x" for n in range(50)} | {"a.js": "x"})
    assert show_files(diff, everything) == [
        "added a.js",
        "[node_modules/: dependencies or build output, not shown. Files changed: 50]",
    ]


def test_a_truncated_diff_has_a_marker_for_each_wanted_file_that_it_lacks(git_diff):
    whole = git_diff({"a.js": "a\n", "b.js": "b\n" * 50})
    cut = Diff(files=whole.files, raw=git_diff({"a.js": "a\n"}).raw, truncated=True)

    assert show_patch(cut, "a.js".__eq__) == show_patch(whole, "a.js".__eq__)
    assert show_patch(cut, everything).endswith("+a\n[b.js: added, but too large to show]\n")


def test_ignored_files_are_named_but_not_those_of_tools_and_builds():
    paths = [".env", "node_modules/a.js", "dist/a.js", "a/__pycache__/a.pyc", ".git/HEAD"]
    diff = Diff(ignored=tuple(FileChange(path, "modified") for path in paths))
    many = Diff(ignored=tuple(FileChange(f"{n}.log", "added") for n in range(60)))

    assert show_patch(diff, everything) == "[.env: modified, but ignored by git and not shown]\n"
    assert show_files(many, everything)[50:] == ["[10 more files that git ignores]"]
