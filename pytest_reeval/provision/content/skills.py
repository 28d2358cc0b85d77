"""Finds and checks the skills in a folder."""

from __future__ import annotations

import codecs
import json
import posixpath
import re
from pathlib import Path

from pytest_reeval.common.errors import Code, ReevalError, suggest
from pytest_reeval.common.evals import without_evals
from pytest_reeval.common.globs import matcher
from pytest_reeval.common.text import comma_separated
from pytest_reeval.provision.content.files import expand, read_local
from pytest_reeval.provision.content.tree import Tree, TreeEntry, inside, self_contained, under
from pytest_reeval.spec.skills import SKILL_NAME, GitSkill, InlineSkill, LocalSkill, NpmSkill

MANIFEST = "SKILL.md"

# Agents accept front matter that is not valid YAML, so its two fields are read as lines.
FRONT_MATTER = re.compile(r"\s*---[ \t]*\r?\n(.*?)^---", re.DOTALL | re.MULTILINE)
_NAME = re.compile(r"""^name:[ \t]*["']?([^"'#\r\n]+)""", re.MULTILINE)
_DESCRIPTION = re.compile(r"""^description:[ \t]*(\r?\n[ \t]+)?["']?[^\s"']""", re.MULTILINE)


def inline_skill(skill: InlineSkill) -> Tree:
    description = json.dumps(skill.description, ensure_ascii=False)
    manifest = f"---\nname: {skill.name}\ndescription: {description}\n---\n\n{skill.content}\n"
    return expand({**skill.files, MANIFEST: manifest})


def read_skill_folder(folder: Path) -> Tree:
    tree = read_local(folder)
    if MANIFEST not in tree:
        # Tools that install skills link each one into the agent's folder.
        for link in [path for path in tree if (folder / path / MANIFEST).is_file()]:
            del tree[link]
            tree |= under(link, read_local(folder / link))
    return tree


def chosen_skills(skill: LocalSkill | GitSkill | NpmSkill, tree: Tree) -> dict[str, Tree]:
    """Return the skills in `tree` that the declaration's `only` and `exclude` select."""
    what = f'{skill.called}("{skill.address}")'
    if MANIFEST in tree:
        folders = {re.split(r"[/:]", skill.address)[-1]: tree}
    else:
        folders = skill_folders(tree) or skill_folders(inside("skills", tree))
    if not folders:
        has = comma_separated(path.partition("/")[0] for path in tree)
        problem = f"{what} has no {MANIFEST}, nor folders that have one (it has {has})"
        raise ReevalError(Code.BAD_PART, problem)
    names = {folder: name_of(files[MANIFEST].read(), folder) for folder, files in folders.items()}
    for name in skill.only or ():
        if name not in names.values():
            problem = f'{what} has no skill "{name}". {suggest(name, names.values())}'
            raise ReevalError(Code.BAD_PART, problem)
    excluded = matcher(skill.exclude)
    return named_skills(
        {
            folder: {p: item for p, item in files.items() if p == MANIFEST or not excluded(p)}
            for folder, files in folders.items()
            if skill.only is None or names[folder] in skill.only
        },
        what,
    )


def skill_folders(tree: Tree) -> dict[str, Tree]:
    folders: dict[str, Tree] = {}
    for path, item in tree.items():
        folder, _, rest = path.partition("/")
        if f"{folder}/{MANIFEST}" in tree:
            folders.setdefault(folder, {})[rest] = item
    return dict(sorted(folders.items()))


def named_skills(folders: dict[str, Tree], what: str) -> dict[str, Tree]:
    """Check skills, drop their evals, and return them by the names that an agent knows them by."""
    skills: dict[str, Tree] = {}
    for folder, files in folders.items():
        manifest = files[MANIFEST].read().removeprefix(codecs.BOM_UTF8)
        name = name_of(manifest, folder)
        where = f"{posixpath.join(folder, MANIFEST)} in {what}"
        if not _DESCRIPTION.search(front_matter(manifest)):
            problem = "has no description in its front matter, so no agent would pick the skill"
            raise ReevalError(Code.BAD_PART, f"{where} {problem}")
        if not re.fullmatch(SKILL_NAME, name):
            problem = f'has the name "{name}". Give it one in kebab-case, like house-style.'
            raise ReevalError(Code.BAD_PART, f"{where} {problem}")
        if name in skills:
            raise ReevalError(Code.BAD_PART, f'{what} has two skills named "{name}". Rename one.')
        skills[name] = without_evals(self_contained(files, where)) | {MANIFEST: TreeEntry(manifest)}
    return skills


def instructions(name: str, folder: str, files: Tree) -> TreeEntry:
    """Return the text that a preloaded skill adds to the rules."""
    text = files[MANIFEST].read().decode(errors="replace")
    body = text[found.end() :] if (found := FRONT_MATTER.match(text)) else text
    lead = f"The skill {name} is loaded, so follow it. Its files are in {folder}."
    return TreeEntry(f"{lead}\n\n{body.strip()}\n".encode())


def front_matter(manifest: bytes) -> str:
    found = FRONT_MATTER.match(manifest.decode("utf-8-sig", errors="replace"))
    return found[1] if found else ""


def name_of(manifest: bytes, folder: str) -> str:
    found = _NAME.search(front_matter(manifest))
    return (found and found[1].strip()) or folder
