import textwrap

import pytest

from pytest_reeval.plan.cascade import Level
from pytest_reeval.plan.cells import plan_case
from pytest_reeval.plan.options import Compare, EvalOptions
from pytest_reeval.plan.project import Flags, Project, read_config
from pytest_reeval.spec.declared import Origin


@pytest.fixture
def load(tmp_path):
    """A project, from the text of its config."""

    def load(text, name="reeval.yaml", variables=None, **flags):
        (tmp_path / name).write_text(textwrap.dedent(text), encoding="utf-8")
        config = read_config(tmp_path / name, name)
        return Project(tmp_path, name, config, Flags(**flags), variables or {})

    return load


@pytest.fixture
def plan(load, tmp_path):
    """Each level is a reeval marker's options, with "compare" and "profiles" for those markers."""
    origin = Origin("test_e", tmp_path)

    def level(options):
        options = dict(options)
        compare, profiles = options.pop("compare", None), options.pop("profiles", {})
        return Level(
            "test_e",
            [EvalOptions.from_data(options, origin)],
            None if compare is None else Compare.from_data(compare, origin),
            {name: [EvalOptions.from_data(each, origin)] for name, each in profiles.items()},
        )

    def plan(*levels, config="", **arguments):
        text = "sandbox: {kind: fake}\nharness: {kind: fake}\n" + textwrap.dedent(config)
        plan.project = load(text, **arguments)
        return plan_case(plan.project, list(map(level, levels)), "test_e")

    return plan
