"""The page in a real browser, with no server and no network."""

import html
import json
import os
import re
import shutil
import subprocess

import pytest

from lightning_ext.report import write_report
from lightning_ext.writers import JSONLogger
from tests.report.runs import MARKUP, write_full_run

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FLAGS = """--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking
--disable-component-update --disable-sync --window-size=1300,5000 --virtual-time-budget=20000"""

# Uses the page as a reader would, and leaves what it saw in the document.
READER = """<script>
const problems = [];
addEventListener("error", (event) => problems.push(event.message));
addEventListener("unhandledrejection", (event) => problems.push(String(event.reason)));
addEventListener("securitypolicyviolation", (event) => problems.push(event.blockedURI));
console.warn = console.error = (...words) => problems.push(words.join(" "));
addEventListener("load", async () => {
  const find = (selector) => [...document.querySelectorAll(selector)];
  const texts = (selector) => find(selector).map((node) => node.textContent);
  const settle = () => new Promise((done) => setTimeout(done, 500));
  const seen = { problems };
  await settle();
  seen.marks = find(".plot").filter((plot) => plot.offsetParent)
    .map((plot) => plot.querySelectorAll(".js-line, .point, .hm image").length);
  seen.nav = texts("nav a");
  seen.labels = {
    legend: texts("#metrics .legendtext"), cells: texts("td"), findings: texts(".finding pre"),
    ticks: texts("#gradient-flow .xtick text, #test .xtick text"), settings: texts("dd"),
  };
  Plotly.Fx.hover(find("#test .plot")[0], { xval: 1, yval: 0 });
  await settle();
  seen.hover = texts("#test .hovertext").join();

  const layer = find(".layer .plot")[0];
  const reach = () => Math.max(...layer.data[0].y);
  seen.reach = [reach()];
  layer.emit("plotly_hover", { points: [{ pointIndex: 0 }] });
  await settle();
  seen.reach.push(reach());

  find("#loss button.log")[0].click();
  const filter = find(".chooser input")[0];
  filter.value = "HEAD";
  filter.dispatchEvent(new Event("input"));
  find(".chooser button:not([hidden])")[0].click();
  await settle();
  seen.scale = find("#loss .plot")[0].layout.yaxis.type;
  seen.choices = texts(".chooser button:not([hidden])");
  seen.chosen = texts(".layer:not([hidden]) figure:has(.js-line) figcaption span");
  seen.title = document.title;
  seen.requests = performance.getEntriesByType("resource").map((entry) => entry.name);
  document.body.replaceChildren(Object.assign(document.createElement("output"), {
    textContent: JSON.stringify(seen),
  }));
});
</script>"""

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH")


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("browser")
    page = write_report(write_full_run(JSONLogger(folder), text=MARKUP))
    page.write_bytes(page.read_bytes().replace(b"<title>", READER.encode() + b"<title>", 1))
    as_root = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    options = [*FLAGS.split(), *as_root, f"--user-data-dir={folder / 'profile'}", "--dump-dom"]
    result = subprocess.run(
        [CHROMIUM, *options, page.as_uri()], capture_output=True, encoding="utf-8", timeout=300
    )
    found = re.search("<body><output>(.*)</output>", result.stdout)
    assert found, result.stderr[-3000:]
    return json.loads(html.unescape(found[1]))


def test_every_chart_is_drawn_with_no_error_and_no_request(seen):
    assert len(seen["marks"]) >= 7
    assert all(seen["marks"])
    assert seen["problems"] == seen["requests"] == []
    assert seen["nav"][:2] == ["Findings", "Loss"]


def test_users_text_stays_text(seen):
    labels = seen["labels"]
    assert seen["title"] == "lightning_logs/version_0: run report"
    assert f"val/{MARKUP}" in labels["legend"]
    assert labels["findings"] == [f"No gradient reaches {MARKUP}."]
    assert MARKUP in labels["cells"]
    assert MARKUP in labels["settings"]
    assert sum(tick.endswith(MARKUP[-20:]) for tick in labels["ticks"]) == 2
    assert f"a predicted as {MARKUP}" in seen["hover"]


def test_the_controls_work(seen):
    assert seen["scale"] == "log"
    assert seen["choices"] == ["head"]
    assert seen["chosen"] == ["weights/head.weight"]


def test_pointing_at_a_step_shows_its_histogram(seen):
    last, first = seen["reach"]
    assert 2 < last / first < 8  # the values were scaled by their steps, 39 and 9
