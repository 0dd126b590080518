// One chart for each metric. `view` is what the reader has chosen: {shown, log, smoothing, zoom}.

const CHART_HEIGHT = 240;
const TOOLTIP_ROWS = 12;
const FEW_POINTS = 30;
const WIDEST_SMOOTHING = 0.05; // of the steps in view

function formatValue(value) {
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(5));
  return size && (size < 1e-3 || size >= 1e6) ? rounded.toExponential() : String(rounded);
}

function nearestIndex(steps, step) {
  let [low, high] = [0, steps.length - 1];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (steps[middle] < step) low = middle;
    else high = middle;
  }
  return step - steps[low] <= steps[high] - step ? low : high;
}

// Weights fade with the distance in steps, so runs that log at different rates are smoothed alike.
// Both directions count, so the smooth curve does not lag.
function smooth([steps, values], reach) {
  const sums = [...values];
  const weights = values.map(() => 1);
  for (const direction of [1, -1]) {
    let [sum, weight] = [0, 0];
    for (let i = direction > 0 ? 1 : steps.length - 2; i >= 0 && i < steps.length; i += direction) {
      const fade = Math.exp(-Math.abs(steps[i] - steps[i - direction]) / reach);
      sum = (sum + values[i - direction]) * fade;
      weight = (weight + 1) * fade;
      sums[i] += sum;
      weights[i] += weight;
    }
  }
  return [steps, sums.map((sum, i) => sum / weights[i])];
}

function keep([steps, values], test) {
  return [steps.filter((step, i) => test(step, values[i])), values.filter((value, i) => test(steps[i], value))];
}

function extent(lists) {
  let [low, high] = [Infinity, -Infinity];
  for (const list of lists) for (const value of list) [low, high] = [Math.min(low, value), Math.max(high, value)];
  return low <= high ? [low, high] : [1, 1];
}

// Multiples of 1, 2 or 5 times a power of ten, about five of them.
function roundNumbers(low, high, leastStep = 0) {
  const power = 10 ** Math.floor(Math.log10((high - low) / 6));
  const step = Math.max(leastStep, power * [1, 2, 5, 10].find((times) => (high - low) / (power * times) <= 6));
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

// Maps values to heights from 0 to 1. uPlot's own scales lose their ticks past 1e17, and a diverging loss goes there.
function valueScale([low, high], log) {
  const warp = log ? Math.log10 : Number;
  const margin = (warp(high) - warp(low)) * 0.05 || Math.abs(warp(high)) * 0.1 || 1;
  const [bottom, top] = [warp(low) - margin, warp(high) + margin];
  let ticks = roundNumbers(bottom, top, log ? 1 : 0);
  if (log && top - bottom > 2.5) ticks = ticks.map((power) => 10 ** power);
  else if (log && top - bottom < 0.9) ticks = roundNumbers(10 ** bottom, 10 ** top);
  else if (log) ticks = [Math.floor(bottom), ...ticks].flatMap((power) => [1, 2, 5].map((times) => times * 10 ** power));
  const height = (value) => (warp(value) - bottom) / (top - bottom);
  return { height, ticks: ticks.filter((tick) => height(tick) >= 0 && height(tick) <= 1) };
}

class Chart {
  constructor({ name, curves }, runs, onZoom) {
    Object.assign(this, { name, curves, runs, onZoom });
    this.note = element("small");
    this.element = element("div", "card chart", element("h3", "", name, " ", this.note));
    this.element.style.minHeight = `${CHART_HEIGHT + 30}px`;
  }

  draw(view) {
    const curves = this.curves.filter((curve) => view.shown[curve.run]);
    const [first, last] = view.zoom ?? extent(curves.flatMap((curve) => [curve.points[0], curve.nonFinite]));
    const log = view.log && curves.some((curve) => curve.points[1].some((value) => value > 0));
    const drawable = (points) => (log ? keep(points, (_, value) => value > 0) : points);
    const reach = view.smoothing ** 2 * WIDEST_SMOOTHING * (last - first);
    this.lines = curves.map((curve) => ({
      ...this.runs[curve.run],
      nonFinite: curve.nonFinite,
      raw: drawable(curve.points),
      smoothed: reach ? drawable(smooth(curve.means ?? curve.points, reach)) : null,
    }));
    const dropped = this.lines.some((line, i) => line.raw[0].length < curves[i].points[0].length);
    this.note.textContent = dropped ? "values above 0 only" : view.log && !log ? "linear: no value above 0" : "";

    const series = [
      ...this.lines.map((line) => [line.raw, line.colour + (line.smoothed ? "38" : "")]),
      ...this.lines.filter((line) => line.smoothed).map((line) => [line.smoothed, line.colour]),
    ].filter(([[steps]]) => steps.length);
    // A line that only passes through the window counts too.
    const inView = ([steps, values]) =>
      values.filter((_, i) => (steps[i + 1] ?? steps[i]) >= first && (steps[i - 1] ?? steps[i]) <= last);
    this.scale = valueScale(extent(series.map(([points]) => inView(points))), log);

    this.plot?.destroy();
    if (!series.length) series.push([[[first - 1], [1]], "transparent"]); // uPlot needs one to draw its axes.
    this.plot = new uPlot(
      this.options(series, first < last ? [first, last] : [first - 1, last + 1]),
      [null, ...series.map(([[steps, values]]) => [steps, values.map(this.scale.height)])],
      this.element,
    );
    this.plot.over.addEventListener("dblclick", () => this.onZoom(null));
  }

  options(series, steps) {
    const style = getComputedStyle(this.element);
    const axis = {
      stroke: style.getPropertyValue("--faint"),
      font: `11px ${style.fontFamily}`,
      grid: { stroke: style.getPropertyValue("--rule"), width: 1 },
      ticks: { show: false },
    };
    const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 7 });
    return {
      mode: 2, // Each series has its own steps.
      width: this.element.clientWidth,
      height: CHART_HEIGHT,
      padding: [10, 20, 0, 0],
      legend: { show: false },
      cursor: { y: false, points: { show: false }, dataIdx: () => null, drag: { x: true, y: false, setScale: false } },
      scales: { x: { time: false, range: () => steps }, y: { range: () => [0, 1] } },
      axes: [
        {
          ...axis,
          size: 30,
          splits: () => roundNumbers(...steps, 1),
          values: (_, ticks) => ticks.map(compact.format),
        },
        {
          ...axis,
          size: 62,
          splits: () => this.scale.ticks.map(this.scale.height),
          values: () => this.scale.ticks.map(formatValue),
        },
      ],
      series: [
        {},
        ...series.map(([, stroke]) => ({
          stroke,
          width: 1.5,
          pxAlign: 0,
          paths: uPlot.paths.linear(),
          facets: [{ scale: "x" }, { scale: "y" }],
        })),
      ],
      hooks: {
        draw: [(plot) => this.drawMarks(plot)],
        setCursor: [(plot) => this.hover(plot)],
        setSelect: [(plot) => this.zoomToSelection(plot)],
      },
    };
  }

  drawMarks(plot) {
    const { ctx: pen, bbox: box } = plot;
    const pixel = uPlot.pxRatio;
    const inView = (step) => step >= plot.scales.x.min && step <= plot.scales.x.max;
    const across = (step) => plot.valToPos(step, "x", true);
    pen.save();
    Object.assign(pen, { lineWidth: pixel, font: `${14 * pixel}px sans-serif`, textAlign: "center", textBaseline: "middle" });
    for (const line of this.lines) {
      pen.strokeStyle = pen.fillStyle = line.colour;
      pen.setLineDash([3 * pixel, 4 * pixel]);
      pen.beginPath();
      for (const step of line.restarts.filter(inView)) {
        pen.moveTo(across(step), box.top);
        pen.lineTo(across(step), box.top + box.height);
      }
      pen.stroke();
      for (const step of line.nonFinite.filter(inView)) pen.fillText("×", across(step), box.top);
      const [steps, values] = keep(line.raw, inView);
      for (const [i, step] of steps.length <= FEW_POINTS ? steps.entries() : []) {
        pen.beginPath();
        pen.arc(across(step), plot.valToPos(this.scale.height(values[i]), "y", true), 2.2 * pixel, 0, 2 * Math.PI);
        pen.fill();
      }
    }
    pen.restore();
  }

  zoomToSelection(plot) {
    const { left, width } = plot.select;
    // After this event, since the new zoom replaces the plot that is handling it.
    if (width > 4) setTimeout(this.onZoom, 0, [plot.posToVal(left, "x"), plot.posToVal(left + width, "x")]);
  }

  hover(plot) {
    const tooltip = document.getElementById("tooltip");
    const { left, top } = plot.cursor;
    plot.over.querySelectorAll(".dot").forEach((dot) => dot.remove());
    tooltip.hidden = true;
    if (!(left >= 0)) return;

    const step = plot.posToVal(left, "x");
    const hits = this.lines
      .filter((line) => line.raw[0].length)
      .map((line) => {
        const index = nearestIndex(line.raw[0], step);
        const [at, value] = [line.raw[0][index], line.raw[1][index]];
        const [x, y] = [plot.valToPos(at, "x"), plot.valToPos(this.scale.height(value), "y")];
        return { line, at, value, x, y, distance: Math.hypot(x - left, y - top) };
      })
      .sort((a, b) => a.distance - b.distance)
      .slice(0, TOOLTIP_ROWS)
      .sort((a, b) => b.value - a.value);
    const rows = hits.map(({ line, at, value, x, y }) => {
      const dot = swatch(line.colour);
      dot.className = "dot";
      Object.assign(dot.style, { left: `${x}px`, top: `${y}px` });
      plot.over.append(dot);
      const mean = line.smoothed?.[1][nearestIndex(line.smoothed[0], at)];
      const where = `step ${at.toLocaleString("en")}` + (mean === undefined ? "" : `, smoothed ${formatValue(mean)}`);
      return element(
        "tr",
        "",
        element("td", "", swatch(line.colour), line.name),
        element("td", "number", formatValue(value)),
        element("td", "", element("small", "", where)),
      );
    });
    tooltip.replaceChildren(element("table", "", ...rows));
    tooltip.hidden = !rows.length;

    const area = plot.over.getBoundingClientRect();
    // Below the chart, or else above it, so that it hides none of the curves.
    const { offsetWidth: width, offsetHeight: height } = tooltip;
    const x = Math.min(area.left + left - width / 2, document.documentElement.clientWidth - width - 4);
    const y = area.bottom + 28 + height < innerHeight ? area.bottom + 28 : area.top - height - 8;
    Object.assign(tooltip.style, { left: `${Math.max(x, 4)}px`, top: `${Math.max(y, 4)}px` });
  }
}
