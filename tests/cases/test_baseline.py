import pytest

from pytest_reeval.cases.baseline import NoBaseline, previous_version

from ..support import commit_all, git


def manifest(text, version=None):
    stated = f"version: {version}\n" if version else ""
    return f"---\nname: house\ndescription: Greets.\n{stated}---\n{text}\n"


@pytest.fixture
def commit(write, tmp_path, monkeypatch):
    monkeypatch.setenv("GIT_CEILING_DIRECTORIES", str(tmp_path.parent))
    monkeypatch.chdir(tmp_path)

    def commit(text, folder="my skills/é"):
        write(f"{folder}/SKILL.md", text)
        return commit_all()

    return commit


@pytest.fixture
def skill(tmp_path):
    return tmp_path / "my skills/é"


def test_without_a_version_it_is_the_last_other_text(commit, write, skill):
    first, second = commit(manifest("a")), commit(manifest("b"))
    write(skill / "SKILL.md", manifest("b").replace("\n", "\r\n").encode("utf-8-sig"))
    assert previous_version(skill).commit == first

    write(skill / "SKILL.md", manifest("uncommitted"))
    assert previous_version(skill).commit == second


def test_a_version_is_compared_as_text(commit, skill):
    wanted = commit(manifest("a", "1.2"))
    commit(manifest("b", "1.20"))
    commit(manifest("c", '"1.20"'))

    assert previous_version(skill).commit == wanted


def test_it_follows_a_move(commit, skill):
    wanted = commit(manifest("a").replace("house", "home"), "old")
    commit(manifest("b"), "old")
    git("rm", "-r", "old")
    commit(manifest("b"))

    found = previous_version(skill)

    assert (found.commit, found.path, found.name) == (wanted, "old", "home")


def test_a_skill_that_started_as_a_near_copy_has_no_past(commit, skill):
    commit(manifest("shared line\n" * 20), "other")
    commit(manifest("shared line\n" * 20 + "one more"))

    with pytest.raises(NoBaseline, match="no earlier version"):
        previous_version(skill)


def test_each_reason(commit, write, skill, tmp_path, monkeypatch):
    def reason(folder=skill):
        with pytest.raises(NoBaseline) as raised:
            previous_version(folder)
        return str(raised.value)

    write(skill / "SKILL.md", manifest("a"))
    assert "in no git repository" in reason()
    git("init", "-q")
    assert "never been committed" in reason()
    commit(manifest("a", "1"))
    commit(manifest("b", "1"))
    assert "Raise its version" in reason()
    git("clone", "-q", "--depth=1", tmp_path.as_uri(), "shallow")
    assert "shallow" in reason(tmp_path / "shallow/my skills/é")
    monkeypatch.setenv("PATH", "")
    assert "git cannot be run" in reason()
