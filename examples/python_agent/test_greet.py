import pytest

from pytest_reeval import Attempt, Environment, skill

house = Environment("house", skills=[skill.local("skills/house-greeting")])


@pytest.mark.reeval(environment=house)
async def test_writes_a_greeting_and_tries_it(c: Attempt):
    first = await c.send("Create greet.py with a function greet(name).")
    assert first.called_skill("house-greeting")
    assert await c.has_file("greet.py", "Ahoy"), "uses the house greeting"

    second = await c.send("Run it for Ada, and tell me what it says.")
    assert second.ran("greet")
    assert "Ahoy, Ada!" in second.text
    assert c.stayed_within(tokens=100_000, usd=0.50)
