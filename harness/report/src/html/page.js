"use strict";

const form = document.getElementById("filter");
const rows = [...document.querySelectorAll(".scenario")];

// Shows the rows that have the chosen verdict and every word typed.
function filter() {
  const words = form.elements.words.value.toLowerCase().split(/\s+/);
  const verdict = form.elements.verdict.value;
  for (const row of rows) {
    const text = row.dataset.words.toLowerCase();
    const wanted = !verdict || verdict === row.dataset.verdict;
    row.hidden = !(wanted && words.every((word) => text.includes(word)));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  form.querySelector("output").value = shown < rows.length ? `${shown} of ${rows.length} shown` : "";
}

// Opens the row that a link names, even if the filter had hidden it.
function reveal(hash) {
  const row = rows.find((row) => `#${row.id}` === hash);
  if (!row) return;
  if (row.hidden) {
    form.reset();
    filter();
  }
  row.open = true;
}

if (form) {
  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  addEventListener("click", (event) => reveal(event.target.hash));
  // A browser may restore what was typed when the reader comes back.
  addEventListener("pageshow", () => {
    filter();
    reveal(location.hash);
  });
}
