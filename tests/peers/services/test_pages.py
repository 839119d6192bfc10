"""Headless Chromium opens both reports. `SCREENSHOTS=folder` keeps pictures of them."""

import json
import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

from project import Project, rows, wait_until

ATTACK = "</script><script>document.title='taken'</script><img src=x onerror=\"document.title='taken'\"><!--"
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
# How many pixels of each chart are in a strong colour, which the axes and the grid are not.
COLOURED_PIXELS = """() => [...document.querySelectorAll("canvas")].map((canvas) => {
  const { data } = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height);
  let count = 0;
  for (let i = 0; i < data.length; i += 4) count += data[i + 3] > 200 && Math.abs(data[i] - data[i + 2]) > 60;
  return count;
})"""


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("pages"))
    text = json.dumps(ATTACK)
    (project.folder / "sweep.toml").write_text(
        f"extends = 'a.toml'\ncurriculum.stages.{text.replace('.', '')} = {{ start_step = 5, tasks = ['all'] }}\n"
        f"reward.terms.{text.replace('.', '')} = {{ type = 'expr', value = '1' }}\n"
        f"sweep = {{ grid.seed = [1, 2], cells = [{{ name = {text} }}, {{ name = 'plain', lora.r = 2 }}] }}\n"
    )
    project.runner("sweep", "sweep.toml", "--out", "out")
    [run] = (project.folder / "out").glob("name-script*seed-1*/")
    shutil.copy(run / "report.html", project.folder / "written.html")
    # A model this small cannot be made to write the attack.
    episodes = rows(run / "episodes.jsonl")
    for episode in episodes:
        episode["solved"], episode["turns"][0]["completion"] = episode["step"] > 0, ATTACK
    (project.folder / "compared.html").write_text(project.runner("compare", "out", "--format", "html").stdout)
    (run / "episodes.jsonl").write_text("".join(json.dumps(episode) + "\n" for episode in episodes))
    (project.folder / "attacked.html").write_text(project.runner("show", run, "--html").stdout)
    return project.folder


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)


@pytest.mark.parametrize(("scheme", "background"), [("light", "rgb(255, 255, 255)"), ("dark", "rgb(20, 23, 27)")])
@pytest.mark.parametrize(("name", "charts"), [("written", 8), ("attacked", 8), ("compared", 7)])
def test_a_page_draws_with_no_error_and_no_request(pages, browser, name, charts, scheme, background):
    page, messages, requests = browser.new_page(color_scheme=scheme), [], []
    page.on("console", lambda message: messages.append(message.text))
    page.on("pageerror", lambda error: messages.append(str(error)))
    page.on("request", lambda request: requests.append(request.url))
    address = (pages / f"{name}.html").as_uri()
    page.goto(address)
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=f"{folder}/{name}-{scheme}.png", full_page=True)
    page.locator(".u-over").first.hover()
    page.locator(".u-series:not(.edge) th").nth(1).dblclick()
    page.set_viewport_size({"width": 400, "height": 800})
    # Playwright's own `wait_for_function` polls with `eval`, which the page's content policy forbids.
    wait_until(lambda: page.evaluate("document.documentElement.scrollWidth <= 400"))

    assert (messages, requests) == ([], [address])
    pixels = page.evaluate(COLOURED_PIXELS)
    assert len(pixels) == charts and min(pixels) > 50
    assert page.evaluate("getComputedStyle(document.body).backgroundColor") == background
    assert page.title() != "taken" and page.locator("img").count() == 0 and page.locator("script").count() == 2
    assert ATTACK[:40] in page.locator("main").inner_text()
    if name == "attacked":
        assert page.locator("details.task[open] pre.answer").all_inner_texts() == [ATTACK, ATTACK]
    page.close()
