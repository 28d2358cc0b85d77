from pytest_reeval.studio import paths
from pytest_reeval.studio.tabs import TABS


def test_a_filter_is_in_the_link(page, visit, expect, shop):
    visit(paths.run(shop.last.id))
    page.keyboard.press("/")
    page.keyboard.type("HOUSE greet")
    page.reload()

    expect(page.locator(".eval:visible h2")).to_have_text(["test_greets"])
    expect(page.locator(".grid tbody th:visible")).to_have_text(["test_greets"])
    expect(page.locator("#matches")).to_have_text("1 of 5")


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
