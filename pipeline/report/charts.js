// The page's charts. Each function gives Plotly's traces and layout, and `drawWhenSeen` draws them.
"use strict";

const theme = getComputedStyle(document.body);
const color = (name) => theme.getPropertyValue(`--${name}`).trim();
const LINE_COLORS = { clip: color("blue"), means: color("green"), pca: color("purple") };

// Plotly reads tags in its labels, so users' text goes in as entities.
const plain = (text) => text.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");
const axis = (title, more) => ({
  title: { text: title, standoff: 6 }, gridcolor: color("line"), zeroline: false, automargin: true, fixedrange: true, ...more,
});

const waiting = new Map();
const watcher = new IntersectionObserver(
  (entries) => entries.filter((entry) => entry.isIntersecting).forEach((entry) => draw(entry.target)),
  { rootMargin: "300px" },
);
addEventListener("beforeprint", () => [...waiting.keys()].forEach(draw));

function drawWhenSeen(element, chart) {
  waiting.set(element, chart);
  watcher.observe(element);
}

function draw(element) {
  if (!waiting.has(element)) return;
  const [traces, layout] = waiting.get(element)();
  discard(element);
  const font = { family: theme.fontFamily, size: 11, color: color("soft") };
  const common = { font, margin: { l: 4, r: 4, t: 4, b: 4 }, showlegend: false, dragmode: false };
  Plotly.newPlot(element, traces, { ...common, ...layout }, { displayModeBar: false, responsive: true });
}

function discard(element) {
  waiting.delete(element);
  watcher.unobserve(element);
  Plotly.purge(element);
}

// A log axis has no place for 0, so exact results stand on a floor of their own.
function errorAxis(errors, title) {
  const exact = errors.includes(0), positive = errors.filter((error) => error > 0);
  const bottom = Math.floor(Math.log10(Math.min(...positive, exact ? 0.1 : Infinity))) - exact;
  const top = Math.max(Math.ceil(Math.log10(Math.max(...positive, 10 ** bottom))), bottom + 1);
  const stride = Math.ceil((top - bottom) / 7), powers = [];
  for (let power = bottom; power <= top; power += stride) powers.push(power);
  const label = (power) => (exact && power === bottom ? "exact" : power < -4 ? `1e${power}` : `${Number(`1e${power}`)}`);
  const pad = (top - bottom) / 12;
  return {
    place: (error) => error || 10 ** bottom,
    ends: [10 ** bottom, 10 ** top],
    axis: axis(title, {
      type: "log", range: [bottom - pad, top + pad], tickvals: powers.map((power) => 10 ** power), ticktext: powers.map(label),
    }),
  };
}

function curveChart({ curve, current }) {
  // Rows that were packed under an earlier fit are new rows themselves.
  const onNewRows = current.reused ? null : current.held_out_error;
  const marks = [
    { name: "this run", error: onNewRows ?? current.error, symbol: "circle-open", size: 16 },
    { name: "its packed rows", error: current.differs && !current.reused ? current.error : null, symbol: "x-thin-open", size: 8 },
  ].filter((mark) => mark.error !== null);
  const errors = errorAxis([...curve.map((point) => point.held_out_error), ...marks.map((mark) => mark.error)], "error on new rows");
  const hover = (label, bytes, error) => `${plain(label)}<br>${bytes} bytes, error ${error.toPrecision(3)}`;
  const lines = [...new Set(curve.map((point) => point.line))].map((name) => {
    const points = curve.filter((point) => point.line === name), own = points[0].own;
    const tint = own ? color("orange") : LINE_COLORS[name] ?? color("ink");
    return {
      x: points.map((point) => point.bytes),
      y: points.map((point) => errors.place(point.held_out_error)),
      hovertext: points.map((point) => hover(point.flags, point.bytes, point.held_out_error)),
      name: plain(name), mode: "lines+markers", line: { color: tint, width: own ? 3 : 1.5 }, zorder: Number(own),
    };
  });
  const marked = marks.map(({ name, error, symbol, size }) => ({
    x: [current.bytes], y: [errors.place(error)], hovertext: [hover(name, current.bytes, error)],
    name, mode: "markers", marker: { symbol, size, color: color("orange"), line: { width: 2.5 } }, zorder: 1,
  }));
  return [[...lines, ...marked].map((trace) => ({ ...trace, hoverinfo: "text", cliponaxis: false })), {
    showlegend: true,
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", itemclick: false, itemdoubleclick: false },
    xaxis: axis("bytes a row", { range: [0, 1.06 * Math.max(current.bytes, ...curve.map((point) => point.bytes))] }),
    yaxis: errors.axis,
  }];
}

function driftChart({ drift }) {
  const features = drift.filter((feature) => !feature.error.includes(null)).reverse();
  const errors = errorAxis([...features.flatMap((feature) => feature.error), 0.1], "error now");
  return [[
    { x: errors.ends, y: errors.ends, mode: "lines", line: { color: color("soft"), width: 1, dash: "dot" }, hoverinfo: "skip" },
    {
      x: features.map((feature) => errors.place(feature.error[0])),
      y: features.map((feature) => errors.place(feature.error[1])),
      hovertext: features.map((feature) => `${plain(feature.name)}<br>${feature.error.join(" → ")}`),
      hoverinfo: "text",
      mode: "markers",
      marker: { size: 8, opacity: 0.8, color: features.map((feature) => color(feature.drifted ? "orange" : "blue")) },
    },
  ], { xaxis: { ...errors.axis, title: { text: "error expected at the fit", standoff: 6 } }, yaxis: errors.axis }];
}

// With most values in one bar, the others show only on a log scale.
const isLopsided = ({ counts }) => Math.max(...counts) > 0.6 * counts.reduce((sum, count) => sum + count);

function histogramChart(histogram) {
  const { start, stop, counts, range, levels } = histogram, width = (stop - start) / counts.length;
  const x = counts.map((_, index) => start + (index + 0.5) * width);
  const clipped = (middle) => range && (middle + width / 2 < range[0] || middle - width / 2 > range[1]);
  const upright = (at, top, line) => ({ type: "line", x0: at, x1: at, yref: "paper", y0: 0, y1: top, line });
  const ends = (range ?? []).filter((end) => end >= start && end <= stop);
  return [[
    {
      type: "bar", x, y: counts, width: 0.9 * width, hovertemplate: "%{y:,} near %{x:.6~g}<extra></extra>",
      marker: { color: x.map((middle) => color(clipped(middle) ? "orange" : "pale")) },
    },
    {
      x: levels.map((level) => start + (level / 1000) * (stop - start)), y: levels.map(() => 0), yaxis: "y2", mode: "markers",
      marker: { symbol: "line-ns-open", size: 7, color: color("ink"), line: { width: 1.3 } }, hoverinfo: "skip",
    },
  ], {
    margin: { l: 8, r: 8, t: 4, b: 20 },
    xaxis: axis("", { anchor: "y2", range: [start, stop], showgrid: false, nticks: 5, tickangle: 0, automargin: false, exponentformat: Math.max(-start, stop) > 1 ? "B" : "e" }),
    yaxis: { visible: false, fixedrange: true, domain: [0.14, 1], ...(isLopsided(histogram) && { type: "log", range: [-0.3, Math.log10(Math.max(...counts))] }) },
    yaxis2: { visible: false, fixedrange: true, domain: [0, 0.12] },
    shapes: ends.map((end) => upright(end, 1, { color: color("orange"), width: 1.3, dash: "2px,2px" })),
  }];
}

const CHARTS = { curve: curveChart, drift: driftChart };
