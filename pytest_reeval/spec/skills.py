"""Skills, and where they come from."""

from __future__ import annotations

from collections.abc import Callable
from typing import Annotated, Literal

from pydantic import Field

from pytest_reeval.spec.declared import Declared, must
from pytest_reeval.spec.files import Files
from pytest_reeval.spec.sources import GitSource, NpmSource
from pytest_reeval.spec.validators import NOT_EMPTY, Globs, one_of
from pytest_reeval.spec.values import ONE_OR_MORE, Flag, HostPath, Text

SKILL_NAME = r"^[a-z0-9]+(-[a-z0-9]+)*$"


class Skill(Declared):
    kind: Literal["skill"] = "skill"
    placement: Literal["harness", "workspace"] = "harness"

    preload: Flag = False
    """Also put its instructions in the rules, so that the agent has them without choosing to."""


class SkillFolder(Skill):
    """A folder with a `SKILL.md`, or a folder of such folders."""

    only: Annotated[tuple[Text, ...], ONE_OR_MORE, NOT_EMPTY] | None = None
    exclude: Globs = ("/evals/", ".history/")


class LocalSkill(SkillFolder):
    source: Literal["local"] = "local"
    path: HostPath

    called = "skill.local"
    positional = ("path",)

    @property
    def address(self) -> str:
        return str(self.path)


class GitSkill(GitSource, SkillFolder):
    source: Literal["git"] = "git"

    called = "skill.git"


class NpmSkill(NpmSource, SkillFolder):
    source: Literal["npm"] = "npm"

    called = "skill.npm"


class InlineSkill(Skill):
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
    local: Callable[..., LocalSkill] = LocalSkill
    git: Callable[..., GitSkill] = GitSkill
    npm: Callable[..., NpmSkill] = NpmSkill
    inline: Callable[..., InlineSkill] = InlineSkill


AnySkill = LocalSkill | GitSkill | NpmSkill | InlineSkill

_BY_SOURCE = one_of(
    "source",
    {"local": LocalSkill, "git": GitSkill, "npm": NpmSkill, "inline": InlineSkill},
    'skill.local("skills/review")',
)
Skills = Annotated[tuple[Annotated[AnySkill, _BY_SOURCE], ...], ONE_OR_MORE]
