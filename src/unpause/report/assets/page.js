// Connects the controls to the charts and galleries.

// Strings among the children become text nodes, so nothing from a run is ever read as HTML.
function element(tag, className = "", ...children) {
  const made = document.createElement(tag);
  if (className) made.className = className;
  made.append(...children);
  return made;
}

function swatch(colour) {
  const dot = element("i");
  dot.style.background = colour;
  return dot;
}

const byId = (id) => document.getElementById(id);
const report = JSON.parse(byId("data").textContent);
const view = { shown: report.runs.map(() => true), log: false, smoothing: 0, zoom: null };
const charts = report.charts.map((chart) => new Chart(chart, report.runs, (zoom) => change({ zoom })));

// A run may log hundreds of metrics, so only charts near the window are drawn.
const near = new Set();
const stale = new Set(charts);

function drawStale() {
  for (const chart of near) if (stale.delete(chart)) chart.draw(view);
}

function change(choices = {}) {
  Object.assign(view, choices);
  charts.forEach((chart) => stale.add(chart));
  requestAnimationFrame(drawStale);
}

for (const chart of charts) {
  byId("charts").append(chart.element);
  new IntersectionObserver(
    (changes) => {
      if (changes.at(-1).isIntersecting) near.add(chart);
      else near.delete(chart);
      drawStale();
    },
    { rootMargin: "1500px" },
  ).observe(chart.element);
}

byId("galleries").append(...report.media.map((media) => gallery(media, report.runs)));

byId("log").onchange = ({ target }) => change({ log: target.checked });
byId("smoothing").oninput = ({ target }) => change({ smoothing: Number(target.value) });
byId("filter").oninput = ({ target }) => {
  for (const chart of charts) chart.element.hidden = !chart.name.toLowerCase().includes(target.value.toLowerCase());
  change();
};
document.querySelectorAll("#runs input").forEach((box, run) => {
  box.onchange = () => {
    view.shown[run] = box.checked;
    document.querySelectorAll(`[data-run="${run}"]`).forEach((part) => (part.hidden = !box.checked));
    change();
  };
});
addEventListener("resize", () => change());
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => change());
