import os
import random
import subprocess

import pytest

from pytest_reeval.results.patch import split_patch

NAME_PARTS = [b"a", b" ", b" b", b'"', b"\\", b"\t", b"\n", b"\r", b"\a", b"\xff", "語".encode()]
LINES = [
    b"diff --git a/x b/x\n",
    b"similarity index 90%\nrename from x\nrename to y\n",
    b"GIT binary patch\n",
    b"@@ -1 +1 @@\n",
    b"-- a/x\n",
    b"crlf\r\n",
    b"\rdiff --git a/x b/x",
    b"no final newline",
]


@pytest.fixture
def git(tmp_path):
    def git(*words, stdin=None):
        env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.check_output(["git", *words], cwd=tmp_path, input=stdin, env=env)

    git("init", "--quiet", "--bare", "--initial-branch=main")
    return git


def commit_random_changes(git, rng):
    """Make two commits, between which files are added, edited, moved, copied and deleted."""

    def name():
        folder = rng.choice([b"", b"a/", b"x b/", b"diff --git a/"])
        return b"%s%d%s" % (folder, rng.randrange(10**6), b"".join(rng.choices(NAME_PARTS, k=2)))

    def content():
        start = rng.choice([b"\0", b"", b""]) + b"%d\n" % rng.randrange(10**6) * 30
        return start + b"".join(rng.choices(LINES, k=rng.randrange(5)))

    before = {name(): (0o644, content()) for _ in range(40)}
    after = {name(): (0o644, data) for data in (content(), b"")}
    for path, (_, data) in before.items():
        for new_path in rng.choice([[], [path], [name()], [path, name()]]):
            after[new_path] = rng.choice([0o644, 0o755]), data + rng.choice([b"", *LINES])
    script = b""
    for files in (before, after):
        script += (
            b"commit refs/heads/main\ncommitter T <t@example.com> 0 +0000\ndata 0\ndeleteall\n"
        )
        for path, (mode, data) in files.items():
            quoted = b"".join(b"\\%03o" % byte for byte in path)
            script += b'M %o inline "%s"\ndata %d\n%s\n' % (mode, quoted, len(data), data)
    git("fast-import", "--quiet", stdin=script)


@pytest.mark.parametrize("seed", range(12))
def test_a_patch_splits_into_the_files_that_git_names(git, seed):
    commit_random_changes(git, random.Random(seed))
    moves = ["--no-renames", "--find-renames", "--find-copies-harder"][seed % 3]
    diff = ["-c", f"core.quotePath={seed % 2}", "diff-tree", "-r", moves, "main~", "main"]
    patch = git(*diff, "--binary")

    parts = list(split_patch(patch))

    names = git(*diff, "--name-only", "-z").decode(errors="surrogateescape")
    assert [part.path for part in parts] == names.split("\0")[:-1]
    assert b"".join(part.raw for part in parts) == patch
    assert all(part.raw.startswith(b"diff --git ") for part in parts)
    assert (b"\nrename to " in patch) == (moves != "--no-renames")


def test_a_damaged_patch_is_split_without_an_error_or_a_loss(git):
    commit_random_changes(git, rng := random.Random(0))
    patch = git("diff-tree", "-r", "--find-renames", "--binary", "main~", "main")
    for _ in range(200):
        start, end = sorted(rng.sample(range(len(patch)), 2))
        damaged = patch[start:end].replace(b"\\", rng.choice([b"\\u", b"\\x", b"\\9", b"\\7"]))
        assert b"".join(part.raw for part in split_patch(damaged)) == damaged


def test_text_before_the_first_file_has_no_path():
    parts = split_patch(b"# a note\ndiff --git a/x b/x\nold mode 100644\nnew mode 100755\n")
    assert [part.path for part in parts] == ["", "x"]
