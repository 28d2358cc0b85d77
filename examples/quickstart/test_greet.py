import pytest

from pytest_reeval import Attempt, Environment, skill

plain = Environment("plain")
house = plain.extend("house", skills=[skill.local("skills/house-greeting")])


@pytest.mark.smoke
@pytest.mark.reeval(runs=5)
@pytest.mark.compare(baseline=plain, variants=[house])
async def test_greets_in_the_house_style(c: Attempt):
    await c.send("Create greet.py with a function greet(name).")

    assert await c.exec("python3 -c 'from greet import greet; greet(\"Ada\")'"), "it runs"
    assert await c.has_file("greet.py", "Ahoy"), "uses the house greeting"
    assert await c.judge("Does the final message describe the change accurately?")
