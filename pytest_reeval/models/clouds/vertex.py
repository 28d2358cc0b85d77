"""Vertex AI on Google Cloud, where a request's path names the project, the region and the model."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import ClassVar
from urllib.parse import quote

from pytest_reeval.models.clouds.base import SNAPSHOTS, CloudAdapter, CloudRequest, bearer
from pytest_reeval.models.clouds.betas import beta_header, with_known_betas
from pytest_reeval.models.clouds.credentials import Credentials
from pytest_reeval.models.loose_json import Json, merged
from pytest_reeval.network.peers import Headers
from pytest_reeval.spec.clouds import Vertex
from pytest_reeval.spec.models import Api, Route

REGIONAL_FACTOR = 1.1
"""From Claude 4.5 on, every endpoint but the global one costs this many times as much."""

_HAS_ONE_PRICE = re.compile(r"claude-(3|\w+-4(-[01])?($|[-@]\d{8}))")


class VertexAdapter(CloudAdapter[Vertex]):
    title = "Vertex AI"
    price_list = "google"
    requirement = "google-auth[requests]>=2.35"
    libraries = ("google.auth", "requests")
    apis: ClassVar[Mapping[str, Api]] = {**CloudAdapter.apis, "google": "google"}
    api_paths = r"/v1(beta1)?"
    model_fix = "Enable it in Model Garden, check the project and the region, or put its id"
    access_fix = (
        "Enable the Vertex AI API and the model in the project, and grant roles/aiplatform.user"
    )

    @property
    def place(self) -> str:
        return f"in {self.gateway.project} at {self.gateway.region}"

    @property
    def sign_in(self) -> str:
        return (
            "Sign in with `gcloud auth application-default login`, or set "
            "GOOGLE_APPLICATION_CREDENTIALS"
        )

    def key_variables(self, api: Api) -> tuple[str, ...]:
        return ("GOOGLE_CLOUD_API_KEY",) if api == "google" else ()

    def chain_arguments(self, api: Api) -> tuple[str, ...]:
        return ()

    def with_defaults(self, variables: Mapping[str, str]) -> Vertex:
        project = self._with(
            "project", variables, "ANTHROPIC_VERTEX_PROJECT_ID", "GOOGLE_CLOUD_PROJECT"
        ).project
        if not project:
            raise self._missing("project", "GOOGLE_CLOUD_PROJECT")
        region = self._with("region", variables, "CLOUD_ML_REGION", "GOOGLE_CLOUD_LOCATION").region
        return self.gateway.model_copy(update={"project": project, "region": region or "global"})

    def usual_id(self, model: str) -> str:
        if model in SNAPSHOTS:
            return f"{model}@{SNAPSHOTS[model]}"
        return re.sub(r"^(claude-.+)-(\d{8})$", r"\1@\2", model)

    def price_factor(self, model: str) -> float:
        is_regional = self.gateway.region not in (None, "global")
        has_premium = model.startswith("claude-") and not _HAS_ONE_PRICE.match(model)
        return REGIONAL_FACTOR if is_regional and has_premium else 1

    def own_url(self, route: Route) -> str:
        region = self.gateway.region
        if region in ("us", "eu"):
            return f"https://aiplatform.{region}.rep.googleapis.com"
        return f"https://{'' if region == 'global' else f'{region}-'}aiplatform.googleapis.com"

    def adapt(self, route: Route, path: str, headers: Headers, body: Json) -> CloudRequest:
        place = f"projects/{self.gateway.project}/locations/{self.gateway.region}"
        model = self.model_id(route.model)
        in_path = quote(model, safe="@")
        if route.api == "google":
            action = path.rpartition(":")[2]
            path = f"/v1beta1/{place}/publishers/google/models/{in_path}:{action}"
            return CloudRequest(path, headers, body)
        if route.api == "openai":
            is_chat = path.endswith("/chat/completions")
            rest = "/endpoints/openapi/chat/completions" if is_chat else f"/publishers/openai{path}"
            return CloudRequest(f"/v1/{place}{rest}", headers, body | {"model": model})
        headers, body, betas = with_known_betas(headers, body, ["claude-code", "web-search"])
        headers += beta_header(betas)
        body = merged(body, {"anthropic_version": "vertex-2023-10-16", "model": None})
        action = "streamRawPredict" if body.get("stream") else "rawPredict"
        if path.endswith("/count_tokens"):
            in_path, body = "count-tokens", body | {"model": model}
        path = f"/v1/{place}/publishers/anthropic/models/{in_path}:{action}"
        return CloudRequest(path, headers, body)

    def key_header(self, route: Route, key: str) -> tuple[bytes, bytes]:
        return b"x-goog-api-key", key.encode()

    async def authorize(
        self, route: Route, target: str, headers: Headers, body: bytes, credentials: Credentials
    ) -> Headers:
        quota = [(b"x-goog-user-project", credentials.quota_project.encode())]
        return [bearer(credentials.token), *(quota if credentials.quota_project else [])]
