import pytest

from pytest_reeval.cases.case import BUILT_IN
from pytest_reeval.cases.uses import uses_of
from pytest_reeval.harness.transcript import ToolCall

SKILL = "/home/reeval/.claude/skills/house"


def built_in(tool, native="native", **input):
    uses = uses_of(ToolCall(tool=tool, native=native, input=input), ())
    return [(name, *arguments.values()) for name, arguments in uses if name in BUILT_IN]


def test_file_tools():
    assert built_in("read", path="a.md", limit=5) == [("read_file", "a.md")]
    assert built_in("read", "read_file", path=f"{SKILL}/a.md") == [("read_skill_file", "a.md")]
    assert built_in("write", "write_file", path="a", content="b") == [("write_file", "a", "b")]
    assert built_in("edit", path="a", old="b") == [("write_file", "a")]
    assert built_in("glob", pattern="*") == built_in("list_directory") == [("list_files",)]
    assert built_in("glob", pattern="*", path=SKILL) == [("list_skill_files",)]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("ls -la 2>&1", [("list_files",)]),
        (f"rg --files {SKILL}", [("list_skill_files",)]),
        ("head -n 5 './a b.md' 2>/dev/null", [("read_file", "a b.md")]),
        (f"sed -n 1,9p {SKILL}/docs/a.md", [("read_skill_file", "docs/a.md")]),
        ("cat a | tee b", [("read_file", "a"), ("write_file", "b")]),
        (
            "cat <<'END' > out/a.md\nls isn't run\nEND\nls",
            [("write_file", "out/a.md"), ("list_files",)],
        ),
        (f"python3 {SKILL}/scripts/a.py -v x", [("run_script", "scripts/a.py", ["-v", "x"])]),
        (f"cd {SKILL} && A=1 ./scripts/a.sh", [("run_script", "scripts/a.sh")]),
        (f"cd {SKILL}; uv run scripts/a.py", [("run_script", "scripts/a.py")]),
        (f"cd {SKILL}; make", []),
        (f"echo 'a > b; ls' {SKILL}/scripts/a.py", []),
        ("python3 scripts/a.py", []),
        ("echo 'unclosed >", []),
        ("echo >", []),
    ],
)
def test_shell_commands(command, expected):
    assert built_in("shell", command=command) == expected


def test_a_mocks_name_means_only_the_mock():
    def names(tool):
        return [name for name, _ in uses_of(ToolCall(tool=tool, native="Native"), {"grep"})]

    assert "grep" in names("mcp__tools__grep")
    assert names("grep") == ["Native"]
    assert "grep" not in names("mcp__other__grep")
