"""Amazon Bedrock.

It has two endpoints, and a model's id says which of them serves it. `bedrock-mantle` takes plain
ids, such as `openai.gpt-5.5`, in each API's ordinary format. `bedrock-runtime` takes inference
profiles, ARNs and ids with a version, and serves Claude through InvokeModel.
"""

from __future__ import annotations

import asyncio
import base64
import configparser
import functools
import re
from collections.abc import AsyncIterator, Mapping
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import quote

from pytest_reeval.models.clouds.base import SNAPSHOTS, CloudAdapter, CloudRequest, bearer, encode
from pytest_reeval.models.clouds.betas import beta_header, with_known_betas
from pytest_reeval.models.clouds.credentials import Credentials
from pytest_reeval.models.clouds.event_stream import anthropic_error, as_server_sent_events
from pytest_reeval.models.loose_json import Json, count, dig, load, merged
from pytest_reeval.network.connector import ServerAddress
from pytest_reeval.network.peers import Headers, without
from pytest_reeval.spec.clouds import Bedrock
from pytest_reeval.spec.models import Api, Route

MAX_ERROR_BYTES = 2**20

_PROFILE_PREFIXES = {"us-gov-": "us-gov", "us-": "us", "eu-": "eu", "ap-": "apac"}
"""The inference profiles that keep requests in a region's part of the world."""

_PROFILE = re.compile(r"(global|us|us-gov|eu|apac|jp|au|ca|in)\.")
_HAS_A_VERSION = re.compile(r"^arn:|-v\d+$|:\d+$")


class BedrockAdapter(CloudAdapter[Bedrock]):
    title = "Bedrock"
    price_list = "aws"
    requirement = "botocore[crt]>=1.41"
    libraries = ("botocore",)
    api_paths = r"(/anthropic|/openai)?/v1|/anthropic"
    model_fix = "Check the region, or put an id from `aws bedrock list-inference-profiles`"
    access_fix = (
        "Enable the model in the Bedrock console, and allow bedrock:InvokeModel* (for "
        "bedrock-mantle, bedrock-mantle:CreateInference)"
    )

    @property
    def place(self) -> str:
        return f"in {self.gateway.region}"

    @property
    def sign_in(self) -> str:
        profile = f" --profile {self.gateway.profile}" if self.gateway.profile else ""
        return f"Sign in with `aws sso login{profile}`, or set up other AWS credentials"

    def key_variables(self, api: Api) -> tuple[str, ...]:
        return () if self.gateway.profile else ("AWS_BEARER_TOKEN_BEDROCK",)

    def chain_arguments(self, api: Api) -> tuple[str, ...]:
        return (self.gateway.profile,) if self.gateway.profile else ()

    def with_defaults(self, variables: Mapping[str, str]) -> Bedrock:
        gateway = self._with("region", variables, "AWS_REGION", "AWS_DEFAULT_REGION")
        if not gateway.region:
            path = variables.get("AWS_CONFIG_FILE", "~/.aws/config")
            region = _region_in(path, gateway.profile or variables.get("AWS_PROFILE", "default"))
            gateway = self._with("region", {path: region}, path)
        if not gateway.region:
            raise self._missing("region", "AWS_REGION")
        return gateway

    def usual_id(self, model: str) -> str:
        if not model.startswith("claude-"):
            return f"openai.{model}" if re.match(r"gpt-|o\d", model) else model
        if "bedrock-mantle" in (self.gateway.base_url or ""):
            return f"anthropic.{model}"
        if model in SNAPSHOTS:
            model = f"{model}-{SNAPSHOTS[model]}"
        version = "-v1:0" if re.search(r"-\d{8}$", model) else "-v1" * (model == "claude-opus-4-6")
        region = self.gateway.region or ""
        prefixes = (name for start, name in _PROFILE_PREFIXES.items() if region.startswith(start))
        return f"{next(prefixes, 'global')}.anthropic.{model}{version}"

    def price_names(self, asked: str, served: str) -> tuple[str, ...]:
        # The id says whether the price is the global one. An ARN may end in an id, or in nothing
        # that the price list knows. The list has open models only with a version.
        id = self.model_id(asked).rpartition("/")[2]
        return id, f"{id}-1:0", self.usual_id(served), self.usual_id(asked)

    def own_url(self, route: Route) -> str:
        if self._is_on_mantle(route):
            return f"https://bedrock-mantle.{self.gateway.region}.api.aws"
        return f"https://bedrock-runtime.{self.gateway.region}.amazonaws.com"

    def adapt(self, route: Route, path: str, headers: Headers, body: Json) -> CloudRequest:
        model, is_on_mantle = self.model_id(route.model), self._is_on_mantle(route)
        if route.api == "openai":
            has_own_path = not is_on_mantle or re.match(r"openai\.(?!gpt-oss)", model)
            path = f"/openai{path}" if has_own_path else path
            return CloudRequest(path, headers, body | {"model": model})
        headers, body, betas = with_known_betas(headers, body, ["claude-code"] * is_on_mantle)
        if is_on_mantle:
            headers += beta_header(betas)
            return CloudRequest(f"/anthropic{path}", headers, body | {"model": model})
        action = "invoke-with-response-stream" if body.get("stream") else "invoke"
        fields = {"anthropic_version": "bedrock-2023-05-31", "anthropic_beta": betas or None}
        body = merged(body, fields | {"model": None, "stream": None})
        if path.endswith("/count_tokens"):
            # This operation takes no inference profile, and wants a request that could be sent.
            action, model = "count-tokens", _PROFILE.sub("", model, count=1)
            body |= {"max_tokens": count(body, "thinking", "budget_tokens") + 1}
            body = {"input": {"invokeModel": {"body": base64.b64encode(encode(body)).decode()}}}
        headers = without(headers, b"anthropic-version", b"accept")
        headers.append((b"accept", b"application/json"))
        return CloudRequest(
            f"/model/{quote(model, safe=':')}/{action}", headers, body, _as_messages
        )

    def key_header(self, route: Route, key: str) -> tuple[bytes, bytes]:
        is_messages = route.api == "anthropic" and self._is_on_mantle(route)
        return (b"x-api-key", key.encode()) if is_messages else bearer(key)

    async def authorize(
        self, route: Route, target: str, headers: Headers, body: bytes, credentials: Credentials
    ) -> Headers:
        service = "bedrock-mantle" if self._is_on_mantle(route) else "bedrock"
        url = ServerAddress.parse(route.base_url).url + target
        return await asyncio.to_thread(self._sign, service, url, headers, body, credentials)

    def _is_on_mantle(self, route: Route) -> bool:
        model = self.model_id(route.model)
        return not (_PROFILE.match(model) or _HAS_A_VERSION.search(model))

    def _sign(
        self, service: str, url: str, headers: Headers, body: bytes, credentials: Credentials
    ) -> Headers:
        from botocore.auth import SIGV4_TIMESTAMP, SigV4Auth
        from botocore.awsrequest import AWSRequest
        from botocore.credentials import ReadOnlyCredentials

        added = {"x-amz-date": datetime.now(UTC).strftime(SIGV4_TIMESTAMP)}
        if credentials.token:
            added["x-amz-security-token"] = credentials.token
        # Other headers are left unsigned, since a proxy on the way may change them.
        signed = {
            name.decode(): value.decode(errors="replace")
            for name, value in headers
            if name.lower().startswith((b"x-amz", b"content-type"))
        }
        request = AWSRequest("POST", url, signed | added, body)
        request.context["timestamp"] = added["x-amz-date"]
        keys = ReadOnlyCredentials(credentials.access_key, credentials.secret_key, None)
        signer = SigV4Auth(keys, service, self.gateway.region)
        # These are the steps of `add_auth`, which would also log the session token.
        text = signer.string_to_sign(request, signer.canonical_request(request))
        added["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={signer.scope(request)}, "
            f"SignedHeaders={signer.signed_headers(signer.headers_to_sign(request))}, "
            f"Signature={signer.signature(text, request)}"
        )
        return [(name.encode(), value.encode()) for name, value in added.items()]


@functools.cache
def _region_in(path: str, profile: str) -> str:
    """Return the region of a profile in AWS's config file, or "" if it has none."""
    config = configparser.RawConfigParser(strict=False)
    try:
        config.read(Path(path).expanduser(), encoding="utf-8-sig")
    except (configparser.Error, UnicodeError):
        return ""
    sections = (f"profile {profile}", profile)
    return next(filter(None, (config.get(name, "region", fallback="") for name in sections)), "")


def _as_messages(
    status: int, headers: Headers, chunks: AsyncIterator[bytes]
) -> tuple[Headers, AsyncIterator[bytes]]:
    """Turn a reply of InvokeModel or CountTokens into one of Anthropic's Messages API."""
    said = {name.lower(): value.decode("latin-1") for name, value in headers}
    if "vnd.amazon.eventstream" in said.get(b"content-type", ""):
        headers = [*without(headers, b"content-type"), (b"content-type", b"text/event-stream")]
        return headers, as_server_sent_events(chunks)

    async def rewritten() -> AsyncIterator[bytes]:
        start = bytearray()
        async for chunk in chunks:
            start += chunk
            if len(start) > MAX_ERROR_BYTES:
                break
        reply = load(start)
        if status >= 400 and (message := dig(reply, "message") or dig(reply, "Message")):
            name = said.get(b"x-amzn-errortype", "").partition(":")[0]
            yield encode(anthropic_error(name, str(message)))
        elif dig(reply, "inputTokens") is not None:
            yield encode({"input_tokens": reply["inputTokens"]})
        else:
            yield bytes(start)
        async for chunk in chunks:
            yield chunk

    return headers, rewritten()
