"""Adds rules and skills to the project's own, which can be seen only inside the sandbox."""

from __future__ import annotations

import json
import os
import re
from typing import TYPE_CHECKING, TypedDict

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.provision.content.packed_files import PackedFiles, send_files
from pytest_reeval.provision.content.skills import MANIFEST, name_of
from pytest_reeval.spec.layout import Layout

if TYPE_CHECKING:
    from pytest_reeval.sandbox.sandbox import Sandbox

_FIND_SKILLS = """
import glob, json, os, sys
folders, installed, nests, patterns = json.load(sys.stdin)
real = lambda path: os.path.realpath(os.path.expanduser(path))
seen, found = set(map(real, installed)), {}
for top in folders:
    pending = [top]
    for folder in pending:
        if real(folder) in seen or not os.access(real(folder), os.R_OK):
            continue
        seen.add(real(folder))
        if folder != top and os.path.isfile(real(folder) + "/SKILL.md"):
            with open(real(folder) + "/SKILL.md", "rb") as manifest:
                found[folder] = manifest.read(4096).decode("latin-1")
        elif (nests or folder == top) and os.path.isdir(real(folder)):
            pending += [folder + "/" + name for name in sorted(os.listdir(real(folder)))]
for pattern in patterns:
    for path in sorted(glob.glob(os.path.expanduser(pattern))):
        is_in_a_skill = os.path.exists(os.path.dirname(path) + "/SKILL.md")
        if os.path.isfile(path) and os.access(path, os.R_OK) and not is_in_a_skill:
            name = "~" + path[len(os.path.expanduser("~")):] if pattern[0] == "~" else path
            with open(path, "rb") as file:
                found[name] = file.read(4096).decode("latin-1")
json.dump(found, sys.stdout)
"""


class Additions(TypedDict):
    """The rules and skills to add, as JSON. Each character of a text stands for one byte."""

    rules: str
    rules_after: int
    """How many setup steps run before the rules are added."""

    instructions: str
    """The text of the preloaded skills."""

    skills: list[tuple[str, int, PackedFiles]]
    """Each skill's folder, the number of steps before it, and its files.

    This is empty if there is no setup, since the skills then come with the other files.
    """


async def install(
    sandbox: Sandbox, layout: Layout, additions: Additions, steps_run: int, steps: int
) -> list[str]:
    """Add what is due now and, after the last step, all that setup removed. Return the paths."""
    is_last, written = steps_run == steps, []
    for folder, after, packed_files in additions["skills"]:
        if steps_run == after or (is_last and await sandbox.read(f"{folder}/{MANIFEST}") is None):
            await send_files(packed_files, sandbox, follow="folders")
            written.append(folder)
    rules, instructions = (additions[key].encode("latin-1") for key in ("rules", "instructions"))
    if is_last and (rules or instructions):
        early = rules if additions["rules_after"] < steps else b""
        written.append(await _add_rules(sandbox, layout, [rules, instructions], early))
    elif rules and steps_run == additions["rules_after"]:
        written.append(await _add_rules(sandbox, layout, [rules]))
    return written


async def _add_rules(
    sandbox: Sandbox, layout: Layout, texts: list[bytes], early: bytes = b""
) -> str:
    """Add `texts` to the rules file that the agent reads, and return its path.

    `early` is the text that was already added, before some of the setup ran.
    """
    assert layout.rules
    names = [*(layout.rules_order or [layout.rules]), *await _configured(sandbox, layout)]
    path, own = layout.rules, None
    for name in names:
        if (content := await sandbox.read(name)) is None:
            continue
        if own is not None:
            # The file that was made for the rules would hide the one that setup has made since.
            await sandbox.exec(["rm", "--", path])
        path, own = name, content
        if not early or content != early:
            break
    own = own or b""
    added = [text for text in texts if text and b"\n%s\n" % text.strip() not in b"\n%s\n" % own]
    is_cut = len(own) > (layout.rules_limit or len(own))
    parts = [*added, own] if is_cut else [own, *added]
    await sandbox.write({path: b"\n\n".join(filter(None, parts))}, follow="all")
    return path


async def _configured(sandbox: Sandbox, layout: Layout) -> list[str]:
    """Return the further rules files that the agent's own config names."""
    for path in layout.rules_setting[1:]:
        text = (await sandbox.read(path) or b"").decode(errors="replace")
        if found := re.search(rf"(?m)^\s*{layout.rules_setting[0]}\s*=\s*\[([^\]]*)", text):
            return re.findall(r"""["']([^"'\n]+)["']""", found[1])
    return []


async def other_skills(sandbox: Sandbox, layout: Layout, installed: list[str]) -> dict[str, str]:
    """Return the name of each skill that the agent would load besides `installed`, by its path."""
    folders = [*filter(None, (layout.workspace_skills, layout.home_skills)), *layout.other_skills]
    question = json.dumps([folders, installed, layout.nests_skills, layout.skill_files]).encode()
    done = await sandbox.exec([sandbox.python, "-ISc", _FIND_SKILLS], stdin=question)
    try:
        manifests: dict[str, str] = json.loads(done.stdout)
    except ValueError:
        message = f"the skills in the sandbox could not be listed{done.tail()}"
        raise ReevalError(Code.SANDBOX_FAILED, message) from None
    return {
        folder: name_of(text.encode("latin-1"), os.path.basename(folder).removesuffix(".md"))
        for folder, text in manifests.items()
    }
