// The table that compares each feature's new rows with the rows of the fit.
"use strict";

const changeColumn = (key, title, show, hint) => ({
  key, title, hint,
  show: (pair) => pair.map((value) => orDash(show, value)).join(" → "),
  sortBy: ({ [key]: [before, now] }) => (before === null || now === null ? null : now - before),
});

const DRIFT_COLUMNS = [
  { key: "drifted", title: "Drifted", show: (drifted) => (drifted ? "yes" : "no"), hint: "Whether the job judged that the feature has changed since the fit." },
  { key: "drift", title: "Distance", show: figure, hint: "The largest gap between the cumulative distributions at the fit and now, from 0 to 1." },
  changeColumn("error", "Error", figure, "What the fit expected on new rows → what these rows have."),
  changeColumn("clipped_share", "Clipped", percent, "The share of values outside the fitted range, at the fit → now."),
  changeColumn("missing_share", "Missing", percent, "The share of values that are null or NaN, at the fit → now."),
  changeColumn("deviation", "Deviation", figure, "The standard deviation, at the fit → now."),
];

function driftTable(card, features) {
  pagedTable(card, features, {
    columns: DRIFT_COLUMNS,
    sorted: "drifted",
    onPage: (rows, lines) => rows.forEach((row, index) => lines[index].classList.toggle("drifted", row.drifted)),
  });
}
