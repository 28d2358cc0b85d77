"""Takes a screenshot of an app in the sandbox, with a browser on the host."""

from __future__ import annotations

import asyncio
import os
import shutil
from collections import defaultdict
from contextlib import AsyncExitStack, suppress
from typing import TYPE_CHECKING, Annotated, Literal
from urllib.parse import urlsplit

from pydantic import Field

from pytest_reeval.common.errors import Code, ReevalError
from pytest_reeval.common.host import Host
from pytest_reeval.provision.browser import socks
from pytest_reeval.provision.problems import arguments_of
from pytest_reeval.provision.ready_sandbox import ReadySandbox
from pytest_reeval.spec.declared import Declared, must
from pytest_reeval.spec.egress import is_loopback
from pytest_reeval.spec.values import Duration, Flag, show_seconds

if TYPE_CHECKING:
    from playwright.async_api import Browser, Page, Playwright

MAX_PIXELS_A_SIDE = 16_384

_BROWSERS = ("chromium", "chromium-browser", "google-chrome")
_PASSED_ON = ("PATH", "HOME", "TMPDIR", "LANG", "LD_LIBRARY_PATH", "FONTCONFIG_PATH")
_NO_UDP = (
    "--disable-quic",
    "--force-webrtc-ip-handling-policy=disable_non_proxied_udp",
    "--webrtc-ip-handling-policy=disable_non_proxied_udp",
)
_LOOPBACK_TOO = "<-loopback>"

_Pixels = Annotated[int, Field(strict=True, ge=1, le=MAX_PIXELS_A_SIDE)]


class _ScreenshotOptions(Declared):
    port: Annotated[int, Field(strict=True, ge=1, le=65535), must("be a port, or from c.serve()")]
    path: Annotated[str, Field(pattern="^/"), must("start with /")]
    viewport: Annotated[tuple[_Pixels, _Pixels], must("be a width and a height")] = (1280, 720)
    full_page: Flag = False
    wait: Annotated[Literal["load", "idle"] | Duration, must('be "load", "idle" or a duration')] = (
        "load"
    )
    timeout: Duration = 60


class _PageHosts:
    """Connects only to the hosts that the page has asked for.

    Chromium calls its own services, such as autofill, through the page's proxy, and each release
    has other switches for them.
    """

    def __init__(self, dial: socks.Dial) -> None:
        self._dial = dial
        self._asked_for: dict[str | None, asyncio.Event] = defaultdict(asyncio.Event)

    async def follow(self, page: Page) -> None:
        page.context.on("request", lambda request: self._note(request.url))
        # Playwright reports a WebSocket only after it has connected.
        session = await page.context.new_cdp_session(page)
        session.on("Network.webSocketCreated", lambda event: self._note(event["url"]))
        await session.send("Network.enable")

    async def dial(self, host: str, port: int) -> socks.Streams:
        if not is_loopback(host):
            # The connection can arrive before Playwright reports its request.
            await self._asked_for[host].wait()
        return await self._dial(host, port)

    def _note(self, url: str) -> None:
        with suppress(ValueError):
            self._asked_for[urlsplit(url).hostname].set()


async def screenshot(ready: ReadySandbox, port: int, path: str = "/", **options: object) -> bytes:
    """Return a PNG. `options` are `viewport`, `full_page`, `wait` and `timeout`.

    A page that does not load is the agent's failure, so it raises an `AssertionError`.
    """
    given = {"port": port, "path": path, **options}
    shot = arguments_of("c.capture()", _ScreenshotOptions, given, ready.host.root)
    try:
        from playwright.async_api import Error, async_playwright
    except ImportError:
        message = "c.capture() needs Playwright. Run: pip install playwright"
        raise ReevalError(Code.CAPTURE_FAILED, message) from None

    async with AsyncExitStack() as stack:
        # The browser's own requests are refused, and are not recorded.
        refusing_proxy = await stack.enter_async_context(socks.proxy(socks.refuse))
        page_hosts = _PageHosts(socks.as_the_sandbox(ready, port))
        page_proxy = await stack.enter_async_context(socks.proxy(page_hosts.dial))
        try:
            playwright = await stack.enter_async_context(async_playwright())
            browser = await _launch(playwright, ready.host, refusing_proxy)
            stack.push_async_callback(browser.close)
            page = await browser.new_page(
                proxy={"server": page_proxy, "bypass": _LOOPBACK_TOO},
                viewport={"width": shot.viewport[0], "height": shot.viewport[1]},
                accept_downloads=False,
                # For a host that gets a secret, the egress proxy presents its own certificate.
                ignore_https_errors=True,
            )
            await page_hosts.follow(page)
        except Error as error:
            message = f"the browser did not start: {error.message.splitlines()[0]}"
            raise ReevalError(Code.CAPTURE_FAILED, message) from None
        try:
            return await asyncio.wait_for(_take_screenshot(page, shot), shot.timeout)
        except TimeoutError:
            problem = f"was not ready within {show_seconds(shot.timeout)}"
        except Error as error:
            problem = f"did not load ({error.message.splitlines()[0]})"
        if not browser.is_connected():
            raise ReevalError(Code.CAPTURE_FAILED, "the browser quit before the screenshot")
    await ready.sandbox.check_health()
    raise AssertionError(f"the page {path} on port {port} {problem}")


async def _launch(playwright: Playwright, host: Host, proxy: str) -> Browser:
    executable = None
    if not os.path.exists(playwright.chromium.executable_path):
        found = (shutil.which(name, path=host.variables.get("PATH")) for name in _BROWSERS)
        if not (executable := next(filter(None, found), None)):
            fix = "Run `playwright install chromium`, or put chromium on the PATH."
            raise ReevalError(Code.CAPTURE_FAILED, f"c.capture() needs a browser. {fix}")
    return await playwright.chromium.launch(
        executable_path=executable,
        args=_NO_UDP,
        proxy={"server": proxy, "bypass": _LOOPBACK_TOO},
        env={name: host.variables[name] for name in _PASSED_ON if name in host.variables},
    )


async def _take_screenshot(page: Page, shot: _ScreenshotOptions) -> bytes:
    page.set_default_timeout(0)
    url = f"http://localhost:{shot.port}{shot.path}"
    await page.goto(url, wait_until="networkidle" if shot.wait == "idle" else "load")
    if not isinstance(shot.wait, str):
        await asyncio.sleep(shot.wait)
    return await page.screenshot(
        full_page=shot.full_page,
        clip={"x": 0, "y": 0, "width": MAX_PIXELS_A_SIDE, "height": MAX_PIXELS_A_SIDE},
        animations="disabled",
    )
