"""`ckpt report` in Chromium. With PICTURE=PATH, the manual's picture is written there."""

import os
from pathlib import Path

import pytest

from tests.support.commands import succeeded
from tests.support.pasts import broken_store, leave, play_a_day
from tests.support.platforms import elsewhere
from tests.support.servers import ThreadServer
from tests.support.spools import put
from tests.system.browser.chromium import chromium

pytestmark = pytest.mark.slow

SCRIPT = "<script>alert(1)</script>"
# Each would break out of a title, an attribute, a style or text. Nothing answers at such a URL.
MARKUP = f"{SCRIPT}</title></style>\"'><img src=x.png onerror=alert(2)><link rel=stylesheet href=x>"
OPEN_ALL = "document.querySelectorAll('details').forEach(each => each.open = true)"
# WCAG's ratio, for the text that has the least of it against what lies behind it.
LEAST_CONTRAST = """(() => {
  const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(n => n / 255)
    .map(n => n <= 0.04045 ? n / 12.92 : ((n + 0.055) / 1.055) ** 2.4)
    .reduce((sum, n, i) => sum + n * [0.2126, 0.7152, 0.0722][i], 0.05);
  const behind = e => (c => c == 'rgba(0, 0, 0, 0)' ? behind(e.parentElement) : c)(
    getComputedStyle(e).backgroundColor);
  return Math.min(...[...document.body.querySelectorAll('*')]
    .filter(e => [...e.childNodes].some(node => node.nodeType == Node.TEXT_NODE))
    .map(e => light(getComputedStyle(e).color) / light(behind(e))).map(r => Math.max(r, 1 / r)));
})()"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def report(server, path, *arguments):
    admin = {"CKPT_TOKEN": server.token("root", admin=True)}
    succeeded(server.ckpt("report", *arguments, "--output", path, env=admin))
    return path


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("day")
    with ThreadServer(folder / "spool", "--quota", "40M") as server:
        play_a_day(server, size=1 << 20)
        site, job = folder / "site.html", folder / "job.html"
        return {"site": report(server, site), "job": report(server, job, "alice/climate")}


def test_the_browser_would_show_a_script_and_a_request(browser, tmp_path):
    (page := tmp_path / "page.html").write_text(f"<img src=x.png>{SCRIPT}")
    assert {"dialog", (tmp_path / "x.png").as_uri()} <= {*browser.open(page)}


def test_markup_in_any_name_runs_no_script_and_makes_no_request(browser, server, tmp_path):
    # A slash ends the owner, so as it is typed this is the job `script>` of another owner.
    jobs = [SCRIPT, f"alice/{SCRIPT}", f"alice/{MARKUP}", "alice/" + "long" * 250]
    for job in jobs:
        owner = job.partition("/")[0]
        with elsewhere(server, owner, host=MARKUP, os=MARKUP) as client:
            run = client.start(job)
            put(client, job, label=MARKUP, meta={MARKUP: MARKUP})
            broken_store(server, job, owner)
            leave(client, run, "failed", MARKUP)
    for job in [None, *jobs]:
        page = report(server, tmp_path / "page.html", *[job] * bool(job))
        assert browser.open(page, width=360) == []
        browser.evaluate(OPEN_ALL)
        assert browser.evaluate("document.querySelectorAll('script, img, [onerror]').length") == 0
        shown = browser.evaluate("document.body.innerText")
        assert all(text in shown for text in (MARKUP, *([job] if job else jobs)))
        assert browser.evaluate("document.documentElement.scrollWidth") == 360


@pytest.mark.parametrize("name", ["site", "job"])
def test_it_is_legible_in_light_and_dark_and_on_a_phone(browser, pages, name):
    grounds = set()
    for width, scheme in ((1200, "light"), (320, "dark")):
        assert browser.open(pages[name], width, scheme) == []
        verdict = "document.querySelector('.banner h2').getBoundingClientRect().bottom"
        assert browser.evaluate(verdict) < 400
        browser.evaluate(OPEN_ALL)
        assert browser.evaluate("document.documentElement.scrollWidth") == width
        assert 4.5 <= browser.evaluate(LEAST_CONTRAST) <= 21
        grounds.add(browser.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(grounds) == 2


def test_a_screen_reader_is_told_each_level_and_a_link_leads_to_its_jobs(browser, pages):
    browser.open(pages["site"], width=1000)
    if picture := os.environ.get("PICTURE"):
        bottom = "document.querySelector('.card').getBoundingClientRect().bottom"
        Path(picture).write_bytes(browser.screenshot(round(browser.evaluate(bottom)) + 12))
    nodes = browser.devtools("Accessibility.getFullAXTree")["nodes"]
    images = {each["name"]["value"] for each in nodes if each["role"]["value"] == "image"}
    assert images > {"At risk", "To check", "Saved", "Finished"}
    assert "" not in images
    browser.evaluate("document.querySelectorAll('details').forEach(each => each.open = false)")
    browser.click(".chips li:last-child a")
    assert "carol/llm-7b" in browser.evaluate("document.querySelector('details[open]').innerText")
