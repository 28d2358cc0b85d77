import os
import random
import subprocess

from pytest_reeval.studio.patch import lines_of

NAMES = ["a.txt", "with space b/c.txt", 'é "quoted" \\.txt']
LINES = [
    "a",
    "",
    "-- a/x",
    "++ b/x",
    "@@ -1 +1 @@",
    "diff --git a/x b/x",
    "\\ x",
    "new mode",
    "é\fz",
]


def patch_between(folder, before, after):
    def git(*words):
        env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.check_output(["git", *words], cwd=folder, env=env).rstrip(b"\n")

    git("init", "--quiet", "--initial-branch=main")
    trees = []
    for files in (before, after):
        for name in before.keys() - files.keys():
            (folder / name).unlink()
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content.encode())
        git("add", "--all")
        trees.append(git("write-tree"))
    return git("diff", "--binary", "--no-renames", *trees)


def test_each_line_has_the_number_that_it_has_in_its_file(tmp_path):
    rng = random.Random(0)
    before = {name: rng.choices(LINES, k=300) for name in NAMES}
    after = {
        name: [new for old in lines for new in rng.choices([[old], [], [old, "b"]], [30, 1, 1])[0]]
        for name, lines in before.items()
    }
    texts = [{name: "\n".join(lines) for name, lines in side.items()} for side in (before, after)]

    lines = list(lines_of(patch_between(tmp_path, *texts)))

    files = [line.file for line in lines if line.kind == "file"]
    assert [file.path for file in files] == NAMES
    for file in files:
        assert file.added > 0
        assert file.added - file.removed == len(after[file.path]) - len(before[file.path])
    for line in lines:
        for number, side in ((line.old, before), (line.new, after)):
            assert number is None or side[line.file.path][number - 1] == line.text


def test_added_deleted_and_binary_files(tmp_path):
    patch = patch_between(tmp_path, {"gone": "x\r\n"}, {"image": "\0\1" * 99})

    lines = list(lines_of(patch))

    notes = {line.file.path: line.file.notes for line in lines}
    assert notes == {"gone": ("deleted",), "image": ("added", "binary")}
    assert [line.text for line in lines if line.kind in ("add", "del")] == ["x"]
