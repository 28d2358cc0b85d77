import pytest

from pytest_reeval.common.errors import Exit, ReevalError
from pytest_reeval.plan.project import read_variables

SECRET = "hunter2-Zq81mVx0"


def test_yaml_and_toml_say_the_same_in_either_spelling(load):
    in_yaml = load("""
        harness: {kind: fake, flake_rate: 0.5}
        gate: {pass_rate: 0.8}
        profiles: {myProfile: {limit: {compare: {max_variants: 1}}}}
        env: {camelCase: kept}
    """)
    in_toml = load(
        """
        [tool.reeval]
        harness = {kind = "fake", flakeRate = 0.5}
        gate.passRate = 0.8
        profiles.myProfile.limit.compare.maxVariants = 1
        env.camelCase = "kept"
        """,
        "pyproject.toml",
    )
    assert in_yaml.config == in_toml.config
    assert in_toml.config.gate.pass_rate == 0.8
    assert [*in_toml.config.profiles, *in_toml.config.env] == ["myProfile", "camelCase"]


def test_a_key_whose_contents_are_commented_out_is_not_set(load):
    project = load("budget:\n  # usd: 5\nenv:\nruns:\nprofiles:\n  pr:\n", profile="pr")
    assert (project.budget.usd, project.config.runs, project.config.env) == (None, 1, {})


@pytest.mark.parametrize(
    ("text", "told"),
    [
        ("harnesses: 1", 'unknown option "harnesses" in reeval.yaml. Did you mean "harness"?'),
        ("- a", "reeval.yaml must be a mapping"),
        ("compare: {}", "A compare is a marker of its own"),
        ("questions: [a]", "put them in an eval's reeval marker"),
        ("timeout: 90", 'timeout in reeval.yaml needs a unit (got 90). Write "90s" or "90m".'),
        ("budget: {duration: 0s}", "budget.duration in reeval.yaml must be longer than zero"),
        ("budget: {usd: $20}", "budget.usd in reeval.yaml must be a number of dollars above 0"),
        ("harness: {kind: claude-code}", "harness.model in reeval.yaml is missing"),
        ("harness: [{kind: claude-code}]", "harness[0].model in reeval.yaml is missing"),
        ("harness: {kind: claude-cod}", 'Did you mean "claude-code"?'),
        ("judge: {model: jev}", "judge.model in reeval.yaml needs a provider prefix"),
        ("judge: {diff: true}", 'Did you mean "state.diff"?'),
        ("judge: {provider_options: {a: 1}}", "must map each provider to JSON"),
        ("gate: {passRate: 1, pass_rate: 1}", "gate in reeval.yaml sets pass_rate twice"),
        ("sandbox: {kind: docker, dockerfile: no/File}", "Paths are relative to"),
        ("profiles: {pr: {limits: 1}}", '"limits" in profiles.pr in reeval.yaml. Did you mean "li'),
        ("profiles: {pr: {runs: 1}}", 'Put it under "defaults"'),
        ("profiles: {pr: {limit: {runs: 0}}}", "profiles.pr.limit.runs in reeval.yaml must be a"),
        ("default_profile: {ci: pr}", 'unknown profile "pr" in default_profile in reeval.yaml'),
        (f"env: {{API_KEY: {SECRET}}}", "env.API_KEY in reeval.yaml is a literal string"),
        (f"harness: [[{{apiKey: {SECRET}}}]]", '(got [{"apiKey": ...}])'),
        (f"judge: {{base_url: 'htps://me:{SECRET}@host'}}", '(got "htps://...@host")'),
        ("judge: {model: from-the-shell}", '(got "$MY_TOKEN")'),
    ],
)
def test_a_mistake_is_one_line_that_shows_no_secret(load, monkeypatch, text, told):
    monkeypatch.setenv("MY_TOKEN", "from-the-shell")
    with pytest.raises(ReevalError) as caught:
        load(text)
    assert told in caught.value.message
    assert "\n" not in caught.value.message
    assert SECRET not in caught.value.message
    assert caught.value.code.exit is Exit.USAGE


@pytest.mark.parametrize(
    ("variables", "flag", "chosen"),
    [
        ({}, None, "local"),
        ({"CI": "false"}, None, "local"),
        ({"CI": "true"}, None, "ci"),
        ({"CI": "true", "REEVAL_PROFILE": "variable"}, None, "variable"),
        ({"CI": "true", "REEVAL_PROFILE": "variable"}, "flag", "flag"),
    ],
)
def test_which_profile_applies(load, variables, flag, chosen):
    text = "profiles: {local, ci, variable, flag}\ndefaultProfile: {local: local, ci: ci}"
    assert load(text, variables=variables, profile=flag).profile_name == chosen


def test_an_unknown_profile_says_where_it_came_from(load):
    with pytest.raises(ReevalError, match=r'"nigthly" in REEVAL_PROFILE\. Did you mean "nightly"'):
        load("profiles: {nightly: {}}", variables={"REEVAL_PROFILE": "nigthly"})


def test_a_budget_is_merged_by_key(load):
    text = "budget: {usd: 5, attempts: 9, tokens: 7}\nprofiles: {p: {budget: {usd: 6, tokens: 8}}}"
    budget = load(text, profile="p", usd=1.5).budget
    assert (budget.usd, budget.attempts, budget.tokens) == (1.5, 9, 8)


def test_variables_come_from_the_shell_then_env_local_then_env(tmp_path, monkeypatch):
    (tmp_path / ".env").write_bytes(
        b"\xef\xbb\xbfA=env\r\nB=env\r\nC=env\r\nexport D='x${A}' # no\r\n"
    )
    (tmp_path / ".env.local").write_text("B=local\nC=local\nA=\n")
    monkeypatch.setenv("C", "shell")
    monkeypatch.setenv("B", "")
    variables = read_variables(tmp_path)
    assert [variables[name] for name in "ABCD"] == ["env", "local", "shell", "x${A}"]


def test_a_profile_says_whether_its_runs_are_recorded(load):
    config = "record: manual\nprofiles: {nightly: {record: always}, pr: {}}"

    assert load(config, profile="nightly").records_itself
    assert not load(config, profile="pr", variables={"CI": "1"}).records_itself


def test_a_file_has_one_name_however_its_accents_are_stored(load, tmp_path):
    assert load("").relative(tmp_path / "cafe\u0301/test_a.py") == "caf\xe9/test_a.py"
