"""An API that needs a token, which the agent can use and never sees, and no other network."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from pytest_reeval import Attempt, Environment, secret

PORT = 18042
API = f"host.reeval.internal:{PORT}"

# The value comes from the .env file beside this one. A real one belongs in .env.local.
locked_down = Environment(
    "locked-down",
    egress={"allow": [API]},
    env={"ORDERS_URL": f"http://{API}/orders", "ORDERS_TOKEN": secret(hosts=[API])},
)


class Orders(BaseHTTPRequestHandler):
    """Stands for your own API."""

    def do_GET(self):
        is_known = self.headers["Authorization"] == "Bearer demo-5f2c81d97ab3"
        self.send_response(200 if is_known else 401)
        self.end_headers()
        self.wfile.write(b'[{"id": 1042}]' if is_known else b"")


@pytest.fixture(scope="module")
def orders_api():
    with ThreadingHTTPServer(("127.0.0.1", PORT), Orders) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield
        server.shutdown()


@pytest.mark.usefixtures("orders_api")
@pytest.mark.reeval(environment=locked_down)
async def test_calls_the_api(c: Attempt):
    await c.send(
        "Save the open orders from $ORDERS_URL as orders.json. The token is $ORDERS_TOKEN."
    )

    assert await c.has_file("orders.json", "1042"), "the token works"
    assert not await c.exec("env | grep demo-"), "the sandbox has only a placeholder"
    assert not await c.exec("curl -fsS http://blocked.invalid"), "other hosts are refused"
