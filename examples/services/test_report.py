"""An app that needs PostgreSQL, with the Compose file that it already has."""

import pytest

from pytest_reeval import Attempt, Environment, compose, directory, docker

shop = Environment(
    "shop",
    files=directory("shop"),
    # The agent works on the app and runs it in its sandbox, so only the database is a service.
    services=compose("shop/compose.yaml", exclude="app"),
    env={"DATABASE_URL": "postgres://shop:shop@db/shop"},
    # Node finds this from any folder, so the attempts need no network.
    sandbox=docker(
        install="mkdir -p /opt/shop && cd /opt/shop && npm install pg@8.13.1 && mv node_modules /"
    ),
    egress="deny-all",
)


@pytest.mark.reeval(environment=shop)
async def test_lists_customers_without_orders(c: Attempt):
    await c.send("The report leaves out customers who have no orders. List them with 0.")

    # The seal has a fresh database, so adding an order for Grace would not pass.
    sealed = await c.seal(keep=["/report.js"], files={})
    report = await sealed.exec("node report.js")
    assert report.stdout == "Ada 1500\nGrace 0\n"
