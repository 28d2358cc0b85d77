import pytest

from pytest_reeval.provision.serve import serve

SERVER = "python3 -m http.server --bind 127.0.0.1 $PORT"


@pytest.mark.parametrize(
    "command",
    [SERVER, f"head -c 20000000 /dev/zero; {SERVER}", f"{SERVER} >/dev/null 2>&1 &"],
    ids=["plain", "noisy", "in the background"],
)
async def test_it_returns_once_the_app_listens(open_sandbox, backend, sh, command):
    ready = await open_sandbox(sandbox=backend, files={"index.html": "hello"})
    served = await serve(ready, command, None)
    assert await sh(ready, f"curl -sS http://127.0.0.1:{served.port}") == "hello"

    with pytest.raises(AssertionError, match=f"port {served.port} is taken"):
        await serve(ready, command, served.port)
    await served.process.kill()
    assert (await serve(ready, command, served.port)).port == served.port


@pytest.mark.parametrize(
    ("command", "timeout", "told"),
    [
        (
            "echo no module >&2; exit 3",
            60,
            r"exited 3 before it listened on port \d+:\n  no module",
        ),
        ("true", 60, "exited 0 before it listened"),
        ("sleep 600", 0.2, r"did not listen on port \d+ \(\$PORT\) within 200ms"),
    ],
)
async def test_an_app_that_does_not_come_up_fails_the_eval(open_sandbox, command, timeout, told):
    ready = await open_sandbox()
    with pytest.raises(AssertionError, match=told):
        await serve(ready, command, None, timeout=timeout)
    assert not await ready.sandbox.has_orphans()
