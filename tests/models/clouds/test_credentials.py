import asyncio
import json
import shlex
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.clouds import credentials
from pytest_reeval.models.clouds.credentials import without_secrets

from ...seeded import seeded
from .stand_ins import API_KEY, STAND_INS


@pytest.fixture
def pass_time(monkeypatch):
    """`pass_time(seconds)` moves the clock by which credentials are renewed."""

    def pass_time(seconds):
        monkeypatch.setattr(
            credentials, "time", SimpleNamespace(time=lambda: time.time() + seconds)
        )

    return pass_time


def profile_that_runs(variables, code):
    command = shlex.join([sys.executable, "-c", code])
    Path(variables["AWS_CONFIG_FILE"]).write_text(f"[default]\ncredential_process = {command}\n")


@pytest.mark.parametrize("kind", STAND_INS)
async def test_requests_share_credentials_until_they_near_their_end(
    signed_in, ask, pass_time, kind
):
    cloud = signed_in(kind)

    await asyncio.gather(*(ask(cloud) for _ in range(4)))
    pass_time(3000)
    await ask(cloud)
    assert len(cloud.issued) == 1

    pass_time(3400)
    cloud.revoke()
    await ask(cloud)
    assert (len(cloud.issued), len(cloud.seen)) == (2, 6)


@pytest.mark.parametrize("kind", STAND_INS)
async def test_rejected_credentials_are_renewed(signed_in, ask, kind):
    cloud = signed_in(kind)
    await ask(cloud)
    cloud.revoke()

    assert (await ask(cloud)).score == 1
    assert (len(cloud.issued), len(cloud.seen)) == (2, 3)


async def test_old_credentials_serve_through_an_outage_until_they_expire(signed_in, ask, pass_time):
    cloud = signed_in("vertex")
    await ask(cloud)
    cloud.is_issuing = False

    pass_time(3400)
    assert (await ask(cloud)).score == 1

    pass_time(3700)
    with pytest.raises(ReevalError, match=r"gcloud auth.*invalid_grant") as raised:
        await ask(cloud)
    assert raised.value.code is Code.KEY_REJECTED


async def test_a_profile_wins_over_an_api_key(start_cloud, ask, variables):
    cloud = start_cloud("bedrock")
    access, secret = cloud.new_keys()
    variables["AWS_BEARER_TOKEN_BEDROCK"] = API_KEY
    Path(variables["AWS_CONFIG_FILE"]).write_text("[profile evals]\r\nregion = us-east-1\r\n")
    Path(variables["AWS_SHARED_CREDENTIALS_FILE"]).write_text(
        f"[evals]\naws_access_key_id = {access}\naws_secret_access_key = {secret}\n"
    )

    await ask(cloud, profile="evals", region=None)

    assert access in cloud.seen[0].headers["authorization"]


async def test_a_chain_that_hangs_is_ended_and_blocks_nothing(
    start_cloud, ask, variables, monkeypatch
):
    monkeypatch.setattr(credentials, "TIMEOUT_SECONDS", 1)
    profile_that_runs(variables, "import time; time.sleep(600)")
    asking, turns = asyncio.ensure_future(ask(start_cloud("bedrock"))), 0

    while not asking.done():
        await asyncio.sleep(0.01)
        turns += 1

    assert "there was no answer in 1" in str(asking.exception())
    assert turns > 10


async def test_a_secret_in_a_librarys_error_is_not_shown(start_cloud, ask, variables):
    profile_that_runs(variables, f"exit('the vault refused {API_KEY}')")

    with pytest.raises(ReevalError, match=r"the vault refused \[REDACTED\]"):
        await ask(start_cloud("bedrock"))


async def test_credentials_with_a_line_break_are_refused(start_cloud, ask, variables):
    found = {"Version": 1, "AccessKeyId": "a", "SecretAccessKey": "b", "SessionToken": "c\r\nd: e"}
    profile_that_runs(variables, f"print({json.dumps(found)!r})")

    with pytest.raises(ReevalError, match="whitespace or an odd character"):
        await ask(start_cloud("bedrock"))


@seeded()
@given(st.randoms(use_true_random=True), st.integers(32, 200))
def test_random_tokens_are_masked(random, length):
    letters = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789+/_-"
    token = "".join(random.choices(letters, k=length))

    assert without_secrets(f"bad token '{token}'", {}) == "bad token '[REDACTED]'"


@pytest.mark.parametrize(
    "said",
    [
        "DefaultAzureCredential failed with AADSTS7000215",
        "See https://cloud.google.com/docs/authentication/external/set-up-adc for more.",
        "File /home/a/key-1x9Qz3.json was not found.",
    ],
)
def test_words_and_paths_are_kept(said):
    variables = {"GOOGLE_APPLICATION_CREDENTIALS": "/home/a/key-1x9Qz3.json"}

    assert without_secrets(said, variables) == said


async def test_azures_reason_is_not_lost_among_its_unused_sources(
    start_cloud, ask, variables, tmp_path
):
    (tmp_path / "az").write_text("#!/bin/sh\necho 'AADSTS700082: It has expired.' >&2\nexit 1\n")
    (tmp_path / "az").chmod(0o755)
    variables |= {"AZURE_TOKEN_CREDENTIALS": "dev", "PATH": str(tmp_path)}

    with pytest.raises(ReevalError, match=r"credentials\. AzureCliCredential: AADSTS700082"):
        await ask(start_cloud("azure"))
