"""Each vendor's own SDK works with its stand-in, so that it and we cannot be wrong together."""

import anthropic
import openai
import pytest
from azure.identity import DefaultAzureCredential, get_bearer_token_provider
from google import genai
from openai.providers import bedrock, vertex

from .stand_ins import API_KEY, event_stream, exception_message

HELLO = {"max_tokens": 10, "messages": [{"role": "user", "content": "Hello"}]}


@pytest.fixture
def cloud_in_environ(start_cloud, monkeypatch, tmp_path):
    def start(kind):
        cloud = start_cloud(kind)
        for name, value in cloud.variables(tmp_path).items():
            monkeypatch.setenv(name, value)
        return cloud

    return start


def aws_keys(cloud):
    access, secret = cloud.new_keys()
    return {"aws_access_key": access, "aws_secret_key": secret, "aws_region": cloud.region}


def check_messages(client, model):
    with client, client.messages.stream(model=model, **HELLO) as stream:
        assert stream.get_final_text() == "Scripted."
        assert client.messages.create(model=model, **HELLO).usage.output_tokens == 20


def check_responses(client, model):
    with client, client.responses.stream(model=model, input="Hello") as stream:
        assert stream.get_final_response().output_text == "Scripted."


@pytest.mark.parametrize(
    "model",
    [
        "us.anthropic.claude-haiku-4-5-20251001-v1:0",
        "arn:aws:bedrock:us-east-1:123456789012:application-inference-profile/abc",
    ],
)
def test_invoke_model(start_cloud, model):
    cloud = start_cloud("bedrock")

    check_messages(anthropic.AnthropicBedrock(base_url=cloud.url, **aws_keys(cloud)), model)


def test_bedrock_counts_tokens_and_fails_inside_a_stream(start_cloud):
    cloud = start_cloud("bedrock")
    with anthropic.AnthropicBedrock(base_url=cloud.url, **aws_keys(cloud)) as client:
        counted = client.messages.count_tokens(model="anthropic.x", messages=HELLO["messages"])
        cloud.refusals = [lambda _: event_stream(exception_message("throttlingException", "Wait"))]

        assert counted.input_tokens == 100
        with pytest.raises(anthropic.APIError, match=r"Wait.*throttlingException"):
            list(client.messages.create(model="us.anthropic.x", stream=True, **HELLO))


@pytest.mark.parametrize("wrong", [{"aws_secret_key": "another"}, {"aws_region": "eu-west-1"}])
def test_bedrock_refuses_a_wrong_signature(start_cloud, wrong):
    cloud = start_cloud("bedrock")
    client = anthropic.AnthropicBedrock(base_url=cloud.url, **aws_keys(cloud) | wrong)

    with client, pytest.raises(anthropic.PermissionDeniedError, match="signature we calculated"):
        client.messages.create(model="us.anthropic.x", **HELLO)


@pytest.mark.parametrize("has_api_key", [False, True])
def test_mantle(cloud_in_environ, has_api_key):
    cloud = cloud_in_environ("bedrock")
    key = {"api_key": API_KEY} if has_api_key else {}
    claude = anthropic.AnthropicBedrockMantle(
        base_url=f"{cloud.url}/anthropic", **(key or aws_keys(cloud))
    )
    provider = bedrock(base_url=f"{cloud.url}/openai/v1", region=cloud.region, **key)

    check_messages(claude, "anthropic.claude-sonnet-5-6")
    check_responses(openai.OpenAI(provider=provider), "openai.gpt-5.5")
    assert bool(cloud.issued) != has_api_key


def test_vertex(cloud_in_environ):
    cloud = cloud_in_environ("vertex")
    place = f"{cloud.url}/v1/projects/{cloud.project}/locations/global"
    claude = anthropic.AnthropicVertex(
        base_url=f"{cloud.url}/v1", project_id=cloud.project, region="global"
    )
    gemini = genai.Client(
        vertexai=True,
        project=cloud.project,
        location="global",
        http_options={"base_url": cloud.url},
    )

    check_messages(claude, "claude-haiku-4-5@20251001")
    provider = vertex(base_url=f"{place}/publishers/openai/v1")
    check_responses(openai.OpenAI(provider=provider), "gpt-5.5")
    chunks = gemini.models.generate_content_stream(model="gemini-3.8-flash", contents="Hello")
    assert "".join(chunk.text or "" for chunk in chunks) == "Scripted."


@pytest.mark.parametrize("has_api_key", [False, True])
def test_azure(cloud_in_environ, has_api_key):
    cloud = cloud_in_environ("azure")
    token = get_bearer_token_provider(DefaultAzureCredential(), "https://ai.azure.com/.default")
    login = {"api_key": API_KEY} if has_api_key else {"azure_ad_token_provider": token}
    claude = anthropic.AnthropicFoundry(base_url=f"{cloud.url}/anthropic", **login)
    gpt = openai.AzureOpenAI(base_url=f"{cloud.url}/openai/v1", api_version="preview", **login)

    check_messages(claude, "claude-sonnet-5-6")
    check_responses(gpt, "gpt-5.5")
    assert bool(cloud.issued) != has_api_key
