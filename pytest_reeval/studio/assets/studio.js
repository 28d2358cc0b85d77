// This script adds the theme, filters, keys and live updates. The pages can be read without it.
"use strict";

const POLL_MS = 2000;
const one = (selector, within = document) => within.querySelector(selector);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const root = document.documentElement;
const clock = new Intl.DateTimeFormat(undefined, { dateStyle: "medium", timeStyle: "medium" });

// A browser may refuse storage, as to a file on disk. The theme then lasts for one page.
function storage(use) {
  try { return use(localStorage); } catch { return null; }
}

root.dataset.theme = storage((kept) => kept.getItem("reeval-theme")) ?? "";

function switchTheme() {
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const theme = (root.dataset.theme || system) === "dark" ? "light" : "dark";
  root.dataset.theme = theme === system ? "" : theme;
  storage((kept) => kept.setItem("reeval-theme", root.dataset.theme));
}

// The address holds the filter, so that a filtered page can be linked to.
function setFilter(name, value) {
  const url = new URL(location);
  value ? url.searchParams.set(name, value) : url.searchParams.delete(name);
  history.replaceState(null, "", url);
  filter();
}

function filter() {
  if (!one("#search")) return;
  const asked = new URLSearchParams(location.search);
  const text = asked.get("q") ?? "", only = asked.get("only") ?? "";
  const words = text.toLowerCase().split(/\s+/).filter(Boolean), items = all("[data-item]");
  if (one("#search").value !== text) one("#search").value = text;
  for (const button of all("[data-only]")) button.setAttribute("aria-pressed", button.dataset.only === only);
  for (const item of items) {
    const content = words.length ? item.textContent.toLowerCase() : "";
    const isOfKind = !only || item.dataset.item.split(" ").includes(only);
    item.hidden = !isOfKind || !words.every((word) => content.includes(word));
  }
  for (const row of all("[data-follows]")) row.hidden = document.getElementById(row.dataset.follows).hidden;
  const shown = items.filter((item) => !item.hidden).length;
  one("#matches").textContent = only || words.length ? `${shown} of ${items.length}` : "";
}

function offerComparison() {
  const link = one("#compare"), [head, base, more] = all(".tick :checked").map((box) => box.value);
  if (base && !more) link.href = `runs/${head}/compare/${base}.html`;
  else link?.removeAttribute("href");
}

function unfold() {
  const every = all("main details"), open = every.some((details) => !details.open);
  for (const details of every) details.open = open;
}

function reveal() {
  const target = document.getElementById(location.hash.slice(1));
  const details = target?.matches("li") ? one("details", target) : target?.closest("details");
  if (details) details.open = true;
  target?.scrollIntoView();
}

function move(step) {
  const stops = all("[data-stop]").filter((stop) => stop.checkVisibility() && !stop.matches("a:not([href])"));
  stops[Math.max(0, stops.indexOf(document.activeElement) + step)]?.focus();
}

function dress() {
  for (const time of all("time")) time.textContent = clock.format(new Date(time.dateTime));
  filter();
  offerComparison();
}

async function follow(shown) {
  while (one("main[data-live]")) {
    await new Promise((resolve) => setTimeout(resolve, POLL_MS));
    if (document.hidden || getSelection().type === "Range") continue;
    const html = await fetch(location.pathname).then((response) => response.text()).catch(() => "");
    const fresh = one("main", new DOMParser().parseFromString(html, "text/html"));
    one("#offline").hidden = Boolean(fresh);
    if (fresh && fresh.outerHTML !== shown) {
      shown = fresh.outerHTML;
      replaceMain(fresh);
    }
  }
}

// An update keeps whatever the reader has opened, closed, ticked or focused.
function replaceMain(fresh) {
  const focused = document.activeElement, old = one("main");
  for (const was of all("details[id], input[id]", old)) {
    const now = one(`#${CSS.escape(was.id)}`, fresh);
    if (now) Object.assign(now, { open: was.open, checked: was.checked });
  }
  old.replaceWith(fresh);
  dress();
  const again = document.getElementById(focused.id);
  again?.focus({ preventScroll: true });
  if (again?.id === "search") again.setSelectionRange(focused.selectionStart, focused.selectionEnd);
}

addEventListener("click", ({ target }) => {
  if (target.matches("[data-only]")) setFilter("only", target.dataset.only);
  if (target.id === "theme") switchTheme();
  if (target.id === "unfold") unfold();
});

addEventListener("input", ({ target }) => {
  target.id === "search" ? setFilter("q", target.value) : offerComparison();
});

addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (event.metaKey || ((event.ctrlKey || event.altKey) && !event.getModifierState("AltGraph"))) return;
  if (target.id === "search") {
    if (key === "Escape") target.blur();
    if (key === "Enter") move(1);
    return;
  }
  const control = all("[data-key]").find((each) => each.dataset.key === key);
  if (key === "j" || key === "k") move(key === "j" ? 1 : -1);
  else if (control) control.id === "search" ? control.focus() : control.click();
  else return;
  event.preventDefault();
});

addEventListener("hashchange", reveal);
addEventListener("DOMContentLoaded", () => {
  follow(one("main[data-live]")?.outerHTML);
  dress();
  reveal();
});
