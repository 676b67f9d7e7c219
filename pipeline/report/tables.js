// A table that can be sorted, searched and paged. Only one page of it is ever in the document.
"use strict";

const PAGE = 12;
const count = (number) => number.toLocaleString("en");
const figure = (value) => (value === 0 ? "0" : value < 1e-4 ? value.toExponential(2) : `${Number(value.toPrecision(3))}`);
const percent = (value) => (value === 0 ? "0" : value > 0 && value < 1e-4 ? "<0.01%" : `${(100 * value).toFixed(2)}%`);
const orDash = (show, value, row) => (value === null ? "–" : show(value, row));

function add(parent, tag, properties = {}) {
  return parent.appendChild(Object.assign(document.createElement(tag), properties));
}

// A column has the `key` of its value in a row, a `title`, a `hint` that explains it, and `show` to format the value.
// `sortBy` gives the number to sort by, if that is not the value. `onPage` gets each page's rows and their elements.
function pagedTable(card, rows, { columns: figures, sorted, onPage }) {
  const part = (selector) => card.querySelector(selector);
  const columns = [{ key: "name", title: "Feature" }, ...figures];
  const byName = new Intl.Collator("en", { numeric: true }).compare;
  let sign = -1, first = 0;

  function compare(...pair) {
    const { sortBy = (row) => row[sorted] } = columns.find(({ key }) => key === sorted);
    const [a, b] = pair.map(sortBy);
    if (a === null || b === null) return (a === null) - (b === null);
    return sign * (sorted === "name" ? byName(a, b) : a - b);
  }

  function addLine(row) {
    const line = add(part("tbody"), "tr");
    add(add(line, "td"), "span", { className: "name", textContent: row.name });
    for (const { key, show } of figures) add(line, "td", { className: key, textContent: orDash(show, row[key], row) });
    return line;
  }

  function showFrom(from) {
    const wanted = part("input").value.trim().toLowerCase();
    const found = rows.filter((row) => row.name.toLowerCase().includes(wanted)).sort(compare);
    const page = found.slice((first = from), from + PAGE);
    part(".place").textContent = page.length ? `${count(first + 1)}–${count(first + page.length)} of ${count(found.length)}` : "No match";
    part(".previous").disabled = first === 0;
    part(".next").disabled = first + PAGE >= found.length;
    columns.forEach(({ key }, index) => (headers[index].ariaSort = key !== sorted ? null : sign > 0 ? "ascending" : "descending"));
    part("tbody").replaceChildren();
    onPage(page, page.map(addLine));
  }

  const headers = columns.map(({ key, title }) => {
    const header = add(part("thead tr"), "th", { scope: "col" });
    add(header, "button", { textContent: title }).onclick = () => {
      sign = key === sorted ? -sign : key === "name" ? 1 : -1;
      sorted = key;
      showFrom(0);
    };
    return header;
  });
  for (const { title, hint } of figures) {
    add(part(".hints dl"), "dt", { textContent: title });
    add(part(".hints dl"), "dd", { textContent: hint });
  }
  part("input").oninput = () => showFrom(0);
  part(".previous").onclick = () => showFrom(first - PAGE);
  part(".next").onclick = () => showFrom(first + PAGE);
  showFrom(0);
}
