import base64
import os
import random
import subprocess

import pytest

from pytest_reeval.results.redaction import Redactor

KEY = b"q8ZrT3vLx0PaK7mWc5Yd"
NOISE = random.Random(0).randbytes(20_000)
redactor = Redactor({"API_KEY": KEY.decode()})


class Repository:
    def __init__(self, folder):
        self.folder = folder
        self.git("init")

    def git(self, *args, stdin=None):
        env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        return subprocess.check_output(["git", *args], cwd=self.folder, input=stdin, env=env)

    def check_out(self, files):
        for path in self.files():
            (self.folder / path).unlink()
        for path, content in files.items():
            (self.folder / path).write_bytes(content)
        self.git("add", "-A")
        return self.git("write-tree").strip()

    def files(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir() if path.is_file()}

    def diff(self, before, after):
        """The patch, with the files left as they were before it."""
        new = self.check_out(after)
        return self.git("diff", "--binary", self.check_out(before), new)

    def apply(self, patch):
        self.git("apply", "--whitespace=nowarn", stdin=patch)
        return self.files()


@pytest.fixture
def repo(tmp_path):
    return Repository(tmp_path)


def test_a_clean_patch_is_unchanged(repo):
    before = {"a b.txt": b"1\r\n-- 2\n", "gone": b"x", "old.bin": NOISE, "from": b"same\n" * 9}
    after = {
        "a b.txt": b"1\r\n++ \xff",
        "é.bin": b"\0",
        "old.bin": NOISE + b"!",
        "to": b"same\n" * 9,
    }
    patch = repo.diff(before, after)
    assert redactor.patch(patch) == patch
    assert redactor.patch(b"") == b""


def test_text_hunks_still_apply(repo):
    after = {
        "env": b"A=1\r\nKEY=" + KEY + b"\r\nB=2",
        "column": b"".join(b"%c\n" % byte for byte in KEY),
        "wrapped": base64.b64encode(KEY)[:6] + b"\n\n" + base64.b64encode(KEY)[6:-1] + b"\nend\n",
        f"{KEY.decode()}.txt": b"named\n",
    }
    assert repo.apply(redactor.patch(repo.diff({"env": b"A=1\r\n"}, after))) == {
        "env": b"A=1\r\nKEY=[REDACTED]\r\nB=2",
        "column": b"[REDACTED]\n" * len(KEY),
        "wrapped": b"[REDACTED]\n\n[REDACTED]\nend\n",
        "[REDACTED].txt": b"named\n",
    }


def test_context_removed_lines_and_hunk_headings_are_masked(repo):
    lines = [b"def " + KEY, *[b" pad"] * 5, b" " + KEY, b" old " + KEY, b""]
    patch = repo.diff({"a": b"\n".join(lines)}, {"a": b"\n".join(lines).replace(b"old", b"new")})
    assert patch.count(KEY) == 4
    assert redactor.patch(patch) == patch.replace(KEY, b"[REDACTED]")


@pytest.mark.parametrize("value", ["0064", "diff", "null", "file mode", "newline"])
def test_a_value_that_looks_like_syntax_leaves_the_syntax(repo, value):
    patch = Redactor({"V": value}, ["V"]).patch(repo.diff({}, {"a": value.encode()}))
    assert repo.apply(patch) == {"a": b"[REDACTED]"}


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        (b"literal", None, b"\0" + KEY),
        (b"literal", None, KEY.decode().encode("utf-16")),
        (b"literal", b"\0" + KEY, b"\0"),
        (b"delta", NOISE, NOISE[:9000] + KEY + NOISE[9000:]),
        (b"delta", NOISE + KEY, NOISE),
    ],
    ids=["added", "utf-16", "removed", "inserted", "cut out"],
)
def test_a_binary_file_with_a_secret_is_left_out(repo, kind, old, new):
    before = {"m.bin": old} if old else {}
    others = {"a.txt": b"a\n", "b.bin": b"\0b", "z.bin": b"\0z"}
    patch = repo.diff(before, {"m.bin": new, **others})
    assert b"GIT binary patch\n" + kind in patch

    masked = redactor.patch(patch)

    assert b"# [REDACTED] binary file left out, as it holds a secret: a/m.bin b/m.bin\n" in masked
    assert repo.apply(masked) == before | others


def test_a_value_cut_by_a_deltas_own_opcodes(repo):
    # One insertion holds 127 bytes, so an opcode falls inside the value.
    patch = repo.diff({"m": NOISE}, {"m": NOISE + b"." * 125 + b"x7q2"})
    assert b"holds a secret" in Redactor({"PIN": "x7q2"}, ["PIN"]).patch(patch)


def test_a_binary_file_too_large_to_check_is_left_out(repo, monkeypatch):
    monkeypatch.setattr("pytest_reeval.results.patch.MAX_BINARY_BYTES", 1000)
    masked = redactor.patch(repo.diff({}, {"big": bytes(2000)}))
    assert masked.startswith(b"# [REDACTED] binary file left out, as it is cut short or too large")


def test_a_patch_cut_anywhere_keeps_no_part_of_the_secret(repo):
    patch = repo.diff({}, {"m": b"\0" + KEY + NOISE[:200]})
    hunk = patch.index(b"\n", patch.index(b"literal")) + 1
    for end in range(len(patch)):
        assert patch[hunk : hunk + 8] not in redactor.patch(patch[:end])
