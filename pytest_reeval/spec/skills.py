"""Skills, and where they come from."""

from __future__ import annotations

from typing import Annotated, Literal, get_args

from pydantic import Field

from pytest_reeval.spec.declared import Declared, must
from pytest_reeval.spec.files import Files
from pytest_reeval.spec.sources import GitSource, NpmSource
from pytest_reeval.spec.validators import NOT_EMPTY, Globs, one_of
from pytest_reeval.spec.values import ONE_OR_MORE, Flag, HostPath, Text

SKILL_NAME = r"^[a-z0-9]+(-[a-z0-9]+)*$"


class Skill(Declared):
    """The base of every source of skills.

    Args:
        placement: Where the skill goes: "harness" for the agent's home folder, or "workspace".
        preload: Also put the skill's instructions in the rules, so that the agent has them without
            choosing to load it.
    """

    kind: Literal["skill"] = "skill"
    placement: Literal["harness", "workspace"] = "harness"

    preload: Flag = False


class SkillFolder(Skill):
    """A folder with a `SKILL.md`, or a folder of such folders.

    Args:
        only: One or more names of the skills to take. By default all are taken.
        exclude: One or more patterns, as in a `.gitignore`, of files to leave out of each skill.
    """

    only: Annotated[tuple[Text, ...], ONE_OR_MORE, NOT_EMPTY] | None = None
    exclude: Globs = ("/evals/", ".history/")


class LocalSkill(SkillFolder):
    """A skill, or a folder of skills, on your machine.

    Args:
        path: The folder, relative to the file that declares it.

    Example:
        ```python
        from pytest_reeval import Environment, skill

        skilled = Environment("skilled", skills=skill.local("skills", only=["review"]))
        ```
    """

    source: Literal["local"] = "local"
    path: HostPath

    called = "skill.local"
    positional = ("path",)

    @property
    def address(self) -> str:
        return str(self.path)


class GitSkill(GitSource, SkillFolder):
    """A skill, or a folder of skills, in a git repository.

    Example:
        ```python
        from pytest_reeval import Environment, skill

        deploy = skill.git("github:acme/skills", ref="v1", path="skills/deploy")
        skilled = Environment("skilled", skills=deploy)
        ```
    """

    source: Literal["git"] = "git"

    called = "skill.git"


class NpmSkill(NpmSource, SkillFolder):
    """A skill, or a folder of skills, in an npm package.

    Example:
        ```python
        from pytest_reeval import Environment, skill

        skilled = Environment("skilled", skills=skill.npm("@acme/skills@1.2.0"))
        ```
    """

    source: Literal["npm"] = "npm"

    called = "skill.npm"


class InlineSkill(Skill):
    """A skill whose text is written in the declaration.

    Args:
        name: The skill's name, in kebab-case.
        description: When to use the skill. The agent reads this to decide whether to load it.
        content: The instructions, which become the body of its `SKILL.md`.
        files: More files to put beside the `SKILL.md`, as an environment's `files` takes them.

    Example:
        ```python
        from pytest_reeval import Environment, skill

        greet = skill.inline("greet", description="Use for greetings.", content="Say Ahoy.")
        skilled = Environment("skilled", skills=greet)
        ```
    """

    source: Literal["inline"] = "inline"
    name: Annotated[str, Field(pattern=SKILL_NAME), must("be in kebab-case, like house-style")]
    description: Text
    content: Text
    files: Files = Field(default_factory=dict)

    called = "skill.inline"
    positional = ("name",)

    @property
    def address(self) -> str:
        return self.name


class skill:
    """The sources of skills: `local`, `git`, `npm` and `inline`.

    Example:
        ```python
        from pytest_reeval import Environment, skill

        house = Environment("house", skills=skill.local("skills/house-style"))
        ```
    """

    local = LocalSkill
    git = GitSkill
    npm = NpmSkill
    inline = InlineSkill


AnySkill = LocalSkill | GitSkill | NpmSkill | InlineSkill

_BY_SOURCE = one_of("source", get_args(AnySkill), 'skill.local("skills/review")')
Skills = Annotated[tuple[Annotated[AnySkill, _BY_SOURCE], ...], ONE_OR_MORE]
