import socket
from pathlib import Path

import pytest

from pytest_reeval import claude_code
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.cloud_check import check_cloud
from pytest_reeval.models.clouds import routes
from pytest_reeval.models.clouds.errors import cloud_error
from pytest_reeval.network import connector

from .routing import route_to
from .stand_ins import API_KEY, STAND_INS

CLAUDE = "anthropic/claude-sonnet-5-6"


@pytest.fixture
def refusal(variables):
    async def refusal(gateway, model=CLAUDE):
        with pytest.raises(ReevalError) as raised:
            await check_cloud(route_to(model, gateway), dict(variables))
        print(raised.value)
        return raised.value

    return refusal


@pytest.mark.parametrize("kind", STAND_INS)
@pytest.mark.parametrize("model", [CLAUDE, "openai/gpt-5.5"])
async def test_a_missing_model_and_missing_access_are_found_for_free(
    signed_in, variables, refusal, kind, model
):
    cloud = signed_in(kind)
    await check_cloud(route_to(model, cloud.config), dict(variables))

    cloud.models = {"another"}
    error = await refusal(cloud.config, model)
    assert error.code is Code.MODEL_NOT_FOUND
    assert f'models: {{"{model.partition("/")[2]}": "..."}}' in error.message

    cloud.has_access = False
    assert (await refusal(cloud.config, model)).code is Code.ACCESS_DENIED
    assert not cloud.model.requests


async def test_a_short_name_is_checked_as_the_model_that_it_means(signed_in, variables):
    cloud = signed_in("azure")
    cloud.models = {"evals"}
    gateway = cloud.config | {"models": {"sonnet": "evals"}}
    (route,) = claude_code("sonnet[1m]", gateway=gateway).routes([])

    await check_cloud(route, variables)

    assert cloud.seen[0].body == {"model": "evals"}


@pytest.mark.parametrize(
    ("kind", "fix"),
    [("bedrock", "aws sso login"), ("vertex", "gcloud auth"), ("azure", "az login")],
)
async def test_no_credentials(start_cloud, refusal, kind, fix):
    error = await refusal(start_cloud(kind).config)

    assert error.code is Code.KEY_REJECTED
    assert fix in error.message


async def test_an_sso_session_that_has_ended(start_cloud, refusal, variables):
    Path(variables["AWS_CONFIG_FILE"]).write_text(
        "[profile evals]\nsso_start_url = https://example.com/start\nsso_region = us-east-1\n"
        "sso_account_id = 123456789012\nsso_role_name = Evals\n"
    )

    error = await refusal(start_cloud("bedrock").config | {"profile": "evals"})

    assert "`aws sso login --profile evals`" in error.message
    assert "SSO" in error.message.partition("Its library said")[2]


async def test_an_expired_session_token_which_only_the_cloud_can_tell(
    start_cloud, refusal, variables
):
    cloud = start_cloud("bedrock")
    access, secret = cloud.new_keys("old-session-token")
    variables |= {
        "AWS_ACCESS_KEY_ID": access,
        "AWS_SECRET_ACCESS_KEY": secret,
        "AWS_SESSION_TOKEN": "old-session-token",
    }

    error = await refusal(cloud.config)

    assert error.code is Code.KEY_REJECTED
    assert error.message.endswith("HTTP 403: The security token included in the request is expired")


async def test_a_rejected_api_key_is_named(start_cloud, refusal, variables):
    variables["AZURE_API_KEY"] = "not-the-right-one"

    error = await refusal(start_cloud("azure").config)

    assert error.code is Code.KEY_REJECTED
    assert error.message.startswith("Azure rejected AZURE_API_KEY")


async def test_an_extra_is_needed_only_without_an_api_key(
    start_cloud, refusal, variables, monkeypatch
):
    monkeypatch.setattr(routes, "find_spec", lambda name: None)
    cloud = start_cloud("bedrock")

    error = await refusal(cloud.config)
    await check_cloud(route_to(CLAUDE, cloud.config), {"AWS_BEARER_TOKEN_BEDROCK": API_KEY})

    assert error.code is Code.EXTRA_MISSING
    assert 'pytest-reeval[bedrock]. Run: pip install "botocore[crt]>=1.41"' in error.message


async def test_a_resource_that_does_not_exist(refusal, variables, monkeypatch):
    async def resolve(host):
        raise socket.gaierror

    monkeypatch.setattr(connector, "resolve", resolve)
    gateway = {"kind": "azure", "resource": "mistyped", "headers": {"api-key": API_KEY}}
    variables |= {"NO_PROXY": "*", "no_proxy": "*"}

    error = await refusal(gateway)

    assert error.message.startswith("cannot reach mistyped.services.ai.azure.com: the name does")


async def test_a_busy_cloud_is_left_to_the_attempts(signed_in, variables):
    cloud = signed_in("azure")
    cloud._serve = lambda request: cloud.error(429, "Rate limit is exceeded.")

    await check_cloud(route_to(CLAUDE, cloud.config), variables)

    assert len(cloud.seen) == 1


@pytest.mark.parametrize(
    ("status", "said", "code"),
    [
        (
            400,
            "Invocation of model ID x with on-demand throughput isn\u2019t supported.",
            "MODEL_NOT_FOUND",
        ),
        (400, "Publisher Model `x` is not servable in region us-central1.", "MODEL_NOT_FOUND"),
        (404, "Model use case details have not been submitted for this account.", "ACCESS_DENIED"),
        (403, "You don't have access to the model with the specified model ID.", "ACCESS_DENIED"),
        (403, "User: BedrockAPIKey-a is not authorized to perform: bedrock:X", "ACCESS_DENIED"),
        (403, "Signature expired: 20270101T000000Z is now earlier than", "KEY_REJECTED"),
        (403, "Key based authentication is disabled for this resource.", "KEY_REJECTED"),
        (400, "Tenant provided in token does not match resource token", "KEY_REJECTED"),
        (403, "This API method requires billing to be enabled.", "OUT_OF_CREDIT"),
        (404, "Item with id 'rs_1' not found.", None),
        (400, "The response was filtered due to the content management policy.", None),
    ],
)
def test_each_clouds_wording(status, said, code):
    error = cloud_error(route_to(CLAUDE, {"kind": "bedrock", "region": "us-east-1"}), status, said)

    assert (error and error.code.name) == code
