"""Sending one tiny request to a model, and telling from a refusal what is wrong."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from contextlib import closing
from dataclasses import replace
from typing import Literal, NamedTuple

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.apis import FORMATS
from pytest_reeval.models.apis.base import JsonPrompt
from pytest_reeval.models.budget import UnlimitedAccount
from pytest_reeval.models.calls import ModelCall
from pytest_reeval.models.keys import key_name
from pytest_reeval.models.loose_json import Json, merged
from pytest_reeval.models.meter import Meter
from pytest_reeval.models.prices import ALIASES
from pytest_reeval.models.transport import ModelRequest, fetch
from pytest_reeval.network.connection import Connection
from pytest_reeval.network.connector import Connector
from pytest_reeval.spec.models import Route

TIMEOUT_SECONDS = 60

OUTPUT_TOKENS = 16
"""The lowest output limit that every API takes."""

_PROMPT = "Say OK."

Cause = Literal["bad_key", "wrong_model", "no_access", "no_credit", "busy", "unreachable", "other"]

_BY_CODE: Mapping[Code, Cause] = {
    Code.BAD_CREDENTIALS: "bad_key",
    Code.KEY_REJECTED: "bad_key",
    Code.MODEL_NOT_FOUND: "wrong_model",
    Code.ACCESS_DENIED: "no_access",
    Code.OUT_OF_CREDIT: "no_credit",
}
_NO_ACCESS = re.compile(
    r"permission|missing scopes|not (allowed|authori[sz]ed) to|(not have|no) access"
    r"|must be verified|requests to this API.{0,200}blocked",
    re.IGNORECASE,
)
_NO_SUCH_MODEL = re.compile(
    r"(invalid|unknown|unsupported|no such|not a valid) model"
    r"|model.{0,200}(not (found|exist|supported)|is invalid|decommissioned|deprecated)",
    re.IGNORECASE,
)


class ModelProblem(NamedTuple):
    cause: Cause
    message: str
    fix: str


class _NoWaiting(UnlimitedAccount):
    async def back_off(self, provider: str, asked: float, why: str) -> bool:
        return False


async def try_model(
    route: Route, variables: Mapping[str, str], *, responses: bool
) -> ModelProblem | None:
    """Return what keeps a model from answering. `responses` selects OpenAI's Responses API."""
    if not route.is_own_server:
        # An agent turns a short name, such as "sonnet", into the one that the API knows.
        name = route.model.removesuffix("[1m]")
        route = replace(route, model=ALIASES.get(route.api, {}).get(name, name))
    path, body = _tiny_request(route, responses)
    meter = Meter(_NoWaiting())
    try:
        request = ModelRequest.of(route, path, json.dumps(body).encode(), variables)
        with closing(Connection(Connector(variables))) as connection:
            await fetch(request, connection, meter, timeout=TIMEOUT_SECONDS)
    except ReevalError as error:
        if not meter.calls or meter.calls[-1].error is not error:
            return problem_of(error)
    return _explain(route, meter.calls[-1], has_key=bool(route.key(variables)))


def _tiny_request(route: Route, responses: bool) -> tuple[str, Json]:
    """Return a request with no tools and no schema, since a model may lack those."""
    body: Json = {"model": route.model, "messages": [{"role": "user", "content": _PROMPT}]}
    match route.api:
        case "anthropic":
            path = "/v1/messages"
        case "openai" if responses:
            path, body = "/v1/responses", {"model": route.model, "input": body["messages"]}
        case "openai":
            path = "/v1/chat/completions"
        case "google":
            path = f"/v1beta/models/{route.model}:generateContent"
            body = {"contents": [{"role": "user", "parts": [{"text": _PROMPT}]}]}
        case _:
            question = JsonPrompt(
                system="",
                message="",
                images={},
                schema={},
                question="Is it OK?",
                evidence={"it": "OK"},
            )
            path, body = FORMATS[route.api].json_request(question, route, {})
    return path, merged(body, FORMATS[route.api].output_limit(body, route, OUTPUT_TOKENS))


def problem_of(error: ReevalError) -> ModelProblem:
    """Return the problem of an error that says its own cause and fix."""
    message, *fix = re.split(r"\. (?=[A-Z])", error.message, maxsplit=1)
    return ModelProblem(_BY_CODE.get(error.code, "other"), message, "".join(fix))


def _explain(route: Route, call: ModelCall, *, has_key: bool) -> ModelProblem | None:
    # Some APIs refuse once a model has reasoned up to the limit, which still shows that it answers.
    if not call.error or call.reached_limit:
        return None
    code, status, said = call.error.code, call.status, call.refusal
    if code is Code.OUT_OF_CREDIT or (route.cloud and code in _BY_CODE):
        return problem_of(call.error)
    answer, key = f"(HTTP {status}: {said})", key_name(route) or "the key"
    if status is None or (status >= 500 and call.reason != "busy"):
        fix = "Check base_url, the network and HTTPS_PROXY, or try again later."
        return ModelProblem("unreachable", call.error.message, fix)
    if call.reason == "busy":
        return ModelProblem("busy", f"the provider is busy {answer}", "Try again later.")
    if (status in (400, 401, 403) and _NO_ACCESS.search(said)) or (
        status == 403 and code is not Code.KEY_REJECTED
    ):
        fix = f"Ask the account's owner to let {key} use that model, or choose another."
        return ModelProblem("no_access", f"access to {route.model} was denied {answer}", fix)
    if code is Code.KEY_REJECTED:
        problem = f"{key} was rejected" if has_key else "the server wants a key"
        name = key if route.key_variables else "a variable that `key` names"
        fix = f"Set {name} to a valid key, in the environment or .env.local."
        fix += f" Check the headers too ({', '.join(route.headers)})." if route.headers else ""
        return ModelProblem("bad_key", f"{problem} {answer}", fix)
    if status == 404 or _NO_SUCH_MODEL.search(said):
        fix = "Check the model's name" + (", and base_url." if route.is_own_server else ".")
        return ModelProblem("wrong_model", f"{route.model} was not found {answer}", fix)
    return ModelProblem("other", call.error.message, "Check base_url and the model's name.")
