from pytest_reeval import Environment, Layer

A, B = Environment("a", files={"a": "1"}), Environment("b", files={"b": "1"})
AB = {"baseline": A, "variants": [B]}


def keys(plan):
    return [cell.key.removesuffix("/fake") for cell in plan.cells]


def test_an_environment_runs_as_itself_and_a_layer_goes_on_the_control(plan):
    compare = {"variants": [B, Layer("more", files={"c": "1"})]}
    control, itself, layered = plan({"compare": compare}, {"environment": A}).cells
    assert [list(c.environment.files) for c in (control, itself, layered)] == [
        ["a"],
        ["b"],
        ["a", "c"],
    ]
    assert layered.differences == ["files: c"]


def test_the_control_is_the_baseline_or_the_environment_or_empty(plan):
    assert keys(plan({"environment": Environment("e")}, {"compare": AB})) == ["fake/a", "fake/b"]
    assert keys(plan({"environment": A, "compare": {"variants": B}})) == ["fake/a", "fake/b"]
    assert keys(plan({"compare": {"variants": B}})) == ["fake/baseline", "fake/b"]
