"""A page, judged by how it looks. It needs the capture extra and a Chromium."""

from pytest_reeval import Attempt


async def test_builds_a_sign_in_page(c: Attempt):
    await c.send("Create index.html with a sign-in form.")

    server = await c.serve("python3 -m http.server $PORT")
    shot = await c.capture(server, name="sign-in", viewport=(390, 844))
    assert await c.judge("Is there a sign-in form that fits a phone?", artifacts=[shot])
