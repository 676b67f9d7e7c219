// Gives each table's data to its charts and paged tables.
"use strict";

for (const section of document.querySelectorAll("section.table")) {
  const data = JSON.parse(section.querySelector("script").textContent);
  for (const element of section.querySelectorAll("[data-chart]")) drawWhenSeen(element, () => CHARTS[element.dataset.chart](data));
  for (const card of section.querySelectorAll(".card.features")) featureTable(card, data);
  for (const card of section.querySelectorAll(".card.drift")) driftTable(card, data.drift);
}
