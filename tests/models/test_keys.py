import pytest

from pytest_reeval.models.keys import auth_headers
from pytest_reeval.spec.models import Route


@pytest.mark.parametrize(
    ("api", "gateway", "headers"),
    [
        ("anthropic", "direct", [(b"x-api-key", b"k")]),
        ("google", "direct", [(b"x-goog-api-key", b"k")]),
        ("openai", "direct", [(b"authorization", b"Bearer k")]),
        ("anthropic", "openrouter", [(b"authorization", b"Bearer k")]),
    ],
)
def test_each_api_takes_its_key_its_own_way(api, gateway, headers):
    route = Route(api=api, gateway=gateway, provider="", model="", base_url="", key_variable="K")
    assert auth_headers(route, {"K": "k"}) == headers
