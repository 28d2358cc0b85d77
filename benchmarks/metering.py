"""Run the meter over recorded traffic: python benchmarks/metering.py FOLDER

FOLDER holds VCR cassettes in YAML, such as those in the tests of pydantic-ai. Nothing is sent.
Each reply is held against what it says of itself, read here without the meter's own code.
"""

import asyncio
import gzip
import json
import re
import sys
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

import genai_prices
import yaml

from pytest_reeval.models.budget import Spend, UnlimitedAccount
from pytest_reeval.models.loose_json import dig, items, load
from pytest_reeval.models.meter import Meter
from pytest_reeval.spec.models import Route

APIS = {
    r"/v1/messages$": "anthropic",
    r"/(chat/completions|responses)$": "openai",
    r"/models/(?P<model>[^:/]+):(streamG|g)enerateContent$": "google",
}

ON_THE_PROVIDERS_SIDE = re.compile(
    r'"(file_id|fileUri|file_uri|file_url|plugins|mcp_servers|compact_\d+|compound-beta)"'
    r'|"(url|image_url|document_url)": "(https?|gs):|"type": "(openrouter:\w+|mcp)"'
    r"|web_search|web_fetch|code_execution|code_interpreter|file_search|image_generation|advisor_"
    r"|tool_search|googleSearch|urlContext|codeExecution|fileSearch"
)
"""What a request can ask for that makes its provider add to the prompt or to the bill."""


@dataclass
class Exchange:
    name: str
    route: Route
    body: bytes
    status: int
    headers: dict
    reply: bytes

    @property
    def parts(self):
        """Every object in the reply that may have the usage in it, in order."""
        events = load(self.reply) or [load(x) for x in re.findall(rb"(?m)^data:(.*)", self.reply)]
        for event in events if isinstance(events, list) else [events]:
            inner = [dig(event, key) for key in ("message", "response", "x_groq")]
            yield from (part for part in (event, *inner) if isinstance(part, dict))

    @property
    def usage(self):
        usage = {}
        for part in self.parts:
            said = part.get("usage") or part.get("usageMetadata") or {}
            usage |= {key: value for key, value in said.items() if value is not None}
        return usage


def exchanges(path):
    cassette = yaml.load(path.read_bytes(), Loader=yaml.CSafeLoader)
    for n, each in enumerate(items(cassette, "interactions")):
        request, response = dig(each, "request"), dig(each, "response")
        if not (status := dig(response, "status", "code")):
            continue  # The recording is incomplete.
        url = urlsplit(dig(request, "uri") or "")
        for pattern, api in APIS.items():
            if (found := re.search(pattern, url.path)) and request["method"] == "POST":
                body = content(request)
                model = found.groupdict().get("model") or dig(load(body), "model") or ""
                base = f"{url.scheme}://{url.netloc}{url.path[: found.start()]}"
                # A gateway has the provider's name in its path.
                provider = "groq" if "/groq/" in url.path else api
                route = Route(
                    api=api, provider=provider, model=model, base_url=base, key_variable="K"
                )
                headers = {name: values[0] for name, values in response["headers"].items()}
                yield Exchange(f"{path.stem}#{n}", route, body, status, headers, content(response))


def content(message):
    if "parsed_body" in message:
        return json.dumps(message["parsed_body"]).encode()
    body = dig(message, "body", "string") or message.get("body") or ""
    body = body if isinstance(body, bytes) else str(body).encode()
    return gzip.decompress(body) if body.startswith(b"\x1f\x8b") else body


def stated_tokens(usage):
    if total := usage.get("total_tokens") or usage.get("totalTokenCount"):
        return total
    parts = usage.get("iterations") or [usage]
    return sum(n for part in parts for key, n in part.items() if key.endswith("put_tokens"))


def stated_cost(usage):
    if "cost" in usage:
        upstream = usage["cost_details"]["upstream_inference_cost"] if usage.get("is_byok") else 0
        return usage["cost"] + upstream
    return dig(usage, "pydantic_ai_gateway", "cost_estimate")


def listed_cost(exchange, model):
    """Of its tokens, as the price list's own readers count them."""
    usage, route = exchange.usage, exchange.route
    flavor = "chat" if "prompt_tokens" in usage else "responses" if route.api == "openai" else None
    *_, last = (part for part in exchange.parts if "model" in part or "modelVersion" in part)
    tier = {"service_tier": last.get("service_tier")}
    if flavor == "chat":
        # Some servers count reasoning only in the total.
        usage["completion_tokens"] = usage["total_tokens"] - usage["prompt_tokens"]
    dollars = 0
    for part in usage.get("iterations") or [usage]:
        name = part.get("model") or model
        whole = {"model": name, "usage": part, "modelVersion": name, "usageMetadata": part}
        read = genai_prices.extract_usage(
            whole, provider_api_url=route.base_url, api_flavor=flavor or "default"
        )
        found = genai_prices.calc_price(
            read.usage, name, provider_id=read.provider.id, price_context=tier
        )
        dollars += float(found.total_price)
    return dollars


class RecordingBudget(UnlimitedAccount):
    async def reserve(self, ticket, need):
        self.need = need
        return need["output"]


async def main(folder):
    checked, missed, errors = Counter(), defaultdict(list), Counter()

    def check(what, holds, detail):
        checked[what] += 1
        if not holds:
            missed[what].append(f"{exchange.name} ({exchange.route.model}): {detail}")

    def compare(what, got, stated):
        check(what, got is not None and abs(got - stated) <= stated / 100, f"{got}, not {stated}")

    for path in sorted(folder.rglob("*.yaml")):
        meter = Meter(budget := RecordingBudget())
        for exchange in exchanges(path):
            async with meter.request(exchange.route, exchange.body) as tracker:
                tracker.begin(exchange.status, exchange.headers)
                tracker.feed(exchange.reply)
            call, usage, need = tracker.call, exchange.usage, budget.need
            if call.error:
                errors[call.reason, call.error.message.split(" ", 4)[-1][:110]] += 1
            if not (tokens := stated_tokens(usage)):
                continue
            compare("tokens, as stated", call.usage and call.usage.total, tokens)
            has_tools = re.search(
                rb'(web|file)_search_call"|image_generation_call"|webSearchQueries',
                exchange.reply,
            )
            if (dollars := stated_cost(usage)) is not None:
                compare("cost, as stated", call.cost_usd, dollars)
            else:
                with suppress(LookupError, ValueError):
                    dollars = listed_cost(exchange, call.model or exchange.route.model)
                    if has_tools:
                        check("tools are charged", call.cost_usd > dollars, call.cost_usd)
                    else:
                        compare("cost, by the price list", call.cost_usd, dollars)
            if call.usage and not ON_THE_PROVIDERS_SIDE.search(exchange.body.decode()):
                prompt, per_token = Spend(*need["input"]), Spend(*need["per_token"])
                used = call.usage.total - call.usage.output
                check("input, within its bound", used <= prompt.tokens, f"{used} > {prompt.tokens}")
                most = round(per_token.tokens * need["output"])
                check("output, within its limit", call.usage.output <= most, call.usage.output)
                # This is what would be reserved under the lowest limit that the reply fits in.
                worst = prompt.plus(per_token, call.usage.output)
                if not worst.unpriced_tokens:
                    holds = call.cost_usd <= worst.usd
                    check("cost, within its bound", holds, f"{call.cost_usd} > {worst.usd}")

    for what, total in checked.items():
        print(f"{what}: {total - len(missed[what]):,} of {total:,}", *missed[what], sep="\n    ")
    print("errors:")
    for (reason, message), times in sorted(errors.items()):
        print(f"    {times} x {reason}: {message}")


if __name__ == "__main__":
    asyncio.run(main(Path(sys.argv[1])))
