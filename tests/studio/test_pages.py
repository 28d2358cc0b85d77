"""Every page, in a real browser."""

import json
import re

import pytest

from pytest_reeval.cli.main import main
from pytest_reeval.history.liveness import hold
from pytest_reeval.results.record import Analysis, Answers, Citation, Claim, Reply
from pytest_reeval.results.store import Store
from pytest_reeval.studio import paths
from pytest_reeval.studio.tabs import TABS


@pytest.fixture
def expect(page):
    from playwright.sync_api import expect

    return expect


@pytest.fixture
def visit(page, server):
    return lambda path: page.goto(server.top + path)


def test_why_an_attempt_failed_is_two_clicks_away(page, expect):
    page.locator("tbody th a").first.click()
    page.locator(".grid .tile.bad").click()

    expect(page.locator(".why")).to_contain_text("Failed by the judge: is clear")
    expect(page.get_by_text("judge score 0.25 is below 0.8")).to_be_visible()


def test_a_run_has_its_lifts_cases_errors_and_answers(page, visit, expect, shop):
    run = shop.last.run
    reply = Reply(attempts=[run.evals[0].attempts[0].id], answer="yes", reasons=["It is short."])
    run.evals[0].answers = [Answers(question="Is it tidy?", model="a/b", replies=[reply])]
    Store(shop.root).save_run(run)
    visit(paths.run(run.run_id))

    greets = page.locator(".eval", has_text="test_greets")
    lift = run.evals[0].cells[1].lift
    expect(greets.locator("tbody tr").nth(1)).to_contain_text("+100 can't tell yet")
    left = round((lift.interval.lo + 100) * 0.6, 1)
    expect(greets.locator(".lift.warning .span")).to_have_attribute("d", f"M{left} 9H120.0")
    expect(page.locator(".cases tbody th")).to_have_text(["one", "<i>two"])
    expect(page.locator(".eval", has_text="test_setup")).to_contain_text("infra error: ")
    page.get_by_text("Answers to “Is it tidy?”").click()
    expect(page.get_by_text("It is short.")).to_be_visible()


def test_a_claim_of_the_analysis_leads_to_its_evidence(page, visit, expect, shop):
    run = shop.last.run
    cite = Citation(id="E1", about="its reply", quote="Vague.", attempt=run.evals[1].attempts[0].id)
    claim = Claim(kind="cause", text="It explains too little.", cites=[cite])
    run.analysis = Analysis(model="a/b", key="", claims=[claim])
    Store(shop.root).save_run(run)
    visit(paths.run(run.run_id))

    page.get_by_text("It explains too little.").click()
    page.get_by_text("its reply").click()

    expect(page.locator(".text p")).to_have_text("Vague.")


def test_each_tab_shows_its_part_of_an_attempt(page, visit, expect, shop):
    folder, _ = shop.attempt("greets", "plain")
    visit(paths.tab(folder))
    output = page.get_by_text("looked around", exact=True)
    expect(output).to_be_hidden()
    page.locator("summary", has_text="echo looked around").click()
    expect(output).to_be_visible()
    expect(page.get_by_text("no such tool", exact=True)).to_be_visible()

    for tab, text in {
        "Diff": "Hello",
        "Checks": "$ cat greet.txt",
        "Judge": "No judge was asked.",
        "Screenshots": "It has no screenshot.",
        "Network": "It made no request.",
        "Debug": "turn 1: Write a greeting.",
    }.items():
        page.locator(".tabs a", has_text=tab).click()
        expect(page.locator("section")).to_contain_text(text)

    visit(paths.tab(shop.attempt("explains")[0], "judge"))
    expect(page.locator(".judgement")).to_contain_text("0.25 needs 0.8")
    expect(page.locator(".excerpt", has_text="output")).to_contain_text("Vague.")


def test_screenshots_and_requests(page, visit, expect, shop):
    folder, kept = shop.attempt("explains")
    page.screenshot(path=kept / "artifacts/home.png")
    debug = shop.root / ".reeval/debug" / kept.relative_to(shop.root / ".reeval/runs")
    requests = [
        {"method": "GET", "url": "http://docs.test/a", "status": 200, "received": 2000},
        {"method": "GET", "url": "http://other.test/", "allowed": False, "reason": "not listed"},
    ]
    (debug / "requests.ndjson").write_text("\n".join(map(json.dumps, requests)))

    visit(paths.tab(folder, "screenshots"))
    expect(page.locator(".shots img")).to_have_js_property("naturalWidth", 1280)
    page.keyboard.press("6")
    page.wait_for_url("**/network.html")
    expect(page.locator("tbody tr").first).to_contain_text("2.0 kB")
    page.get_by_role("button", name="Blocked").click()
    expect(page.locator("tbody tr:visible")).to_have_text([re.compile("not listed")])


def test_control_and_variant_side_by_side(page, visit, expect, shop):
    visit(paths.tab(shop.attempt("greets", "plain")[0], "diff"))
    page.get_by_text("Beside house").click()

    expect(page.locator(".add")).to_have_text(["Hello", "Ahoy"])
    control, variant = (side.bounding_box() for side in page.locator("section").all())
    assert control["y"] == variant["y"]
    assert control["x"] + control["width"] < variant["x"]


def test_an_evals_history_marks_drift(page, expect):
    expect(page.locator("tbody tr").first).to_contain_text("drift: ")
    page.get_by_role("link", name="Evals").click()
    page.get_by_role("button", name="Drift").click()
    page.locator("tbody th a:visible").click()

    expect(page.locator("h1")).to_contain_text("test_explains")
    expect(page.locator(".chart .drift title")).to_contain_text("harness")
    heights = page.locator(".chart circle").evaluate_all("all => all.map(c => c.cy.baseVal.value)")
    assert heights == [30, 190]


def test_two_runs_are_picked_and_compared(page, expect):
    for box in page.get_by_role("checkbox").all():
        box.check()
    page.get_by_text("Compare two").click()

    expect(page.locator("h1")).to_have_text("Regression")
    worst = page.locator("tbody tr").first
    expect(worst).to_contain_text("test_explains")
    expect(worst.locator(".count")).to_have_text(["1/1", "0/1"])


def test_a_filter_is_in_the_link(page, visit, expect, shop):
    visit(paths.run(shop.last.id))
    page.keyboard.press("/")
    page.keyboard.type("HOUSE greet")
    page.reload()

    expect(page.locator(".eval:visible h2")).to_have_text(["test_greets"])
    expect(page.locator(".grid tbody th:visible")).to_have_text(["test_greets"])
    expect(page.locator("#matches")).to_have_text("1 of 5")


def test_a_link_to_a_tool_call_opens_it(page, visit, expect, shop):
    visit(paths.tab(shop.attempt("greets", "plain")[0]) + "#event-2")

    expect(page.get_by_text("looked around", exact=True)).to_be_visible()


def test_keys(page, visit, expect, shop):
    for key in ("j", "j", "k", "Enter"):
        page.keyboard.press(key)
    page.wait_for_url(f"**/{paths.run(shop.last.id)}")

    visit(paths.tab(shop.attempt("greets", "house")[0]))
    page.keyboard.press("o")
    expect(page.locator("details:not([open])")).to_have_count(0)
    page.keyboard.press("?")
    expect(page.get_by_text("Search this page")).to_be_visible()
    for key, address in [
        ("]", "**/2/transcript.html"),
        ("3", "**/2/checks.html"),
        ("s", "**/2/beside-checks.html"),
        ("[", "**/1/beside-checks.html"),
        ("u", "**/index.html#test_greets-*"),
        ("c", "**/compare.html"),
    ]:
        page.keyboard.press(key)
        page.wait_for_url(address)


def test_the_theme_follows_the_system_until_it_is_chosen(page, expect):
    light, dark = "rgb(247, 247, 245)", "rgb(17, 19, 22)"
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)
    page.get_by_text("Theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", light)


def test_every_page_fits_a_phone(page, visit, shop):
    page.set_viewport_size({"width": 360, "height": 700})
    folder, _ = shop.attempt("greets", "house")
    for path in [
        paths.runs(),
        "evals.html",
        paths.history("test_e.py::test_greets"),
        paths.run(shop.last.id),
        paths.comparison(shop.last.id),
        paths.tab(folder, beside=True),
        *(paths.tab(folder, tab) for tab in TABS),
    ]:
        assert visit(path).ok
        assert page.evaluate("document.documentElement.scrollWidth") == 360, path


def test_markup_from_an_agent_is_text(page, visit, expect, shop, markup):
    folder, _ = shop.attempt("markup")
    for tab in ("transcript", "checks", "diff"):
        visit(paths.tab(folder, tab))
        expect(page.locator("section")).to_contain_text(markup)
        expect(page.locator("main :is(img, script)")).to_have_count(0)
    expect(page.locator(".patch summary code")).to_have_text("<b>é x.html")
    visit(paths.tab(folder))
    expect(page.locator(".text p")).to_have_text(markup + r"\u202e")


def test_a_live_run_updates_by_itself(page, visit, expect, shop):
    store, ended = Store(shop.root), shop.last.run
    live = ended.model_copy(deep=True, update={"ended_at": None})
    live.evals[0].attempts = []
    records = [shop.last.folder / each.folder / "attempt.json" for each in ended.evals[0].attempts]
    for record in records:
        record.unlink()
    store.save_run(live)
    greets = page.locator(".eval", has_text="test_greets")

    with hold(store, live.run_id):
        expect(page.locator("tbody .badge.live")).to_be_visible()
        visit(paths.run(live.run_id))
        expect(greets.locator(".waiting")).to_have_count(4)
        page.locator("#search").fill("greets")
        store.save_attempt(live.run_id, ended.evals[0].attempts[0], {})
        expect(greets.locator(".waiting")).to_have_count(3)
        expect(page.locator("#search")).to_be_focused()
        expect(page.locator(".eval:visible")).to_have_count(1)
        store.save_run(ended)

    expect(page.locator("h1 .badge")).to_have_text("fail")
    expect(page.locator("main[data-live]")).to_have_count(0)


def test_a_build_works_from_disk_under_the_same_policy(page, expect, shop):
    assert main(["studio", "build"]) == 0
    page.goto((shop.root / ".reeval/studio/index.html").as_uri())
    page.get_by_role("button", name="Failed").click()
    page.locator("tbody th a:visible").click()
    page.locator(".grid .tile.bad").click()

    expect(page.locator(".why")).to_contain_text("is clear")
    expect(page.locator(".why")).to_have_css("border-radius", "8px")
    assert page.complaints == []
    page.evaluate("""document.body.append(
        Object.assign(document.createElement("script"), {text: "window.ran = true"}))""")
    assert page.evaluate("window.ran") is None
    assert "Content Security Policy" in page.complaints.pop()
