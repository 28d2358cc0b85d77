import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from pytest_reeval.cli.commands import schemas

ROOT = Path(__file__).parents[3]
PUBLISHED = {"config": schemas.of_config, "record": schemas.of_record}


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_published_schema_is_current(name):
    published = json.loads((ROOT / f"docs/schemas/{name}.json").read_text())

    jsonschema.Draft202012Validator.check_schema(published)
    assert published == PUBLISHED[name](), f"reeval schema {name} > docs/schemas/{name}.json"


def test_a_record_fits_its_schema(project):
    record = project.run(
        ROOT / "examples/quickstart/test_greet.py", "--reeval-config=reeval.yaml"
    ).record

    jsonschema.validate(record, schemas.of_record())
    record["evals"][0]["attempts"][0]["outcome"] = "fine"
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(record, schemas.of_record())


@pytest.mark.parametrize(
    "path", sorted(ROOT.glob("examples/*/reeval.yaml")), ids=lambda p: p.parent.name
)
def test_the_examples_fit_the_config_schema(path):
    jsonschema.validate(yaml.safe_load(path.read_text()), schemas.of_config())


@pytest.mark.parametrize(
    "config",
    [
        "harnesses: []",
        "harness: {kind: claude-code, modle: m}",
        "harness: {kind: claud}",
        "timeout: 90",
        "runs: 0",
        "profiles: {pr: {limits: {}}}",
        "sandbox: {kind: docker, memmory: 1g}",
    ],
)
def test_the_config_schema_refuses_mistakes(config):
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(config), schemas.of_config())
