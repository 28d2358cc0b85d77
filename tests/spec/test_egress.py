from pathlib import Path

import pytest

from pytest_reeval.common.errors import ReevalError
from pytest_reeval.spec.declared import Declared, Origin
from pytest_reeval.spec.egress import Egress


class Options(Declared):
    egress: Egress


def read(policy):
    return Options.from_data({"egress": policy}, Origin("reeval.yaml", Path())).egress


@pytest.mark.parametrize("policy", ["proxy", "deny-all", "allow-all", {"allow": ["a.example"]}])
def test_a_policy_survives_being_written_as_data(policy):
    assert read(read(policy).model_dump(mode="json")) == read(policy)


@pytest.mark.parametrize(
    ("policy", "host", "port", "permitted"),
    [
        ("proxy", "example.com", 443, True),
        ("allow-all", "example.com", 22, True),
        ("deny-all", "example.com", 443, False),
        ({"allow": []}, "example.com", 443, False),
        ({"allow": ["Example.COM."]}, "example.com", 8443, True),
        ({"allow": ["example.com"]}, "api.example.com", 443, False),
        ({"allow": ["*.example.com"]}, "a.b.example.com", 443, True),
        ({"allow": ["*.example.com"]}, "example.com", 443, False),
        ({"allow": ["*.example.com"]}, "notexample.com", 443, False),
        ({"allow": ["10.1.2.3"]}, "10.1.2.3", 80, True),
        ("proxy", "host.reeval.internal", 8080, False),
        ("allow-all", "host.reeval.internal", 8080, False),
        ({"allow": ["*.reeval.internal"]}, "host.reeval.internal", 8080, False),
        ({"allow": ["host.reeval.internal:8080"]}, "host.reeval.internal", 8080, True),
        ({"allow": ["host.reeval.internal:8080"]}, "host.reeval.internal", 8081, False),
    ],
)
def test_permits(policy, host, port, permitted):
    assert read(policy).permits(host, port) is permitted


@pytest.mark.parametrize(
    ("entry", "problem"),
    [
        ("https://example.com", "no scheme or path"),
        ("example.com/api", "no scheme or path"),
        ("example.com:443", "must have no port"),
        ("*.com", "is too wide"),
        ("*", "is too wide"),
        ("api.*.com", "must be an ASCII host name"),
        ("*.10.0.0.1", "must be an ASCII host name"),
        ("bücher.example", "must be an ASCII host name"),
        ("0x7f.1", "must be an ASCII host name"),
        ("", "must be an ASCII host name"),
        (7, "must be a host name"),
        ("host.reeval.internal", "needs a port"),
        ("host.reeval.internal:70000", "needs a port"),
        ("localhost:3000", 'write "host.reeval.internal:3000"'),
        ("127.0.0.1", 'write "host.reeval.internal:PORT"'),
    ],
)
def test_a_bad_entry_is_named_with_its_fix(entry, problem):
    with pytest.raises(ReevalError, match=r"^egress\.allow\[1\] in reeval.yaml") as caught:
        read({"allow": ["example.com", entry]})
    assert problem in caught.value.message


@pytest.mark.parametrize(
    "policy", ["none", "allow", True, ["a.example"], {"mode": "proxy", "allow": ["a.example"]}]
)
def test_a_bad_policy_lists_the_good_ones(policy):
    with pytest.raises(ReevalError, match='must be "proxy", "deny-all", "allow-all" or'):
        read(policy)


def test_an_unknown_key_gets_a_suggestion():
    with pytest.raises(ReevalError, match='Did you mean "allow"'):
        read({"allowed": ["a.example"]})
