"""What version 2 adds to a fingerprint: all that the code reaches, and the files that it names."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from itertools import filterfalse
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.common.globs import matcher
from pytest_reeval.common.secret_names import looks_secret
from pytest_reeval.plan.attempts import EvalPlan
from pytest_reeval.plan.cells import CellPlan
from pytest_reeval.plan.fingerprints.modules import Modules, Read
from pytest_reeval.plan.fingerprints.paths import Access
from pytest_reeval.plan.fingerprints.pieces import Global, Piece, ProjectCode
from pytest_reeval.plan.fingerprints.reach import Reach
from pytest_reeval.plan.fingerprints.scopes import CodeIndex, PieceIndex
from pytest_reeval.plan.fingerprints.search import EvalSearches
from pytest_reeval.plan.fingerprints.values import ValueWalker
from pytest_reeval.plan.project import Project
from pytest_reeval.provision.content.files import GENERATED, PRIVATE
from pytest_reeval.provision.content.hidden import is_among
from pytest_reeval.provision.content.tree import TreeEntry
from pytest_reeval.results.versions import DIGEST_LENGTH
from pytest_reeval.sandbox.known_secrets import KnownSecrets
from pytest_reeval.spec.files import Directory, File

if TYPE_CHECKING:
    from pytest_reeval.sandbox.docker.images.dockerfile import BuildOptions

CACHED_EVALS = 4
"""The cases of an eval come together, so only the code of the latest evals is kept in memory."""


@dataclass(frozen=True)
class _Found:
    """What some code reaches, and the files that it names."""

    digest: str
    may_vary: bool
    read_in_attempts: set[Path]
    written: set[Path]
    hidden: set[File | Directory]


class Inputs:
    """Makes the digests for one run, and notes the files that it finds in `project.files`."""

    def __init__(self, project: Project, secrets: KnownSecrets, read: Read) -> None:
        self._project = project
        self._secrets = secrets
        folders = (project.root, *project.root.parents[:-2][:1])
        self._checkout = [json.dumps(str(folder))[1:-1] for folder in folders]
        self._code = ProjectCode(Modules(read))
        self._index = functools.cache(functools.partial(PieceIndex, self._code))
        self._reach = functools.lru_cache(CACHED_EVALS)(self._new_reach)
        self._of_code = functools.lru_cache(CACHED_EVALS)(self._read_code)
        self._searches = functools.lru_cache(CACHED_EVALS)(self._new_searches)
        self._image = functools.cache(_dockerfile_digest)
        self.of_cell = functools.cache(self._of_cell)

    def of_eval(
        self, case: EvalPlan, code: tuple[object, ...], parameters: Mapping[str, object]
    ) -> str:
        """Return the digest of one case. `code` has the eval's function, class and fixtures."""
        found, files = self._find(code, parameters, case.folder), self._project.files
        files.hidden.written |= found.written
        sources = (source for source in found.hidden if not is_among(source, found.written))
        hidden = {source: digest for source in sources if (digest := files.hidden.add(source))}
        if found.may_vary:
            files.varying.add(case.id)
        files.sealed[case.id], files.opened[case.id] = [*hidden], [*found.read_in_attempts]
        return _digest([found.digest, sorted({*hidden.values()})])

    def _of_cell(self, cell: CellPlan, folder: Path) -> dict[str, str]:
        build = getattr(cell.sandbox, "build_options", None)
        return {
            "harness": self._of_options(vars(cell.harness).values(), folder),
            "judge": self._of_options(
                vars(cell.agents[-1]).values() if cell.agents[1:] else (), folder
            ),
            "sandbox": self._image(build) if build else "",
        }

    def _of_options(self, values: Iterable[object], folder: Path) -> str:
        """Return a digest of the functions among the values, such as a `function_harness` has."""
        functions = tuple(filter(callable, values))
        return self._find(functions, {}, folder).digest if functions else ""

    def _find(
        self, code: tuple[object, ...], parameters: Mapping[str, object], folder: Path
    ) -> _Found:
        """Follow the code, then the code that only this case uses, and search both for files."""
        of_code, reach, files_in_code = self._of_code(code)
        walker, names = ValueWalker(self._code, self._of_value), tuple(parameters)
        of_parameters = self._of_value(walker.to_json(dict(parameters)))
        searches = self._searches((reach,), names, folder)
        for dotted in searches.modules(parameters):
            if module := self._code.modules.find(dotted, is_imported=False):
                walker.follow(module[0], [])
        of_more, more = self._reach(walker.take_found())
        if more.pieces:
            searches = self._searches((reach, more), names, folder)

        paths: dict[Access, set[Any]] = {access: set() for access in Access}
        for access, path in searches.files(parameters):
            paths[access].add(path)
        written = paths[Access.WRITTEN]
        read = paths[Access.READ] - {each for path in written for each in (path, *path.parents)}
        digests = [self._project.files.digest(path) for path in read]
        for name in filterfalse(looks_secret, searches.variables(parameters)):
            digests.append(self._of_value([name, os.environ.get(name)]))
        declared = (*paths[Access.HIDDEN], *files_in_code, *reach.files, *walker.files, *more.files)
        return _Found(
            digest=_digest([of_code, of_parameters, of_more, sorted(digests)]),
            may_vary=reach.may_vary or more.may_vary,
            read_in_attempts=read & paths[Access.READ_IN_ATTEMPTS],
            written=written,
            hidden=set(declared if "seal" in searches.code.calls else ()),
        )

    def _read_code(self, code: tuple[object, ...]) -> tuple[str, Reach, list[File | Directory]]:
        walker = ValueWalker(self._code, self._of_value)
        enclosed = self._of_value(list(filter(None, map(walker.to_json, code))))
        of_reach, reach = self._new_reach(walker.take_found())
        return _digest([enclosed, of_reach]), reach, walker.files

    def _new_reach(self, start: tuple[Piece | Global, ...]) -> tuple[str, Reach]:
        reach = Reach(self._code, self._of_value, start)
        return _digest(reach.texts()), reach

    def _new_searches(
        self, reaches: tuple[Reach, ...], parameters: tuple[str, ...], folder: Path
    ) -> EvalSearches:
        pieces = {piece: runs for reach in reaches for piece, runs in reach.pieces.items()}
        index = CodeIndex(
            map(self._index, pieces), reaches[0].start, self._code.modules, self._project.root
        )
        return EvalSearches(index, pieces, parameters, folder)

    def _of_value(self, value: object) -> str:
        """Return a digest that neither the checkout's place nor a new key changes."""
        text = json.dumps(value)
        for folder in self._checkout:
            text = text.replace(folder, "")
        return _digest(self._secrets.masked(text.encode()))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:DIGEST_LENGTH]


def _dockerfile_digest(options: BuildOptions) -> str:
    from pytest_reeval.sandbox.docker.images.dockerfile import Dockerfile

    # The files that running the tests leaves behind do not count as a change.
    is_generated = matcher((*PRIVATE, *GENERATED))
    try:
        dockerfile = Dockerfile.read(options)
        files = [
            dockerfile.context.folder / n for n in dockerfile.context.names if not is_generated(n)
        ]
        digests = [TreeEntry.of(file).digest() for file in files if file.is_file()]
    except (OSError, ReevalError):
        # The build will say what is wrong.
        return ""
    return _digest([dockerfile.text, digests])
