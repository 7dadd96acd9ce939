"""Rendering a page in Chromium."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

OFFLINE_ARGUMENTS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
]
# For each figure: its caption, the marks in each panel, and its labels that are too small or clipped.
INSPECT_FIGURES_SCRIPT = """() => [...document.querySelectorAll("figure")].map(figure => {
    const svg = figure.querySelector("svg"), frame = svg.getBoundingClientRect();
    const unreadable = [...svg.querySelectorAll("text")].filter(text => {
        const box = text.getBoundingClientRect(), scale = frame.width / svg.viewBox.baseVal.width;
        return parseFloat(getComputedStyle(text).fontSize) * scale < 10 || box.left < frame.left - 2
            || box.right > frame.right + 2 || box.top < frame.top - 2 || box.bottom > frame.bottom + 2;
    });
    const marks = [...svg.querySelectorAll("[id^=axes_]")].map(
        axes => axes.querySelectorAll("path[clip-path], [clip-path] use, [clip-path] image").length);
    const caption = figure.querySelector("figcaption").firstChild.textContent.trim();
    return {caption, marks, unreadable: unreadable.map(text => text.textContent)};
})"""


@contextmanager
def open_page(path):
    """Yield the page `path` in Chromium. Then assert that it requested nothing, logged nothing and fits its window."""
    chromium = shutil.which("chromium")
    if not chromium:
        pytest.skip("the browser test needs chromium")
    requests = []
    events = []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=OFFLINE_ARGUMENTS)
        page = browser.new_page(viewport={"width": 1100, "height": 800})
        page.on("request", lambda request: requests.append(request.url))
        # The content security policy blocks a request before it is made, and logs that to the console.
        for event_name in "console", "pageerror", "dialog":
            page.on(event_name, lambda event: events.append(event))
        page.goto(path.as_uri())
        yield page
        width = page.evaluate("document.documentElement.scrollWidth")
        browser.close()
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [path.as_uri()]
    assert (events, width) == ([], 1100)


def read_page(path):
    """Assert that the report `path` is self-contained and legible, and return its text and figure captions."""
    with open_page(path) as page:
        figures = page.evaluate(INSPECT_FIGURES_SCRIPT)
        text = page.text_content("body")
        assert page.locator("script").count() == 0
    assert not [figure for figure in figures if figure["unreadable"] or not min(figure["marks"], default=0)]
    return text, [figure["caption"] for figure in figures]
