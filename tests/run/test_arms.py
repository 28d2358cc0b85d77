"""A compare is refused if its control has the skill under test."""

import pytest

MANIFEST = "---\nname: house\ndescription: Greets.\n---\nSay Ahoy.\n"
COMPARE = """
with_skill = Layer("with", skills=skill.local("skills/house", placement="workspace"))

@pytest.mark.reeval(environment=Environment("base", {fields}), runs=1)
@pytest.mark.compare(variants=[with_skill])
async def test_a(c):
    has_it = bool(await c.has_file(".agents/skills/house/SKILL.md", "Say Ahoy."))
    assert has_it == (c.cell.role == "variant")
"""
HELD = "files={'.agents/skills/house': directory('skills/house')}"


@pytest.fixture(autouse=True)
def _skill(project):
    project.write("skills/house/SKILL.md", MANIFEST)


@pytest.mark.parametrize(
    ("fields", "folder"),
    [
        (HELD, ".agents/skills/house"),
        ("files={'~/.agents/skills/copy': directory('skills/house')}", "~/.agents/skills/copy"),
        (
            "files={'s': directory('skills')}, setup='mkdir .agents; ln -s ../s .agents/skills'",
            ".agents/skills/house",
        ),
    ],
)
def test_it_is_refused_with_a_fix_that_works(project, fields, folder):
    project.evals(COMPARE.format(fields=fields))

    result = project.run()

    assert (result.code, result.record) == (2, None)
    assert f"rm -r {folder}" in " ".join(result.out.split())

    fixed = COMPARE.replace("{fields})", f'{{fields}}).extend("fixed", setup="rm -r {folder}")')
    project.evals(fixed.format(fields=fields))
    assert project.run().outcomes == {"passed": 2}


def test_a_copy_that_is_not_loaded_or_is_replaced_is_no_obstacle(project):
    old = "skill.inline('house', description='Old.', content='Hi.', placement='workspace')"
    project.evals(COMPARE.format(fields="files={'skills': directory('skills')}"))
    project.evals(COMPARE.format(fields=f"files=directory('project'), skills={old}"), "test_f.py")
    project.write("project/.agents/skills/house/SKILL.md", MANIFEST)

    assert project.run().outcomes == {"passed": 4}


def test_a_yaml_baseline_keeps_the_projects_rules_and_is_refused_alike(project):
    project.config("""
        sandbox: {kind: fake}
        harness: {kind: fake}
        environment: {name: base, files: {kind: directory, path: project}}
    """)
    project.write("project/AGENTS.md", "Use tabs.")
    project.write(
        "skills/house/evals/a.yaml",
        """
        cases:
          - {name: a, task: Go., workspace: {}, assertions: [
              {kind: contains, file: AGENTS.md, value: Use tabs.}]}
        """,
    )
    assert project.run("--reeval-baseline=none").outcomes == {"passed": 2}

    project.write("project/.agents/skills/house/SKILL.md", MANIFEST)
    assert project.run("--reeval-baseline=none", "-n2").code == 2
