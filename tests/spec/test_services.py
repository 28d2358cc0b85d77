import pytest

from pytest_reeval import Environment, Layer, ReevalError, compose, secret, service
from pytest_reeval.plan.project import read_config


def test_a_child_merges_services_by_name():
    base = Environment("base", services={"db": service("postgres:16"), "cache": "redis"})
    child = base.extend("child", services=[{"db": "postgres:17"}, compose("compose.yaml")])

    assert [*child.services] == ["db", "cache", "compose.yaml"]
    assert base.differences(child) == ["changed service db", "+ service compose.yaml"]
    assert base.differences(base.with_layer(Layer("same", services={"cache": "redis"}))) == []


def test_yaml_gives_what_python_does(tmp_path):
    (tmp_path / "reeval.yaml").write_text("""
        environment:
          name: shop
          services:
            - {kind: compose, path: compose.yaml, exclude: app}
            - db: {image: "postgres:17", env: {POSTGRES_PASSWORD: shop}, ready: 5432, timeout: 1m}
    """)
    db = service("postgres:17", env={"POSTGRES_PASSWORD": "shop"}, ready=5432, timeout=60)

    read = read_config(tmp_path / "reeval.yaml", "reeval.yaml").environment

    file = compose(tmp_path / "compose.yaml", exclude="app")
    assert read.services == {"compose.yaml": file, "db": db}


@pytest.mark.parametrize(
    ("declare", "problem"),
    [
        (lambda: service("x", env={"KEY": secret(hosts="a.example")}), r"secret\(expose=True\)"),
        (lambda: service("x", ready=70000), "must be a port or a shell command"),
        (lambda: service("x", ready=True), "must be a port or a shell command"),
        (lambda: service("x", volumes=[]), r"compose\(\)"),
        (lambda: compose("c.yaml", allow="priviledged"), 'Did you mean "privileged"'),
        (lambda: Environment("e", services={"my db": "x"}), "must have a host's name"),
        (lambda: Environment("e", services=service("x")), "map each name to a service"),
        (lambda: Environment("e", services={"db": compose("c.yaml")}), "under a service's name"),
        (lambda: Environment("e", services=[{"a": "x"}, {"a": "y"}]), "has a again"),
    ],
)
def test_a_mistake_names_its_fix(declare, problem):
    with pytest.raises(ReevalError, match=problem):
        declare()
