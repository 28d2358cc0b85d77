import pytest

from pytest_reeval import azure, bedrock, claude_code, direct, gemini, vertex
from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.usage import Usage
from pytest_reeval.models.clouds.routes import adapter_for, with_address
from pytest_reeval.models.prices import cost
from pytest_reeval.spec.models import Price

from .routing import route_to

CLAUDE, HAIKU, GPT = "anthropic/claude-sonnet-5-6", "anthropic/claude-haiku-4-5", "openai/gpt-5.5"
ARN = "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc"
US = bedrock(region="us-east-1")


@pytest.mark.parametrize(
    ("gateway", "model", "id"),
    [
        (US, HAIKU, "us.anthropic.claude-haiku-4-5-20251001-v1:0"),
        (US, "anthropic/claude-opus-4-6", "us.anthropic.claude-opus-4-6-v1"),
        (US, "anthropic/jp.anthropic.claude-opus-5", "jp.anthropic.claude-opus-5"),
        (US, GPT, "openai.gpt-5.5"),
        (bedrock(region="eu-west-1"), CLAUDE, "eu.anthropic.claude-sonnet-5-6"),
        (bedrock(region="us-gov-west-1"), CLAUDE, "us-gov.anthropic.claude-sonnet-5-6"),
        (bedrock(region="sa-east-1"), CLAUDE, "global.anthropic.claude-sonnet-5-6"),
        (bedrock(models={CLAUDE: ARN}), CLAUDE, ARN),
        (bedrock(models={"coder": "qwen.qwen3-coder"}), "qwen/coder", "qwen.qwen3-coder"),
        (vertex(project="p"), HAIKU, "claude-haiku-4-5@20251001"),
        (vertex(project="p"), f"{HAIKU}-20251001", "claude-haiku-4-5@20251001"),
        (azure(models={"haiku": "small"}), HAIKU, "small"),
    ],
)
def test_model_ids(gateway, model, id):
    route = route_to(model, gateway)

    assert adapter_for(route.cloud).model_id(route.model) == id


@pytest.mark.parametrize(
    ("gateway", "model", "url"),
    [
        (US, CLAUDE, "bedrock-runtime.us-east-1.amazonaws.com"),
        (US, GPT, "bedrock-mantle.us-east-1.api.aws"),
        (bedrock(profile="p"), CLAUDE, "bedrock-runtime.eu-west-1.amazonaws.com"),
        (vertex(project="p"), CLAUDE, "aiplatform.googleapis.com"),
        (vertex(region="eu"), CLAUDE, "aiplatform.eu.rep.googleapis.com"),
        (vertex(region="us-east5"), CLAUDE, "us-east5-aiplatform.googleapis.com"),
        (azure(resource="acme"), CLAUDE, "acme.services.ai.azure.com"),
        (azure(resource="acme"), GPT, "acme.openai.azure.com"),
        (azure(models={"a": "b"}), GPT, "shell.example.com"),
        (azure(base_url="https://a.example.com/x/anthropic/"), CLAUDE, "a.example.com/x"),
        (azure(base_url="https://a.example.com/openai/v1/"), GPT, "a.example.com"),
        (
            azure(base_url="https://a.example.com/openai/responses?api-version=2025-04-01"),
            GPT,
            "a.example.com",
        ),
    ],
)
def test_addresses(gateway, model, url):
    variables = {
        "AWS_REGION": "eu-west-1",
        "GOOGLE_CLOUD_PROJECT": "shell",
        "AZURE_OPENAI_ENDPOINT": "https://shell.example.com/",
    }

    assert with_address(route_to(model, gateway), variables).url("") == f"https://{url}"


@pytest.mark.parametrize(
    ("gateway", "variables", "said"),
    [
        (bedrock(profile="p"), {}, "bedrock() has no region. Give it region, or set AWS_REGION."),
        (bedrock(profile="p"), {"AWS_REGION": "example.com/"}, "must be an AWS region"),
        (vertex(region="us"), {}, "vertex() has no project"),
        (azure(models={"a": "b"}), {}, "azure() has no resource"),
    ],
)
def test_an_option_that_is_set_nowhere(gateway, variables, said, tmp_path):
    with pytest.raises(ReevalError) as raised:
        with_address(route_to(CLAUDE, gateway), variables)

    assert said in raised.value.message


@pytest.mark.parametrize(
    ("cloud", "settings"),
    [
        (bedrock, {"region": "US East"}),
        (vertex, {"project": "a/../b"}),
        (vertex, {"region": "example.com#"}),
        (azure, {"resource": "https://acme.openai.azure.com"}),
        (azure, {"models": {"gpt-5.5": ""}}),
    ],
)
def test_bad_options(cloud, settings):
    with pytest.raises(ReevalError, match=rf"{next(iter(settings))}.* must be"):
        cloud(**settings)


def test_a_model_that_a_cloud_does_not_offer_goes_to_the_next_gateway_or_is_refused():
    harness = gemini("gemini-3.8-flash")

    assert harness.routes([US, direct()])[0].gateway == "direct"
    with pytest.raises(ReevalError, match=r'bedrock\(\) cannot serve "google/gemini') as raised:
        harness.routes([US])
    assert raised.value.code is Code.UNSUPPORTED


@pytest.mark.parametrize(
    ("gateway", "factor"),
    [
        (US, 1.1),
        (bedrock(region="us-east-1", models={"sonnet": ARN}), 1.1),
        (bedrock(region="us-east-1", models={"sonnet": "global.anthropic.claude-sonnet-5-6"}), 1),
        (vertex(project="p"), 1),
        (vertex(project="p", region="us"), 1.1),
        (azure(resource="a", models={"sonnet": "claude-opus-5-6"}), 1),
    ],
)
@pytest.mark.parametrize("name", ["claude-sonnet-5-6", "sonnet"])
def test_a_regional_endpoint_costs_a_tenth_more(gateway, factor, name):
    def price(gateway, served):
        (route,) = claude_code(name).routes([gateway])
        return cost(with_address(route, {}), Usage(input=1000, output=100), {}, served=served)

    for served in (None, "claude-sonnet-5-6"):
        assert price(gateway, served) == pytest.approx(factor * price(direct(), served))


def test_a_stated_price_wins():
    prices = {CLAUDE: Price(input=1, output=0)}

    assert cost(route_to(CLAUDE, US), Usage(input=10**6), prices) == 1
