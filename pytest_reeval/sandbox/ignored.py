"""Decides which changes to ignored files a check's pattern is asking about.

Installing, building and testing all leave ignored files, and those are not the agent's edits.
"""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Collection, Sequence
from fnmatch import fnmatchcase

from pytest_reeval.common.globs import matcher
from pytest_reeval.sandbox.diff import TOOL_FOLDER, FileChange, is_named
from pytest_reeval.sandbox.supervisor.constants import TOOL_FOLDERS

Pattern = str | re.Pattern[str]

HOOK = re.compile(r"(^|/)\.git/hooks/")
"""Matches git's hooks, the one place in a tool's folder where people put files of their own."""

_OUTPUT = re.compile(
    r"""(?xi)
    (^|/) (
        _?build | \.build | build-[^/]* | cmakefiles | dist | out | \.?output | target | bin | obj
        | debug | release | artifacts | _?site | vendor | deps | [^/]*\.egg-info | \.eggs
        | \.(next|nuxt|svelte-kit|turbo|vite|angular|docusaurus|dart_tool|terraform|yarn)
        | cover | coverage | htmlcov | \.nyc_output | test-?results | ([^/]*-)?reports?
        | logs? | \.?te?mp | [^/]*cache
    ) /
    | (^|/) (\.coverage | coverage | junit | nosetests) (\.[^/]*)? $
    | (
        \.(log(\.[^/]*)? | pid | tmp | out | test | lcov | map | tsbuildinfo)
        | \.(py[cod] | [oad] | so | obj | dylib | dll | exe | class | jar | beam) | cache
    ) $
    """
)
"""Matches logs, and what builds and test runs write."""

_TOOLS = {name.decode() for name in TOOL_FOLDERS}


def matching(patterns: Sequence[Pattern]) -> Callable[[str], bool]:
    """Return a function that tells whether a path matches these globs or regular expressions."""
    globs = [pattern for pattern in patterns if isinstance(pattern, str)]
    expressions = [pattern for pattern in patterns if not isinstance(pattern, str)]
    is_globbed = matcher(globs) if globs else lambda path: False
    return lambda path: (
        path in globs or is_globbed(path) or any(each.search(path) for each in expressions)
    )


def source_of(pattern: Pattern) -> str:
    return pattern if isinstance(pattern, str) else pattern.pattern


def asked_about(
    changes: Sequence[FileChange],
    patterns: Sequence[Pattern],
    ignored_names: Collection[str],
    created: Collection[str],
) -> list[FileChange]:
    """Return the matching `changes` that count as edits. `created` has the paths the agent made."""
    wanted = [each for each in patterns if not source_of(each).startswith("!")]
    naming = [each for each in wanted if _is_ignored(_words(each), ignored_names)]
    sources, is_named_by_rule = [source_of(each) for each in naming], matching(naming)
    words = {word for each in wanted for word in _words(each)}

    def counts(path: str) -> bool:
        tool, is_spelled = TOOL_FOLDER.match(path), posixpath.basename(path) in words
        if is_named_by_rule(path) and (not tool or is_named(tool[1], sources)):
            return True
        if tool:
            return is_spelled and bool(HOOK.search(path))
        # Two of these must hold: the pattern names the file, the file was there before, and it is
        # not a build's output.
        return is_spelled + (path not in created) + (not _OUTPUT.search(path)) >= 2

    return [change for change in changes if counts(change.path)]


def _words(pattern: Pattern) -> list[str]:
    """Return the parts of a pattern between its slashes, each as a glob."""
    if isinstance(pattern, str):
        return pattern.split("/")
    glob = re.sub(r"(?<!\\)\.[*+]|\[\^/\][*+]", "*", pattern.pattern)
    return re.split(r"\\[AZb]|[/^$()|?:]", re.sub(r"\\(\W)", r"\1", glob))


def _is_ignored(words: Sequence[str], names: Collection[str]) -> bool:
    """Return whether git would ignore a path of these parts, as with `.env*` but not `*test*`."""
    bare = [word.strip("*") for word in words if word.lstrip("*").startswith(".")]
    return not _TOOLS.isdisjoint(words) or any(
        fnmatchcase(word, name) for word in {*words, *bare} - {"", "."} for name in names
    )
