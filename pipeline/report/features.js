// The table of features, with a histogram for each feature on its page.
"use strict";

// A column with `needed` is shown only if that holds for some feature.
const FEATURE_COLUMNS = [
  {
    key: "error", title: "Error", show: (error, { scale }) => figure(error) + (scale ? ` (${scale})` : ""),
    hint: "Mean squared error over the feature's variance. With (log) or (rank), both are in that scale, in which the feature was fitted.",
  },
  {
    key: "nmse", title: "Plain error", show: figure, needed: (row) => row.scale,
    hint: "The same in the feature's own units, where a few large values can decide it.",
  },
  {
    key: "held_out_error", title: "On new rows", show: figure, needed: (_, table) => table.differs && !table.reused,
    hint: "The error to expect on rows that the fit has not seen.",
  },
  {
    key: "bits", title: "Bits", show: (bits) => (bits === 32 ? "raw" : bits),
    hint: "The width of the feature's code. A rotated or block form has no width for one feature.",
  },
  { key: "clipped_share", title: "Clipped", show: percent, hint: "The share of values outside the fitted range." },
  { key: "missing_share", title: "Missing", show: percent, hint: "The share of values that are null or NaN." },
  {
    key: "codes", title: "Codes used", show: (codes, row) => `${codes} of ${2 ** row.bits}`,
    hint: "The codes that some row takes, counted from the sketch.",
  },
  { key: "lost_share", title: "Non-zeros lost", show: percent, hint: "The share of non-zero values that can no longer be told from zero." },
  {
    key: "kept", title: "Separation kept", show: percent, needed: (row) => row.kept !== null,
    hint: "The gaps between class means after packing, as a share of the gaps before. Above 100% they grew, and below 0 they reversed.",
  },
];

function addHistogramValues(details, name, { start, stop, counts, range, levels }) {
  const width = (stop - start) / counts.length;
  const digits = Math.min(Math.max(Math.ceil(Math.log10(Math.max(-start, stop) / width)), 0) + 2, 17);
  const number = (value) => `${Number(value.toPrecision(digits))}`;
  const notes = [
    range && `Range: ${range.map(number).join(" to ")}.`,
    levels.length && `Levels, about: ${levels.map((level) => number(start + (level / 1000) * (stop - start))).join(", ")}.`,
  ];
  add(details, "p", { className: "note", textContent: notes.filter(Boolean).join(" ") });
  const table = add(add(details, "div", { className: "scroll", tabIndex: 0, role: "group", ariaLabel: `Histogram of ${name}` }), "table");
  const head = add(add(table, "thead"), "tr"), body = add(table, "tbody");
  for (const title of ["From", "To", "Values"]) add(head, "th", { textContent: title });
  counts.forEach((values, bar) => {
    const line = add(body, "tr");
    for (const text of [number(start + bar * width), number(start + (bar + 1) * width), count(values)]) add(line, "td", { textContent: text });
  });
}

function addHistogram(gallery, { name, histogram }) {
  const frame = add(gallery, "figure"), caption = add(frame, "figcaption");
  const notes = histogram ? [isLopsided(histogram) && "log counts", histogram.beyond && `${count(histogram.beyond)} off the chart`] : ["no values"];
  add(caption, "b", { textContent: name });
  add(caption, "small", { textContent: notes.filter(Boolean).join(", ") });
  const chart = add(frame, "div", { className: "chart", role: "img", ariaLabel: `Histogram of ${name}` });
  if (!histogram) return;
  drawWhenSeen(chart, () => histogramChart(histogram));
  const details = add(frame, "details");
  add(details, "summary", { textContent: "Values", ariaLabel: `Values of ${name}` });
  details.addEventListener("toggle", () => addHistogramValues(details, name, histogram), { once: true });
}

function featureTable(card, { features, current }) {
  const gallery = card.querySelector(".gallery");
  const worst = features.reduce((most, row) => Math.max(most, row.error ?? 0), 0) || 1;
  pagedTable(card, features, {
    columns: FEATURE_COLUMNS.filter(({ needed }) => !needed || features.some((row) => needed(row, current))),
    sorted: "error",
    onPage(rows, lines) {
      gallery.querySelectorAll(".chart").forEach(discard);
      gallery.replaceChildren();
      rows.forEach((row, index) => {
        lines[index].style.setProperty("--share", (row.error ?? 0) / worst);
        addHistogram(gallery, row);
      });
    },
  });
}
