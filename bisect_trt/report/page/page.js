// Scrolls each picture to its cause, and pages, sorts and filters the table. It moves rows, and never writes markup.
"use strict";
for (const cause of document.querySelectorAll(".repro .cause")) {
  const frame = cause.closest("div"), box = cause.getBBox();
  frame.scrollTo(box.x + (box.width - frame.clientWidth) / 2, box.y + (box.height - frame.clientHeight) / 2);
}

(() => {
  const table = document.getElementById("rows");
  if (!table) return;
  const [frame, filter, suspectsOnly, range, previous, next, plot] =
    ["frame", "filter", "suspects", "range", "previous", "next", "plot"].map((id) => document.getElementById(id));
  const body = table.tBodies[0];
  const rows = Array.from(body.rows);
  const headings = Array.from(table.tHead.rows[0].cells);
  const pageSize = Number(table.dataset.page);
  const statuses = table.dataset.statuses.split(" ");
  const suspects = new Set(table.dataset.suspects.split(" "));
  let ordered = rows, shown = rows, first = 0, sortedBy = 0, reversed = false, texts = null, picked = null;

  // Smaller keys come first: names from A to Z, and otherwise the worst or largest. NaN stands for no value.
  function sortKey(row, column) {
    const text = row.cells[column].textContent;
    if (column === 0) return Number(text);
    if (column <= 2) return text.toLowerCase();
    if (column === 3) return text === "scalar" ? -1 : -text.split("x").reduce((size, side) => size * side, 1);
    if (column === 8) return statuses.indexOf(text);
    return text === "inf" ? -Infinity : text === "<1%" ? -0.5 : -parseFloat(text);
  }

  function sort(column, reverse) {
    [sortedBy, reversed] = [column, reverse];
    const keyed = rows.map((row) => [sortKey(row, column), row]);
    const known = keyed.filter(([key]) => !Number.isNaN(key));
    known.sort(([one], [other]) => ((one > other) - (one < other)) * (reverse ? -1 : 1));
    ordered = known.concat(keyed.filter(([key]) => Number.isNaN(key))).map(([, row]) => row);
    headings.forEach((heading) => heading.removeAttribute("aria-sort"));
    headings[column].setAttribute("aria-sort", (column <= 2) !== reverse ? "ascending" : "descending");
    select();
  }

  function select() {
    const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    if (words.length && !texts) {
      const text = (row) => [row.cells[1].textContent, row.cells[2].textContent, row.className].join(" ");
      texts = new Map(rows.map((row) => [row, text(row).toLowerCase()]));
    }
    shown = ordered.filter((row) =>
      (!suspectsOnly.checked || suspects.has(row.className)) && words.every((word) => texts.get(row).includes(word)));
    turn(0);
  }

  function turn(start) {
    first = start;
    const page = shown.slice(first, first + pageSize);
    page.forEach((row) => { row.hidden = false; });
    body.replaceChildren(...page);
    const [from, to, count] = [first + 1, first + page.length, shown.length].map((number) => number.toLocaleString("en"));
    range.textContent = page.length ? `${from}–${to} of ${count}` : "No node matches";
    previous.hidden = next.hidden = shown.length <= pageSize;
    previous.disabled = first === 0;
    next.disabled = first + pageSize >= shown.length;
    frame.scrollTop = 0;
  }

  function centre(row) {
    const position = shown.indexOf(row);
    turn(position - position % pageSize);
    frame.scrollTop = row.offsetTop - frame.clientHeight / 2;
  }

  function pick(place) {
    const row = rows[place];
    if (!row) return;
    if (!shown.includes(row)) {
      [filter.value, suspectsOnly.checked] = ["", false];
      select();
    }
    picked?.removeAttribute("aria-current");
    (picked = row).setAttribute("aria-current", "true");
    centre(row);
    frame.scrollIntoView({ block: "nearest" });
  }

  headings.forEach((heading, column) =>
    heading.addEventListener("click", () => sort(column, column === sortedBy && !reversed)));
  filter.addEventListener("input", select);
  suspectsOnly.addEventListener("change", select);
  previous.addEventListener("click", () => turn(first - pageSize));
  next.addEventListener("click", () => turn(first + pageSize));
  document.addEventListener("click", (event) => {
    const link = event.target.closest('a[href^="#row-"]');
    if (link) {
      event.preventDefault();
      pick(Number(link.getAttribute("href").slice("#row-".length)) - 1);
    } else if (plot?.contains(event.target)) {
      const { x } = new DOMPoint(event.clientX, event.clientY).matrixTransform(plot.getScreenCTM().inverse());
      pick(Math.floor((x - plot.dataset.left) / (plot.dataset.right - plot.dataset.left) * rows.length));
    }
  });
  centre(rows[table.dataset.start]);
})();
