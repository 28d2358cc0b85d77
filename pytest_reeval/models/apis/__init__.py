"""The wire format of each provider's API, one module each."""

from pytest_reeval.models.apis.anthropic import AnthropicFormat
from pytest_reeval.models.apis.base import ApiFormat
from pytest_reeval.models.apis.google import GoogleFormat
from pytest_reeval.models.apis.openai import OpenAiFormat
from pytest_reeval.models.apis.typesafe import TypeSafeFormat
from pytest_reeval.spec.models import Api

FORMATS: dict[Api, ApiFormat] = {
    "anthropic": AnthropicFormat(),
    "openai": OpenAiFormat(),
    "google": GoogleFormat(),
    "typesafe": TypeSafeFormat(),
}
