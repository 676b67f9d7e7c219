// The table of features. Only one page of it, with its histograms, is ever in the document.
"use strict";

const PAGE = 12;
const figure = (value) => (value === 0 ? "0" : value < 1e-4 ? value.toExponential(2) : `${Number(value.toPrecision(3))}`);
const percent = (value) => (value === 0 ? "0" : value < 1e-4 ? "<0.01%" : `${(100 * value).toFixed(2)}%`);
const COLUMNS = [
  { key: "name", title: "Feature", show: String },
  { key: "bits", title: "Bits", hint: "A rotated or block form has no width for one feature", show: (bits) => (bits === 32 ? "raw" : bits) },
  { key: "nmse", title: "Error", hint: "Mean squared error over the feature's variance", show: figure },
  { key: "clipped_share", title: "Clipped", hint: "Values outside the range", show: percent },
  { key: "missing_share", title: "Missing", hint: "Null or NaN", show: percent },
  { key: "codes", title: "Codes used", hint: "Levels that some value takes", show: (codes, row) => `${codes} of ${2 ** row.bits}` },
  { key: "lost_share", title: "Non-zeros lost", hint: "Non-zero values that decode as zero does", show: percent },
  { key: "kept", title: "Separation kept", hint: "How much of the differences between class means survives", show: percent },
];

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

function addHistogram(gallery, { name, histogram }) {
  const frame = add(gallery, "figure"), caption = add(frame, "figcaption");
  const notes = histogram ? [isLopsided(histogram) && "log counts", histogram.beyond && `${histogram.beyond.toLocaleString("en")} off the chart`] : ["no values"];
  add(caption, "b", { textContent: name, title: name });
  add(caption, "small", { textContent: notes.filter(Boolean).join(", ") });
  const chart = add(frame, "div", { className: "chart" });
  if (histogram) drawWhenSeen(chart, () => histogramChart(histogram));
}

function featureTable(card, features) {
  const part = (selector) => card.querySelector(selector);
  const byName = new Intl.Collator("en", { numeric: true }).compare;
  const worst = Math.max(...features.map((row) => row.nmse ?? 0)) || 1;
  let sorted = "nmse", sign = -1, first = 0;

  function compare({ [sorted]: a }, { [sorted]: b }) {
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (sorted === "name" ? byName(a, b) : a - b);
  }

  function show(from) {
    const wanted = part("input").value.trim().toLowerCase();
    const found = features.filter((row) => row.name.toLowerCase().includes(wanted)).sort(compare);
    const page = found.slice((first = from), from + PAGE), count = (number) => number.toLocaleString("en");
    part(".place").textContent = page.length ? `${count(first + 1)}–${count(first + page.length)} of ${count(found.length)}` : "No match";
    part(".previous").disabled = first === 0;
    part(".next").disabled = first + PAGE >= found.length;
    COLUMNS.forEach(({ key }, index) => (headers[index].ariaSort = key !== sorted ? null : sign > 0 ? "ascending" : "descending"));
    card.querySelectorAll(".gallery .chart").forEach(discard);
    part(".gallery").replaceChildren();
    part("tbody").replaceChildren();
    for (const row of page) {
      const line = add(part("tbody"), "tr");
      line.style.setProperty("--share", (row.nmse ?? 0) / worst);
      for (const { key, show } of COLUMNS) add(line, "td", { className: key, textContent: row[key] === null ? "–" : show(row[key], row) });
      addHistogram(part(".gallery"), row);
    }
  }

  const headers = COLUMNS.map(({ key, title, hint = "" }) => {
    const header = add(part("thead tr"), "th", { title: hint });
    add(header, "button", { textContent: title }).onclick = () => {
      sign = key === sorted ? -sign : key === "name" ? 1 : -1;
      sorted = key;
      show(0);
    };
    return header;
  });
  part("input").oninput = () => show(0);
  part(".previous").onclick = () => show(first - PAGE);
  part(".next").onclick = () => show(first + PAGE);
  show(0);
}

for (const section of document.querySelectorAll("section.table")) {
  const data = JSON.parse(section.querySelector("script").textContent);
  for (const element of section.querySelectorAll("[data-chart]")) drawWhenSeen(element, () => CHARTS[element.dataset.chart](data));
  for (const card of section.querySelectorAll(".features")) featureTable(card, data.features);
}
