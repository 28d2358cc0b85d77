import json
import re

from pytest_reeval.studio import paths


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


def test_a_link_to_a_tool_call_opens_it(page, visit, expect, shop):
    visit(paths.tab(shop.attempt("greets", "plain")[0]) + "#event-2")

    expect(page.get_by_text("looked around", exact=True)).to_be_visible()


def test_markup_from_an_agent_is_text(page, visit, expect, shop, markup):
    folder, _ = shop.attempt("markup")
    for tab in ("transcript", "checks", "diff"):
        visit(paths.tab(folder, tab))
        expect(page.locator("section")).to_contain_text(markup)
        expect(page.locator("main :is(img, script)")).to_have_count(0)
    expect(page.locator(".patch summary code")).to_have_text("<b>é x.html")
    visit(paths.tab(folder))
    expect(page.locator(".text p")).to_have_text(markup + r"\u202e")
