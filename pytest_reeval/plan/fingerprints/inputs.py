"""What version 2 adds to a fingerprint: all that the code reaches, and the files that it names."""

from __future__ import annotations

import functools
import hashlib
import json
import os
from collections.abc import Iterable, Mapping
from itertools import filterfalse
from pathlib import Path

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.common.globs import matcher
from pytest_reeval.common.secret_names import looks_secret
from pytest_reeval.plan.attempts import EvalPlan
from pytest_reeval.plan.cells import CellPlan
from pytest_reeval.plan.fingerprints.expressions import CallsInCode
from pytest_reeval.plan.fingerprints.lookups import modules_named, variables_named
from pytest_reeval.plan.fingerprints.modules import Modules, Read
from pytest_reeval.plan.fingerprints.paths import files_named
from pytest_reeval.plan.fingerprints.reach import ProjectCode, Reach
from pytest_reeval.plan.project import Project
from pytest_reeval.provision.content.files import GENERATED, PRIVATE
from pytest_reeval.provision.content.hidden import is_among
from pytest_reeval.provision.content.tree import TreeEntry
from pytest_reeval.results.versions import DIGEST_LENGTH
from pytest_reeval.sandbox.known_secrets import KnownSecrets


class Inputs:
    def __init__(self, project: Project, secrets: KnownSecrets, read: Read) -> None:
        self._project = project
        self._secrets = secrets
        self._modules = Modules(read)
        self._code = ProjectCode(self._modules)
        self._reached = functools.cache(self._read_code)
        self._image = functools.cache(_dockerfile_digest)
        self.of_cell = functools.cache(self._of_cell)

    def of_eval(
        self, case: EvalPlan, code: tuple[object, ...], parameters: Mapping[str, object]
    ) -> str:
        """`code` has the eval's function, its class and its fixtures."""
        shared, reach, calls = self._reached(code)
        own = Reach(self._code, self._of_value)
        given = self._of_value(own.add(dict(parameters)))
        root = self._project.root
        for name in modules_named(calls, parameters):
            own.add_module(name)
        if own.pieces:
            calls = CallsInCode(self._modules, reach.pieces | own.pieces)
        named, files = files_named(calls, parameters, case.folder, root), self._project.files
        files.hidden.written |= named.written
        sources = {*named.hidden, *reach.files, *own.files} if "seal" in calls.by_name else ()
        inputs = (source for source in sources if not is_among(source, named.written))
        hidden = {source: found for source in inputs if (found := files.hidden.add(source))}
        read = [*map(files.digest, named.read), *self._of_variables(calls, parameters)]
        if reach.may_vary() or own.may_vary():
            files.varying.add(case.id)
        files.sealed[case.id], files.opened[case.id] = [*hidden], [*named.read_in_attempts]
        return _digest([shared, given, own.texts(), sorted({*hidden.values()}), sorted(read)])

    def _of_cell(self, cell: CellPlan, folder: Path) -> dict[str, str]:
        dockerfile = getattr(cell.sandbox, "dockerfile", None)
        return {
            "harness": self._of_options(vars(cell.harness).values(), folder),
            "judge": self._of_options(
                vars(cell.agents[-1]).values() if cell.agents[1:] else (), folder
            ),
            "sandbox": self._image(dockerfile) if dockerfile else "",
        }

    def _of_options(self, values: Iterable[object], folder: Path) -> str:
        """Of the functions among them, as `function_harness` has one."""
        if not (functions := tuple(filter(callable, values))):
            return ""
        reach = Reach(self._code, self._of_value)
        enclosed = self._of_value(reach.add(functions))
        root = self._project.root
        for name in modules_named(CallsInCode(self._modules, reach.pieces), {}):
            reach.add_module(name)
        calls = CallsInCode(self._modules, reach.pieces)
        read = map(self._project.files.digest, files_named(calls, {}, folder, root).read)
        return _digest([enclosed, reach.texts(), sorted([*read, *self._of_variables(calls, {})])])

    def _of_variables(self, calls: CallsInCode, parameters: Mapping[str, object]) -> list[str]:
        names = filterfalse(looks_secret, variables_named(calls, parameters))
        return [self._of_value([name, os.environ.get(name)]) for name in names]

    def _read_code(self, code: tuple[object, ...]) -> tuple[str, Reach, CallsInCode]:
        reach = Reach(self._code, self._of_value)
        enclosed = self._of_value([found for found in map(reach.add, code) if found])
        return _digest([enclosed, reach.texts()]), reach, CallsInCode(self._modules, reach.pieces)

    def _of_value(self, value: object) -> str:
        """Neither the checkout's place nor a new key changes it."""
        text, root = json.dumps(value), self._project.root
        for folder in (root, *root.parents[:-2][:1]):
            text = text.replace(json.dumps(str(folder))[1:-1], "")
        return _digest(self._secrets.masked(text.encode()))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:DIGEST_LENGTH]


def _dockerfile_digest(path: Path) -> str:
    from pytest_reeval.sandbox.docker.images.dockerfile import Dockerfile

    # What running the tests leaves behind is no change to them.
    is_generated = matcher((*PRIVATE, *GENERATED))
    try:
        dockerfile = Dockerfile.read(path)
        files = [
            dockerfile.context.folder / n for n in dockerfile.context.names if not is_generated(n)
        ]
        digests = [TreeEntry.of(file).digest() for file in files if file.is_file()]
    except (OSError, ReevalError):
        # The build will say what is wrong.
        return ""
    return _digest([dockerfile.text, digests])
