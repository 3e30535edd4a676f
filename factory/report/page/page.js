// Sort a table by the heading that was pressed. Empty cells stay last, either way.
const names = new Intl.Collator(undefined, { numeric: true });

function sortBy(heading) {
  const body = heading.closest("table").tBodies[0];
  const isNumber = heading.classList.contains("number");
  const before = heading.getAttribute("aria-sort");
  const descending = before ? before === "ascending" : isNumber;
  const compare = isNumber ? (a, b) => a - b : names.compare;
  const rows = Array.from(body.rows, (row) => {
    const cell = row.cells[heading.cellIndex];
    return { row, key: (isNumber ? cell.dataset.value : cell.textContent) ?? "" };
  });
  rows.sort(
    (a, b) => (a.key === "") - (b.key === "") || (descending ? -1 : 1) * compare(a.key, b.key),
  );
  body.append(...rows.map(({ row }) => row));
  for (const other of heading.parentElement.cells) other.removeAttribute("aria-sort");
  heading.setAttribute("aria-sort", descending ? "descending" : "ascending");
}

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortBy(button.parentElement));
}
