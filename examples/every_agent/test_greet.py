import pytest

from pytest_reeval import Attempt, Environment, skill

greeting = skill.inline(
    "house-greeting",
    description="The house style for greetings. Use it whenever code greets someone.",
    content='Greet people with "Ahoy", as in "Ahoy, Ada!".',
)


@pytest.mark.reeval(environment=Environment("house", skills=[greeting]))
async def test_greets_in_the_house_style(c: Attempt):
    first = await c.send("Create greet.py with a function greet(name).")
    assert first.called_skill("house-greeting"), "loads the skill"
    assert first.edited("greet.py"), "writes the file"

    second = await c.send("Run it for Ada, and tell me what it says.")
    assert second.ran("python"), "runs it"
    assert "Ahoy, Ada!" in second.text, "reports what it says"
