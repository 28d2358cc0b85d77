"""Microsoft Foundry and Azure OpenAI, which take ordinary requests that name a deployment."""

from __future__ import annotations

import re
from collections.abc import Mapping

from pytest_reeval.models.clouds.base import CloudAdapter, CloudRequest
from pytest_reeval.models.loose_json import Json
from pytest_reeval.network.peers import Headers
from pytest_reeval.spec.clouds import Azure
from pytest_reeval.spec.models import Api, Route


class AzureAdapter(CloudAdapter[Azure]):
    title = "Azure"
    price_list = "azure"
    requirement = "azure-identity>=1.19"
    libraries = ("azure.identity",)
    api_paths = r"/(anthropic|openai)(/v1(/[\w/]+)?|/deployments/.*|/responses)?|/api/projects/.*"
    model_fix = "Deploy it there, or put the name of its deployment"
    access_fix = 'Give your identity the role "Cognitive Services User" on the resource'

    @property
    def place(self) -> str:
        return f"in {self.gateway.resource or 'that resource'}"

    @property
    def sign_in(self) -> str:
        return "Sign in with `az login`, or set up other Microsoft Entra ID credentials"

    def key_variables(self, api: Api) -> tuple[str, ...]:
        own = "ANTHROPIC_FOUNDRY_API_KEY" if api == "anthropic" else "AZURE_OPENAI_API_KEY"
        return own, "AZURE_API_KEY"

    def chain_arguments(self, api: Api) -> tuple[str, ...]:
        audience = "ai.azure.com" if api == "anthropic" else "cognitiveservices.azure.com"
        return (f"https://{audience}/.default",)

    def with_defaults(self, variables: Mapping[str, str]) -> Azure:
        if self.gateway.resource or self.gateway.base_url:
            return self.gateway
        gateway = self._with("resource", variables, "ANTHROPIC_FOUNDRY_RESOURCE")
        if not gateway.resource:
            gateway = self._with("base_url", variables, "AZURE_OPENAI_ENDPOINT")
        if not (gateway.resource or gateway.base_url):
            raise self._missing("resource", "AZURE_OPENAI_ENDPOINT")
        return gateway

    def own_url(self, route: Route) -> str:
        service = "services.ai" if route.api == "anthropic" else "openai"
        return f"https://{self.gateway.resource}.{service}.azure.com"

    def query(self) -> str:
        # The portal's URLs have a dated version, which the paths under /v1 refuse.
        return re.sub(r"(^|&)api-version=\d[^&]*", "", super().query()).lstrip("&")

    def adapt(self, route: Route, path: str, headers: Headers, body: Json) -> CloudRequest:
        body = body | {"model": self.model_id(route.model)}
        return CloudRequest(f"/{route.api}{path}", headers, body)

    def key_header(self, route: Route, key: str) -> tuple[bytes, bytes]:
        return b"x-api-key" if route.api == "anthropic" else b"api-key", key.encode()
