def test_an_evals_history_marks_drift(page, expect):
    expect(page.locator("tbody tr").first).to_contain_text("drift: ")
    page.get_by_role("link", name="Evals").click()
    page.get_by_role("button", name="Drift").click()
    page.locator("tbody th a:visible").click()

    expect(page.locator("h1")).to_contain_text("test_explains")
    expect(page.locator(".chart .drift title")).to_contain_text("harness")
    heights = page.locator(".chart circle").evaluate_all("all => all.map(c => c.cy.baseVal.value)")
    assert heights == [30, 190]
