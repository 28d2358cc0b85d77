"""A server on loopback for each cloud, in front of the scripted model.

Each issues credentials, checks them, and refuses what its cloud refuses, in that cloud's words.
They share no code with the product, and test_stand_ins.py checks them with the vendors' SDKs.
"""

import base64
import hashlib
import hmac
import json
import re
import secrets
import struct
import time
import zlib
from contextlib import closing
from dataclasses import dataclass, field
from datetime import UTC, datetime
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qs, quote, unquote, urlsplit

from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa

API_KEY = "Kq8vN2xR7mW4pZ9cT5bY3hL6"

MESSAGES_FIELDS = {
    *("max_tokens", "messages", "metadata", "output_config", "stop_sequences", "system"),
    *("temperature", "thinking", "tool_choice", "tools", "top_k", "top_p"),
}

# These are the betas that Claude Code 2.1.358 sends when it is set up for each cloud. OpenCode
# sends the last one, which LiteLLM lists as known to all three.
INVOKE_BETAS = {
    *("interleaved-thinking-2025-05-14", "tool-search-tool-2025-10-19", "effort-2025-11-24"),
    *("per-turn-control-2026-07-01", "thinking-token-count-2026-05-13"),
    "thinking-binding-controls-2026-08-01",
}
MANTLE_BETAS = {*INVOKE_BETAS, "claude-code-20250219", "context-management-2025-06-27"}
VERTEX_BETAS = {*INVOKE_BETAS, "claude-code-20250219", "web-search-2025-03-05"}


@dataclass
class Seen:
    method: str
    path: str
    query: str
    headers: dict
    raw: bytes

    @property
    def body(self):
        return json.loads(self.raw)


@dataclass
class Reply(Exception):
    status: int
    body: object
    headers: dict = field(default_factory=dict)


class StandIn:
    def __init__(self, model):
        self.model = model
        self.url = None
        self.models = set()
        """The ids of the models that the cloud has. If it is empty, it has all."""

        self.seen = []
        self.issued = {}
        """When each token expires."""

        self.secrets = {API_KEY}
        """All that must never be shown: keys, tokens and signatures."""

        self.lifetime = 3600
        self.is_issuing = True
        self.has_access = True
        self.refusals = []
        """Functions of a request that give the replies to the next requests with a prompt."""

    def handler(self):
        stand_in = self

        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                raw = self.rfile.read(int(self.headers.get("content-length", 0)))
                path, _, query = self.path.partition("?")
                headers = {n.lower(): ",".join(self.headers.get_all(n)) for n in self.headers}
                try:
                    reply = stand_in._answer(Seen(self.command, path, query, headers, raw))
                except Reply as refusal:
                    reply = refusal
                body = reply.body
                body = body if isinstance(body, bytes) else json.dumps(body).encode()
                self.send_response(reply.status)
                for name, value in {"content-type": "application/json", **reply.headers}.items():
                    self.send_header(name, value)
                self.send_header("content-length", str(len(body)))
                self.end_headers()
                self.wfile.write(body)

            do_GET = do_POST

        return Handler

    def revoke(self):
        self.issued = dict.fromkeys(self.issued, 0)

    def _answer(self, request):
        if request.path == "/token":
            if not self.is_issuing:
                return Reply(400, {"error": "invalid_grant", "error_description": "It expired."})
            token = secrets.token_urlsafe(48) + "/+="
            self.secrets.add(token)
            self.issued[token] = expiry = time.time() + self.lifetime
            return Reply(200, self._issue(request, token, expiry))
        self.seen.append(request)
        self._authenticate(request)
        if self.refusals and request.body.keys() & {"messages", "input", "contents"}:
            return self.refusals.pop(0)(request)
        return self._serve(request)

    def _is_valid(self, token):
        return self.issued.get(token, 0) > time.time()

    def _lacks(self, model):
        return bool(self.models) and model not in self.models

    def _ask(self, path, body):
        if not body.keys() & {"messages", "input", "contents"}:
            raise self.error(400, "messages: Field required")
        with closing(HTTPConnection(urlsplit(self.model.url).netloc)) as connection:
            connection.request("POST", path, json.dumps(body))
            reply = connection.getresponse()
            return Reply(
                reply.status, reply.read(), {"content-type": reply.headers["content-type"]}
            )

    def _check_messages(self, body, fields, betas, known_betas):
        if unknown := sorted(body.keys() - MESSAGES_FIELDS - fields):
            raise self.error(400, f"{unknown[0]}: Extra inputs are not permitted")
        if set(filter(None, betas)) - known_betas:
            raise self.error(400, f"invalid beta flag: {betas}")

    def _refuse_server_tools(self, body):
        items = body.get("input") if isinstance(body.get("input"), list) else []
        for tool in (tool for holder in (body, *items) for tool in holder.get("tools", ())):
            if tool.get("type", "").startswith("web_") or tool.get("name") == "web":
                raise self.error(400, "the web search tool is not supported")


def event_message(headers, payload):
    """One message of AWS's binary event stream."""
    head = b"".join(
        struct.pack(f"!B{len(name)}sBH", len(name), name.encode(), 7, len(value)) + value.encode()
        for name, value in headers.items()
    )
    lengths = struct.pack("!II", len(head) + len(payload) + 16, len(head))
    message = lengths + struct.pack("!I", zlib.crc32(lengths)) + head + payload
    return message + struct.pack("!I", zlib.crc32(message))


def chunk_message(event):
    payload = {"bytes": base64.b64encode(json.dumps(event).encode()).decode(), "p": "abc"}
    headers = {":event-type": "chunk", ":message-type": "event"}
    return event_message(headers, json.dumps(payload).encode())


def exception_message(name, message):
    headers = {":exception-type": name, ":message-type": "exception"}
    return event_message(headers, json.dumps({"message": message}).encode())


def event_stream(*messages):
    return Reply(200, b"".join(messages), {"content-type": "application/vnd.amazon.eventstream"})


class Bedrock(StandIn):
    """Both of Bedrock's endpoints, which the path and the signature's service tell apart."""

    region = "us-east-1"

    def __init__(self, model):
        super().__init__(model)
        self.keys = {}
        """The secret key and the session token of each access key."""

    @property
    def config(self):
        return {"kind": "bedrock", "region": self.region, "base_url": self.url}

    def variables(self, folder):
        return {"AWS_CONTAINER_CREDENTIALS_FULL_URI": f"{self.url}/token"}

    def new_keys(self, token=None):
        access, secret = f"ASIA{secrets.token_hex(8).upper()}", secrets.token_urlsafe(30)
        self.keys[access] = secret, token
        self.secrets |= {access, secret}
        return access, secret

    def error(self, status, message, name="ValidationException"):
        return Reply(status, {"message": message}, {"x-amzn-ErrorType": f"{name}:http://a/"})

    def _issue(self, request, token, expiry):
        access, secret = self.new_keys(token)
        expires = datetime.fromtimestamp(expiry, UTC).isoformat()
        return {
            "AccessKeyId": access,
            "SecretAccessKey": secret,
            "Token": token,
            "Expiration": expires,
        }

    def _is_mantle(self, request):
        if request.path.startswith("/openai/"):
            return request.body["model"].startswith("openai.")
        return not request.path.startswith("/model/")

    def _authenticate(self, request):
        headers = request.headers
        given = headers.get("authorization", "")
        in_x_api_key = request.path.startswith("/anthropic/") and headers.get("x-api-key")
        if in_x_api_key or given.startswith("Bearer "):
            if (in_x_api_key or given.removeprefix("Bearer ")) != API_KEY:
                said = "Authentication failed: Please make sure your API Key is valid."
                raise Reply(403, {"Message": said})
            return
        parts = re.fullmatch(
            r"AWS4-HMAC-SHA256 Credential=(\w+)/(\S+), SignedHeaders=(\S+), Signature=(\w+)", given
        )
        if not parts or parts[1] not in self.keys:
            raise self.error(403, "The security token included in the request is invalid.")
        access, scope, names, signature = parts.groups()
        self.secrets.add(signature)
        secret, token = self.keys[access]
        if token and not self._is_valid(headers.get("x-amz-security-token")):
            raise self.error(403, "The security token included in the request is expired")
        stamp, names = headers["x-amz-date"], names.split(";")
        service = "bedrock-mantle" if self._is_mantle(request) else "bedrock"
        must_be_signed = {"host", *(name for name in headers if name.startswith("x-amz-"))}
        query = "&".join(sorted(filter(None, request.query.split("&"))))
        lines = [request.method, quote(request.path), query]
        lines += [*(f"{name}:{headers[name]}" for name in names), "", ";".join(names)]
        canonical = "\n".join([*lines, hashlib.sha256(request.raw).hexdigest()])
        text = (
            f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{hashlib.sha256(canonical.encode()).hexdigest()}"
        )
        key = f"AWS4{secret}".encode()
        for part in (stamp[:8], self.region, service, "aws4_request", text):
            key = hmac.digest(key, part.encode(), "sha256")
        if key.hex() != signature or not must_be_signed <= set(names):
            said = "The request signature we calculated does not match the signature you provided."
            raise self.error(403, f"{said}\n\n'{canonical}'", "InvalidSignatureException")

    def _serve(self, request):
        body = request.body
        if not self.has_access:
            said = "User: arn:aws:iam::1:user/a is not authorized to perform: bedrock:InvokeModel"
            raise self.error(403, said, "AccessDeniedException")
        self._refuse_server_tools(body)
        if invoked := re.fullmatch(r"/model/([^/]+)/([\w-]+)", request.path):
            return self._invoke(unquote(invoked[1]), invoked[2], body)
        model = body["model"]
        if self._lacks(model) or "." not in model:
            said = f"The model '{model}' does not exist"
            raise Reply(404, {"error": {"code": "not_found_error", "message": said}})
        if request.path.startswith("/anthropic/v1/messages"):
            betas = request.headers.get("anthropic-beta", "").split(",")
            fields = {"model", "stream", "context_management"}
            self._check_messages(body, fields, betas, MANTLE_BETAS)
            if "format" in body.get("output_config", {}):
                raise self.error(400, "output_config.format: Extra inputs are not permitted")
            return self._ask(request.path, body | {"model": model.partition(".")[2]})
        is_gpt = re.search(r"openai\.gpt-\d", model)
        paths = ["/openai/v1/responses"] if is_gpt else ["/v1/responses", "/v1/chat/completions"]
        if request.path not in paths:
            raise self.error(400, f"The model '{model}' does not support the '{request.path}' API")
        return self._ask(request.path, body)

    def _invoke(self, model, action, body):
        if action == "count-tokens":
            inner = json.loads(base64.b64decode(body["input"]["invokeModel"]["body"]))
            if not model.startswith("anthropic.") or "max_tokens" not in inner:
                raise self.error(400, "The provided model doesn't support counting tokens.")
            return Reply(200, {"inputTokens": 100})
        if self._lacks(model) or not re.match(r"(us|global)\.anthropic\.|arn:", model):
            raise self.error(400, "The provided model identifier is invalid.")
        if not body.pop("anthropic_version", None):
            raise self.error(400, "anthropic_version: Field required")
        self._check_messages(body, set(), body.pop("anthropic_beta", ()), INVOKE_BETAS)
        name = re.sub(r"^\w+\.anthropic\.|-v1:0$", "", model)
        name = "claude-sonnet-5-6" if model.startswith("arn:") else name
        reply = self._ask("/v1/messages", body | {"model": name, "stream": action != "invoke"})
        if action == "invoke" or reply.status != 200:
            return reply
        events = re.findall(r"^data: (.*)", reply.body.decode(), re.MULTILINE)
        return event_stream(*(chunk_message(json.loads(event)) for event in events))


class Vertex(StandIn):
    project, region = "acme-evals", "global"
    _key = None

    @property
    def config(self):
        return {"kind": "vertex", "project": self.project, "base_url": self.url}

    def variables(self, folder):
        Vertex._key = Vertex._key or rsa.generate_private_key(65537, 2048)
        pem = self._key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.PKCS8,
            serialization.NoEncryption(),
        )
        account = {
            "type": "service_account",
            "project_id": self.project,
            "client_email": "evals@acme-evals.iam.gserviceaccount.com",
            "private_key": pem.decode(),
            "token_uri": f"{self.url}/token",
        }
        (folder / "my account.json").write_text(json.dumps(account))
        return {"GOOGLE_APPLICATION_CREDENTIALS": str(folder / "my account.json")}

    def error(self, status, message, name="INVALID_ARGUMENT"):
        return Reply(status, [{"error": {"code": status, "message": message, "status": name}}])

    def _issue(self, request, token, expiry):
        signed, _, signature = parse_qs(request.raw.decode())["assertion"][0].rpartition(".")
        signature = base64.urlsafe_b64decode(signature + "==")
        self._key.public_key().verify(
            signature, signed.encode(), padding.PKCS1v15(), hashes.SHA256()
        )
        claims = json.loads(base64.urlsafe_b64decode(signed.split(".")[1] + "=="))
        assert claims["scope"] == "https://www.googleapis.com/auth/cloud-platform"
        return {"access_token": token, "expires_in": self.lifetime}

    def _authenticate(self, request):
        has_key = "/google/" in request.path and request.headers.get("x-goog-api-key") == API_KEY
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if not (has_key or self._is_valid(token)):
            said = "Request had invalid authentication credentials. Expected OAuth 2 access token."
            raise self.error(401, said, "UNAUTHENTICATED")

    def _serve(self, request):
        place = f"projects/{self.project}/locations/{self.region}"
        found = re.fullmatch(
            rf"/v1(?:beta1)?/{place}/publishers/(\w+)/(?:models/(.+):(\w+)|v1/responses)",
            unquote(request.path),
        )
        if not found or not self.has_access:
            said = "Permission 'aiplatform.endpoints.predict' denied on resource."
            raise self.error(403, said, "PERMISSION_DENIED")
        body, (maker, model, action) = request.body, found.groups()
        if model == "count-tokens":
            return self._ask("/v1/messages/count_tokens", body | {"model": body["model"]})
        if self._lacks(model := model or body["model"]):
            said = f"Publisher Model `{place}/publishers/{maker}/models/{model}` was not found."
            raise self.error(404, said, "NOT_FOUND")
        if maker == "openai":
            self._refuse_server_tools(body)
            return self._ask("/v1/responses", body)
        if maker == "google":
            return self._ask(f"/v1beta/models/{model}:{action}?{request.query}", body)
        is_streamed = action == "streamRawPredict"
        if not body.pop("anthropic_version", None) or is_streamed != bool(body.get("stream")):
            raise self.error(400, "anthropic_version or stream is wrong")
        betas = request.headers.get("anthropic-beta", "").split(",")
        self._check_messages(body, {"stream"}, betas, VERTEX_BETAS)
        return self._ask("/v1/messages", body | {"model": model.replace("@", "-")})


class Azure(StandIn):
    @property
    def config(self):
        return {"kind": "azure", "resource": "acme", "base_url": self.url}

    def variables(self, folder):
        """A managed identity as App Service has it, which is at an address of our choice."""
        return {
            "AZURE_TOKEN_CREDENTIALS": "ManagedIdentityCredential",
            "IDENTITY_ENDPOINT": f"{self.url}/token",
            "IDENTITY_HEADER": "the-identity",
        }

    def error(self, status, message, name="BadRequest"):
        return Reply(status, {"error": {"code": name, "message": message}})

    def _issue(self, request, token, expiry):
        (resource,) = parse_qs(request.query)["resource"]
        assert resource in ("https://ai.azure.com", "https://cognitiveservices.azure.com")
        assert request.headers["x-identity-header"] == "the-identity"
        return {"access_token": token, "expires_on": str(int(expiry)), "resource": resource}

    def _authenticate(self, request):
        names = ["api-key", *["x-api-key"] * request.path.startswith("/anthropic/")]
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if API_KEY not in map(request.headers.get, names) and not self._is_valid(token):
            said = "Access denied due to invalid subscription key or wrong API endpoint."
            raise self.error(401, said, "401")

    def _serve(self, request):
        body = request.body
        if not self.has_access:
            said = "Principal does not have access to API/Operation."
            raise self.error(401, said, "PermissionDenied")
        paths = r"/anthropic/v1/messages(/count_tokens)?|/openai/v1/(responses|chat/completions)"
        if not re.fullmatch(paths, request.path):
            raise self.error(404, "Resource not found", "404")
        if re.search(r"api-version=\d", request.query):
            raise self.error(400, "API version not supported")
        if self._lacks(body["model"]):
            said = "The API deployment for this resource does not exist."
            raise self.error(404, said, "DeploymentNotFound")
        if request.path.startswith("/openai/"):
            self._refuse_server_tools(body)
            if "max_tokens" in body:
                raise self.error(400, "Unsupported parameter: 'max_tokens'")
        # The reply names the deployment, and not the model behind it.
        return self._ask(request.path, body)


STAND_INS = {"bedrock": Bedrock, "vertex": Vertex, "azure": Azure}
