"""The model gateways that are clouds: Amazon Bedrock, Google's Vertex AI and Azure."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import Field

from pytest_reeval.spec.declared import must
from pytest_reeval.spec.gateways import CloudGateway, KeyOption
from pytest_reeval.spec.values import Url


def _matching(pattern: str) -> object:
    return Field(strict=True, pattern=f"^{pattern}$")


_ModelName = Annotated[str, _matching(r"\w\S*"), must("be a model's name or id, with no spaces")]
_AwsRegion = Annotated[
    str, _matching(r"[a-z]+(-[a-z]+)+-[0-9]+"), must('be an AWS region, such as "us-east-1"')
]
_Profile = Annotated[str, _matching(r"[^\x00-\x1f]+"), must("be the name of an AWS profile")]
_Project = Annotated[
    str, _matching(r"[a-z0-9][a-z0-9.:-]*"), must('be a project\'s id, such as "acme-evals"')
]
_GoogleRegion = Annotated[
    str, _matching(r"[a-z]+(-[a-z]+[0-9]+)?"), must('be a region, such as "global" or "us-east5"')
]
_Resource = Annotated[
    str,
    _matching(r"[A-Za-z0-9][A-Za-z0-9-]*"),
    must('be the name alone, such as "acme" for acme.openai.azure.com. A URL goes in base_url'),
]


class Cloud(CloudGateway):
    """The options that every cloud has.

    Args:
        base_url: The address to use in place of the cloud's own, such as a private endpoint.
        models: The cloud's id for each model whose id is not the usual one, by the model's name.
            An id may be a deployment, an inference profile or an ARN.
        key: The variable that holds an API key, to use in place of the cloud's credentials.
    """

    base_url: Url | None = None
    models: dict[_ModelName, _ModelName] = {}  # noqa: RUF012
    key: KeyOption = None


class Bedrock(Cloud):
    """Reach Anthropic's and OpenAI's models through Amazon Bedrock, with your AWS credentials.

    It needs the extra `bedrock`, unless an API key is in `AWS_BEARER_TOKEN_BEDROCK`.

    Args:
        region: The AWS region. The default is `AWS_REGION`, or else the profile's region.
        profile: The AWS profile to use. The default is AWS's standard chain of credentials.

    Example:
        ```python
        from pytest_reeval import bedrock, claude_code

        harness = claude_code("claude-sonnet-5-6", gateway=bedrock(region="us-east-1"))
        ```
    """

    kind: Literal["bedrock"] = "bedrock"
    region: _AwsRegion | None = None
    profile: _Profile | None = None


class Vertex(Cloud):
    """Reach Anthropic's, Google's and OpenAI's models through Vertex AI on Google Cloud.

    It uses Google's Application Default Credentials, and needs the extra `vertex`.

    Args:
        project: The project's id. The default is `GOOGLE_CLOUD_PROJECT`.
        region: The region. The default is `GOOGLE_CLOUD_LOCATION`, or else "global".

    Example:
        ```python
        from pytest_reeval import claude_code, vertex

        harness = claude_code("claude-sonnet-5-6", gateway=vertex(project="acme-evals"))
        ```
    """

    kind: Literal["vertex"] = "vertex"
    project: _Project | None = None
    region: _GoogleRegion | None = None


class Azure(Cloud):
    """Reach Anthropic's and OpenAI's models through Microsoft Foundry or Azure OpenAI.

    It signs in with Microsoft Entra ID, which needs the extra `azure`, unless an API key is in
    `AZURE_API_KEY`.

    Args:
        resource: The resource's name, which is the first part of its host name.

    Example:
        ```python
        from pytest_reeval import azure, codex

        gateway = azure(resource="acme", models={"gpt-5.5": "evals-deployment"})
        harness = codex("gpt-5.5", gateway=gateway)
        ```
    """

    kind: Literal["azure"] = "azure"
    resource: _Resource | None = None
