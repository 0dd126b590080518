"""The page in a real browser. Needs `chromium` and `chromedriver` on the PATH."""

import json
import math

import pytest
from PIL import Image
from report.browser import CHROMIUM, DRIVER, start_chromium
from report.folders import best, launch, losses, timing, write_run
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.support.wait import WebDriverWait

from unpause.cli.main import main

pytestmark = pytest.mark.skipif(not (CHROMIUM and DRIVER), reason="needs chromium and chromedriver")

MARKUP = """<img src=x onerror="document.title='ran'"><!--<script>{{7*7}}"""
NOTE = f"</script></pre>{MARKUP}"
EXTREMES = {"huge": [1, 1e35], "tiny": [1e-40, 1e-30], "flat": [0, 0], "negative": [-1, -2], "nan": [math.nan] * 2}


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    root = tmp_path_factory.mktemp("report")
    long = [90.0 if step == 5000 else 1.0 + step % 2 for step in range(1, 10_001)]
    extremes = [row for name, values in EXTREMES.items() for row in losses(values, name)]
    first = write_run(
        root / "first",
        metrics=losses(long) + extremes,
        best=best(1.0, "train/loss"),
        launches=[launch(ended=None), launch(2500)],
        timings=[timing(0, 4, 10, training=3, data=1)],
    )
    second = write_run(root / MARKUP, settings={NOTE: NOTE}, metrics=losses([3] * 10) + losses([1, 2], NOTE))
    (first.media / "samples").mkdir(parents=True)
    for step in 1, 2, 3:
        Image.new("RGB", (step, 1)).save(first.media / "samples" / f"step-{step:08d}.png")
    (second.media / MARKUP).mkdir(parents=True)
    (second.media / MARKUP / "step-00000001.txt").write_text(NOTE)
    assert main(["report", str(first.path), str(second.path), "-o", str(root / "page.html")]) == 0
    return (root / "page.html").as_uri()


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with start_chromium(tmp_path_factory.mktemp("profile")) as chromium:
        yield chromium


class Page:
    def __init__(self, browser):
        self.browser = browser

    def one(self, selector):
        return self.browser.find_element("css selector", selector)

    def texts(self, selector):
        return [found.get_attribute("textContent") for found in self.browser.find_elements("css selector", selector)]

    def value(self, expression):
        """Once the page has drawn whatever it has to."""
        settled = "const done = arguments[0]; setTimeout(() => requestAnimationFrame(() => setTimeout(done, 50)), 50)"
        self.browser.execute_async_script(settled)
        return self.browser.execute_script(f"return {expression}")


@pytest.fixture
def page(browser, address):
    """Whatever a test does with it, the page must log no error and ask for nothing outside itself."""
    browser.get(address)
    WebDriverWait(browser, 60).until(lambda _: browser.execute_script("return stale.size === 0"))
    yield Page(browser)
    assert browser.get_log("browser") == []
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    requests = [event["params"] for event in events if event["method"] == "Network.requestWillBeSent"]
    asked = {request["request"]["url"] for request in requests if request["documentURL"].startswith("file:")}
    assert len({url for url in asked if not url.startswith("data:")}) == 1, asked


def test_hovering_over_a_thinned_spike_tells_its_value_and_step(page):
    ActionChains(page.browser).move_to_element(page.one(".u-over")).perform()
    assert page.value("document.querySelectorAll('#tooltip tr').length") == 2
    assert page.texts("#tooltip tr:first-child td") == ["first", "90", "step 5,000"]


def test_a_restart_is_drawn_at_its_step(page):
    inked = """{const plot = charts[0].plot, x = Math.floor(plot.valToPos(STEP, "x", true));
      const strip = new OffscreenCanvas(3, 100).getContext("2d");
      strip.drawImage(plot.ctx.canvas, 1 - x, -plot.bbox.top);
      const pixels = strip.getImageData(0, 0, 3, 100).data;
      return pixels.some((red, i) => i % 4 === 0 && pixels[i + 2] > red + 60)}"""
    assert [page.value(f"(() => {inked.replace('STEP', step)})()") for step in ("2500", "3500")] == [True, False]


def test_the_log_scale_spreads_ratios_evenly_and_every_chart_keeps_an_axis(page):
    heights = "[1, 9, 81].map(charts[0].scale.height)"
    low, middle, high = page.value(heights)
    assert (middle - low) / (high - low) == pytest.approx(0.1)
    assert min(page.value("charts.map((chart) => chart.scale.ticks.length)")) >= 2
    page.one("#log").click()
    low, middle, high = page.value(heights)
    assert (middle - low) / (high - low) == pytest.approx(0.5)
    assert min(page.value("charts.map((chart) => chart.scale.ticks.length)")) >= 2


def test_smoothing_adds_the_mean_and_leaves_the_raw_curve(page):
    page.one("#smoothing").send_keys(Keys.END)
    line = page.value("charts[0].lines[0]")
    assert line["smoothed"][1][100] == pytest.approx(1.5, abs=0.01) and max(line["raw"][1]) == 90


def test_dragging_zooms_and_a_double_click_returns(page):
    ActionChains(page.browser).drag_and_drop_by_offset(page.one(".u-over"), 60, 0).perform()
    assert 4900 < page.value("charts[0].plot.scales.x.min") < 5100
    ActionChains(page.browser).double_click(page.one(".u-over")).perform()
    assert page.value("charts[0].plot.scales.x.min") == 1


def test_a_run_can_be_hidden_and_metrics_filtered(page):
    page.one("#runs input").click()
    assert page.value("charts[0].lines.map((line) => line.name)") == [MARKUP]
    page.one("#filter").send_keys("LOSS")
    assert page.value("charts.filter((chart) => !chart.element.hidden).map((chart) => chart.name)") == ["train/loss"]


def test_the_slider_steps_through_the_pictures(page):
    width = "document.querySelector('.gallery img').naturalWidth"
    assert page.value(width) == 3
    page.one(".gallery input:not([hidden])").send_keys(Keys.LEFT)
    assert page.value(width) == 2 and "step 2" in page.texts(".gallery output")


def test_names_and_values_stay_text(page):
    assert page.browser.title == "2 runs · unpause"
    assert page.value("document.images.length") == 1
    assert MARKUP in page.texts("#runs label")
    assert NOTE in page.texts("#settings td") and NOTE in page.texts("#settings th")
    assert NOTE in page.texts(".gallery pre") and f"{NOTE} " in page.texts(".chart h3")
