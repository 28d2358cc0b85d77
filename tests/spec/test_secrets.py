import pytest

from pytest_reeval import Environment, ReevalError, git, mcp, plugin, secret

VALUE = "ghp_realvalue0123456789"


def env(**variables):
    return lambda: Environment("e", env=variables)


def headers(url="https://example.com", **given):
    return lambda: mcp.http(url, headers=given)


def test_a_secret_is_named_after_its_key_unless_it_has_a_name():
    shared = secret(hosts="example.com")
    declared = Environment("e", env={"A": shared, "B": shared, "C": secret("D", expose=True)}).env
    assert [value.variable for value in declared.values()] == ["A", "B", "D"]


def test_harmless_names_take_literals():
    variables = {"MAX_TOKENS": "100", "KEYBOARD_LAYOUT": "us", "API_KEY": ""}
    assert Environment("e", env=variables).env == variables


@pytest.mark.parametrize(
    ("declare", "told"),
    [
        (env(API_KEY=VALUE), r"env.API_KEY in .* is a literal string. Pass it with secret\("),
        (env(A=secret()), r"env.A in .* neither hosts nor expose. Add hosts="),
        (env(A=[VALUE]), "must be text or a secret"),
        (env(A=True), "Put quotes around it"),
        (env(A=f"{VALUE}\0"), "must have no NUL"),
        (env(**{"A=B": VALUE}), "must be a variable's name"),
        (env(A={"kind": "secret", "host": "a.com"}), 'in env.A in .* Did you mean "hosts"'),
        (lambda: Environment("e", env=[f"API_KEY={VALUE}"]), "must map each name"),
        (lambda: secret(f"sk-{VALUE}"), "must be a variable's name"),
        (lambda: secret(value=VALUE), "Set the value in the environment"),
        (lambda: secret(hosts=["a.com"], expose=True), "has both hosts and expose"),
        (lambda: secret(hosts=["https://a.com"]), "no scheme or path"),
        (lambda: git("github:a/b", token=VALUE), "must be the name of a variable"),
        (lambda: git(f"https://me:{VALUE}@example.com/a"), "password or token in its URL"),
        (lambda: git(f"https://{VALUE}@example.com/a"), "password or token in its URL"),
        (lambda: plugin.marketplace(f"a@https://{VALUE}@example.com/a"), "token in its URL"),
        (lambda: mcp.stdio("x", env={"TOKEN": VALUE}), "is a literal string"),
        (lambda: mcp.stdio("x", env={"T": secret(expose=True, to="checks")}), "is for checks"),
        (headers(Authorization=f"Bearer {VALUE}"), "headers.Authorization in .* literal string"),
        (headers(**{"X-Api-Key": VALUE}), "is a literal string"),
        (headers(A="a\r\nB: b"), "must be one line"),
        (headers(A=secret()), "with a name"),
        (headers("http://example.com", A=secret("A")), "would send a secret unencrypted"),
        (headers("http://localhost:3000", A="${A}"), "is inside the sandbox"),
        (headers(f"https://me:{VALUE}@example.com"), "no password"),
    ],
)
def test_a_mistake_is_told_without_the_value(declare, told):
    with pytest.raises(ReevalError, match=told) as caught:
        declare()
    assert VALUE not in caught.value.message
