import pytest

from pytest_reeval import Environment, fake_harness

A, B, C = map(Environment, "abc")
COMPARE = {"baseline": A, "variants": [B, C]}
TWO = [fake_harness(id="one"), fake_harness(id="two")]


def test_each_level_beats_those_below_it(plan):
    def runs(*levels, profile="{}", **flags):
        config = f"runs: 2\nprofiles: {{p: {profile}}}"
        return plan(*levels, config=config, profile="p", **flags).options.runs

    defaults, limited = "{defaults: {runs: 3}}", "{defaults: {runs: 3}, limit: {runs: 4}}"
    module, function = {"runs": 5}, {"runs": 6}
    marked = module | {"profiles": {"p": {"runs": 7}, "oracle": {"runs": 9}}}
    assert runs() == 2
    assert runs(profile=defaults) == 3
    assert runs(module, profile=defaults) == 5
    assert runs(module, function) == 6
    assert runs(marked, function) == 7
    assert runs(marked, function, profile=limited) == 4
    assert runs(profile=limited) == 3
    assert runs(function, {"pin": "runs"}, profile=limited) == 6
    assert runs(function, {"pin": "runs"}, profile=limited, runs=8) == 8


def test_what_is_merged_and_what_is_replaced(plan):
    config = """
        env: {A: config, B: config}
        gate: {pass_rate: 0.5}
        judge: {threshold: 0.1, state: {diff: false}}
        profiles:
          p: {judge: {threshold: 0.2, model: a/b}, defaults: {judge: {threshold: 0.3}}}
    """
    outer = {"tags": "x", "env": {"B": "module"}, "judge": {"state": {"turns": "all"}}}
    inner = {"tags": ["y"], "gate": "all", "judge": {"model": {"kind": "fake"}}}
    options = plan(outer, inner, config=config, profile="p").options

    assert (options.tags, options.gate) == (("x", "y"), None)
    assert options.env == {"A": "config", "B": "module"}
    judge = options.judge
    assert (judge.threshold, str(judge.model)) == (0.3, "fake-judge")
    assert (judge.state.diff, judge.state.turns) == (False, "all")


def test_an_environments_egress_beats_the_configs_but_not_a_markers(plan):
    def mode(*levels):
        return plan(*levels, config="egress: deny-all").cells[0].recipe.egress.mode

    own = {"environment": Environment("e", egress="allow-all")}
    assert [mode(), mode(own), mode({"egress": "proxy"}, own)] == ["deny-all", "allow-all", "proxy"]


@pytest.mark.parametrize(
    ("limit", "pin", "cells"),
    [
        ("{compare: false}", [], "one/a:all two/a:all"),
        ("{compare: {max_variants: 1}, harness: two}", [], "two/a:none two/b:all"),
        ("{compare: false, harness: two}", ["compare"], "two/a:none two/b:all two/c:all"),
        ("{compare: false, harness: two}", ["harness"], "one/a:all two/a:all"),
        ("{harness: other}", [], ""),
    ],
)
def test_a_profiles_limit(plan, limit, pin, cells):
    options = {"harness": TWO, "compare": COMPARE, "pin": pin}
    found = plan(options, config=f"profiles: {{p: {{limit: {limit}}}}}", profile="p")
    assert [f"{c.key.removesuffix('/fake')}:{c.gate.kind}" for c in found.cells] == cells.split()
    assert bool(found.skip) == (not cells)
