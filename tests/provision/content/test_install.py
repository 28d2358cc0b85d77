"""Rules and skills are added to what the project has, wherever that came from."""

import pytest

from pytest_reeval import Environment, directory, git, skill
from pytest_reeval.provision.content.install import other_skills

from ...support import commit_all
from ...support import git as run_git

OWN = "---\nname: own\ndescription: Its own.\n---\n"
FALLS_BACK = {"rules": "CLAUDE.md", "rules_order": ("CLAUDE.md", "AGENTS.md")}


def house(**options):
    return skill.inline("house", description="Greets.", content="Say Ahoy.", **options)


@pytest.fixture(params=["directory", "git", "setup"])
def project_with(request, folder):
    """An environment whose workspace has these files and symlinks, from each kind of source."""

    def project_with(files, links):
        source = folder("source", files)
        for path, target in links.items():
            (source / path).parent.mkdir(parents=True, exist_ok=True)
            (source / path).symlink_to(target)
        if request.param == "directory":
            return Environment("base", files=directory(source))
        if request.param == "git":
            run_git("init", "--quiet", cwd=source)
            run_git("add", "--all", cwd=source)
            commit_all(source)
            return Environment("base", workspace=git(str(source), init=True))
        steps = [f"mkdir -p $(dirname {path})" for path in files | links]
        steps += [f"printf %s '{text}' > {path}" for path, text in files.items()]
        steps += [f"ln -s {target} {path}" for path, target in links.items()]
        return Environment("base", setup=" && ".join(steps))

    return project_with


@pytest.mark.parametrize(
    "links", [{}, {"CLAUDE.md": "AGENTS.md"}], ids=["by falling back", "by a symlink"]
)
async def test_rules_join_the_file_that_the_agent_reads(project_with, open_sandbox, sh, ls, links):
    base = project_with({"AGENTS.md": "Use tabs."}, links)
    variant = base.extend("variant", rules="Be brief.", skills=house(preload=True))

    # The second starts from the first one's snapshot.
    for _ in range(2):
        ready = await open_sandbox(variant, layout=FALLS_BACK)

        first, second, *_, last = (await sh(ready, "cat AGENTS.md")).split("\n\n")
        assert (first, second, last) == ("Use tabs.", "Be brief.", "Say Ahoy.")
        assert await sh(ready, "ls") == "\n".join(["AGENTS.md", *links])
        assert await sh(ready, "readlink CLAUDE.md || true") == links.get("CLAUDE.md", "")


async def test_a_symlinked_folder_of_skills_keeps_its_own(project_with, open_sandbox, sh):
    base = project_with({"skills/own/SKILL.md": OWN}, {".agents/skills": "../skills"})

    ready = await open_sandbox(base.extend("variant", skills=house(placement="workspace")))

    assert await sh(ready, "readlink .agents/skills; ls skills") == "../skills\nhouse\nown"


async def test_files_go_through_a_symlinked_folder_too(folder, open_sandbox, sh):
    source = folder("source", {"skills/own/SKILL.md": OWN})
    (source / "linked").symlink_to("skills")

    ready = await open_sandbox(files=[directory(source), {"linked/a": ""}])

    assert await sh(ready, "ls linked/") == "a\nown"


async def test_nothing_is_written_through_a_symlink_that_leads_outside(folder, open_sandbox, sh):
    outside = folder("outside", {"rules.md": "Use tabs.", "skills/own/SKILL.md": OWN})
    links = f"mkdir .agents; ln -s {outside}/skills .agents; ln -s {outside}/rules.md AGENTS.md"
    base = Environment("base", setup=links)

    ready = await open_sandbox(
        base.extend("v", rules="Be brief.", skills=house(placement="workspace"))
    )

    assert await sh(ready, "cat AGENTS.md") == "Use tabs.\n\nBe brief."
    assert await sh(ready, "cat .agents/skills/*/SKILL.md | grep name:") == "name: house\nname: own"
    assert (outside / "rules.md").read_text() == "Use tabs."
    assert [path.name for path in (outside / "skills").iterdir()] == ["own"]


@pytest.mark.parametrize(
    ("setup", "expected"),
    [
        ("cp CLAUDE.md seen", {"CLAUDE.md": "Be brief.", "seen": "Be brief."}),
        ("printf Tabs. > CLAUDE.md", {"CLAUDE.md": "Tabs.\n\nBe brief."}),
        ("printf Tabs. > AGENTS.md", {"AGENTS.md": "Tabs.\n\nBe brief."}),
    ],
)
async def test_the_setup_beside_them_sees_rules_and_cannot_lose_them(
    open_sandbox, sh, ls, setup, expected
):
    ready = await open_sandbox(rules="Be brief.", setup=setup, layout=FALLS_BACK)

    assert {path: await sh(ready, f"cat {path}") for path in await ls(ready)} == expected


async def test_a_skill_that_setup_removed_comes_back(open_sandbox, ls):
    ready = await open_sandbox(skills=house(placement="workspace"), setup="rm -r .agents")

    assert await ls(ready) == [".agents/skills/house/SKILL.md"]


async def test_what_comes_after_setup_is_in_the_first_commit(
    backend, commit, tmp_path, open_sandbox, sh
):
    commit("source", {"AGENTS.md": "Use tabs."})
    workspace = git(str(tmp_path / "source"), init=True)
    base = Environment("base", workspace=workspace, setup="touch made", sandbox=backend)

    ready = await open_sandbox(base.extend("v", skills=house(placement="workspace", preload=True)))

    assert await sh(ready, "git status --short; git rev-list --count HEAD") == "?? made\n1"
    assert "Say Ahoy." in await sh(ready, "git show HEAD:AGENTS.md")


async def test_the_skills_that_are_found_are_those_that_the_agent_would_load(open_sandbox):
    paths = ".agents/skills/a", ".agents/skills/group/b", "~/.other/c", "skills/d"
    files = {f"{path}/SKILL.md": "No name." for path in paths} | {"~/.other/e/SKILL.md": OWN}
    for nests, more in ((False, set()), (True, {"b"})):
        layout = {"other_skills": ("~/.other", ".linked"), "nests_skills": nests}
        setup = "ln -s ~/.agents/skills .linked; ln -s .. .agents/skills/group/loop"
        ready = await open_sandbox(files=files, skills=house(), setup=setup, layout=layout)

        found = await other_skills(ready.sandbox, ready.recipe.layout, ["~/.agents/skills/house"])

        assert set(found.values()) == {"a", "c", "own"} | more


async def test_a_command_is_a_skill_but_a_skills_own_page_is_not(open_sandbox):
    paths = "~/.c/a.md", ".c/b.md", ".c/skill/SKILL.md", ".c/skill/page.md", ".c/b.txt"
    layout = {"skill_files": ("~/.c/*.md", ".c/*.md", ".c/*/*.md")}
    ready = await open_sandbox(files=dict.fromkeys(paths, "No name."), layout=layout)

    found = await other_skills(ready.sandbox, ready.recipe.layout, [])

    assert found == {"~/.c/a.md": "a", ".c/b.md": "b"}
