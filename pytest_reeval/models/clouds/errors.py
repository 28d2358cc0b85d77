"""Tell a cloud's refusals apart: bad credentials, a model that it lacks, and missing access."""

from __future__ import annotations

import re

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.models.clouds.routes import adapter_for, uses_chain
from pytest_reeval.spec.models import Route

# The status alone does not tell. Bedrock answers 403 to an expired token and 404 to an account that
# has not asked for a model, and Azure answers 401 to a missing role. The first match wins.
_REFUSALS = (
    (Code.OUT_OF_CREDIT, (403,), r"billing to be enabled|BILLING_DISABLED|PAYMENT_INSTRUMENT"),
    (
        Code.ACCESS_DENIED,
        (401, 403),
        r"not authorized to perform|does not have access|lacks the required data action",
    ),
    (
        Code.ACCESS_DENIED,
        (400, 404),
        r"use case details|not allowed to use Publisher Model|disallowed Gen AI model"
        r"|Access to .{0,40} is not (allowed|available)",
    ),
    (Code.KEY_REJECTED, (401,), r""),
    (
        Code.KEY_REJECTED,
        (403,),
        r"security token|signature|API[ _-]?key|bearer token|expired|authentication|credential",
    ),
    (Code.KEY_REJECTED, (400,), r"API key (not valid|expired)|tenant.{0,60} does not match"),
    (Code.ACCESS_DENIED, (403,), r""),
    (Code.MODEL_NOT_FOUND, (404,), r"model|deployment|resource|requested URL|inference profile"),
    (
        Code.MODEL_NOT_FOUND,
        (400,),
        r"model identifier is invalid|on-demand throughput isn|not servable in region"
        r"|(unknown|unavailable)[ _]model|provided ARN is invalid",
    ),
)


def cloud_error(route: Route, status: int, said: str) -> ReevalError | None:
    """Return the error for a refusal that no retry can help, or None for any other."""
    for code, statuses, pattern in _REFUSALS:
        if status in statuses and re.search(pattern, said, re.IGNORECASE):
            return ReevalError(code, f"{_problem_and_fix(code, route)}. HTTP {status}: {said}")
    return None


def _problem_and_fix(code: Code, route: Route) -> str:
    adapter = adapter_for(route.cloud)
    cloud, id = adapter.title, adapter.model_id(route.model)
    model = route.model if id == route.model else f"{route.model} (as {id})"
    match code:
        case Code.MODEL_NOT_FOUND:
            example = f'models: {{"{route.model}": "..."}}'
            return f"{cloud} has no model {model} {adapter.place}. {adapter.model_fix} in {example}"
        case Code.ACCESS_DENIED:
            return f"{cloud} denied access to {model} {adapter.place}. {adapter.access_fix}"
        case Code.OUT_OF_CREDIT:
            return f"{cloud} cannot bill the account. Set up its billing, then resume the run"
    if uses_chain(route):
        return f"{cloud} rejected the credentials, which may have expired. {adapter.sign_in}"
    if route.key_variable:
        fix = "Set a valid key, or unset it to use the cloud's own credentials"
        return f"{cloud} rejected {route.key_variable}, which may have expired. {fix}"
    return f"{cloud} rejected the credentials in the gateway's headers. Set valid ones"
