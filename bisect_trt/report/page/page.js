// Scrolls each picture to its cause, and pages, sorts and filters the table. It moves rows, and never writes markup.
"use strict";
for (const cause of document.querySelectorAll(".repro .cause")) {
  const frame = cause.closest("div"), box = cause.getBBox();
  frame.scrollTo(box.x + (box.width - frame.clientWidth) / 2, box.y + (box.height - frame.clientHeight) / 2);
}

(() => {
  const table = document.getElementById("rows");
  if (!table) return;
  const [frame, filter, suspectsOnly, range, previous, next] =
    ["frame", "filter", "suspects", "range", "previous", "next"].map((id) => document.getElementById(id));
  const body = table.tBodies[0];
  const rows = Array.from(body.rows);
  const headings = Array.from(table.tHead.rows[0].cells);
  const pageSize = Number(table.dataset.page);
  const statuses = table.dataset.statuses.split(" ");
  const suspects = new Set(table.dataset.suspects.split(" "));
  const titles = headings.map((heading) => heading.textContent);
  const byName = new Set(["node", "operator", "module"]);
  let ordered = rows, shown = rows, first = 0, sortedBy = 0, reversed = false, picked = null, applied = null;

  function text(row, title) {
    const cell = row.cells[titles.indexOf(title)];
    return (cell?.querySelector("summary") ?? cell)?.textContent.toLowerCase() ?? "";
  }

  // Reads "~2.5e-04", "inf", "12%" and "<1%". NaN stands for no value.
  function number(word) {
    if (word.endsWith("inf")) return Infinity;
    if (word === "<1%") return 0.004;
    const digits = word.replace(/^~|%$/g, "");
    return digits ? Number(digits) / (word.endsWith("%") ? 100 : 1) : NaN;
  }

  // Smaller keys come first: names from A to Z, and otherwise the worst or largest.
  function sortKey(row, column) {
    const title = titles[column], word = text(row, title);
    if (title === "#" || title === "finding") return number(word);
    if (byName.has(title)) return word || NaN;
    if (title === "shape") return word === "scalar" ? -1 : -word.split("x").reduce((size, side) => size * side, 1);
    if (title === "status") return statuses.indexOf(row.classList[0]) - row.classList.length / 10;
    return -number(word);
  }

  // The viewer's queries.
  function test(word) {
    const [, field, value] = word.match(/^(op|status|module|finding):(.+)/) ?? [];
    if (field === "op") return (row) => text(row, "operator").split(" on ")[0] === value;
    if (field === "status") return (row) => Array.from(row.classList).some((label) => label.startsWith(value));
    if (field === "module") return (row) => text(row, "module").includes(value);
    if (field === "finding") return (row) => text(row, "finding") === value;
    const [, measure, sign, limit] = word.match(/^(local|accum|zeros|nan)\.?([<>])(.+)/) ?? [];
    if (measure && !Number.isNaN(number(limit))) {
      const title = titles.find((title) => title.toLowerCase().startsWith(measure));
      return (row) => (number(text(row, title)) - number(limit)) * (sign === ">" ? 1 : -1) > 0;
    }
    return (row) => ["node", "operator", "status", "module"].some((title) => text(row, title).includes(word)) ||
      row.querySelector(".source")?.textContent.toLowerCase().includes(word);
  }

  function sort(column, reverse) {
    [sortedBy, reversed] = [column, reverse];
    const keyed = rows.map((row) => [sortKey(row, column), row]);
    const known = keyed.filter(([key]) => !Number.isNaN(key));
    known.sort(([one], [other]) => ((one > other) - (one < other)) * (reverse ? -1 : 1));
    ordered = known.concat(keyed.filter(([key]) => Number.isNaN(key))).map(([, row]) => row);
    headings.forEach((heading) => heading.removeAttribute("aria-sort"));
    const rising = byName.has(titles[column]) || ["#", "finding"].includes(titles[column]);
    headings[column].setAttribute("aria-sort", rising !== reverse ? "ascending" : "descending");
    select();
  }

  const query = () => `${suspectsOnly.checked} ${filter.value}`;

  function select() {
    const tests = filter.value.toLowerCase().split(/\s+/).filter(Boolean).map(test);
    if (suspectsOnly.checked) tests.push((row) => suspects.has(row.classList[0]));
    shown = ordered.filter((row) => tests.every((passes) => passes(row)));
    applied = query();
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
    if (position < 0) return;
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
    row.tabIndex = -1;
    row.focus({ preventScroll: true });
  }

  // The table's own addresses are "#row-900" and "#filter=status:kept".
  const ADDRESS = /^#(?:row-(\d+)|filter=(.*))$/;

  function follow() {
    const [, row, words] = location.hash.match(ADDRESS) ?? [];
    if (row) pick(row - 1);
    if (words === undefined) return;
    [filter.value, suspectsOnly.checked] = [new URLSearchParams(location.hash.slice(1)).get("filter"), false];
    select();
    document.getElementById("table").scrollIntoView();
    filter.focus({ preventScroll: true });
  }

  function go(address) {
    if (address !== location.hash) history.pushState(null, "", address);
    follow();
  }

  headings.forEach((heading, column) =>
    heading.addEventListener("click", () => sort(column, column === sortedBy && !reversed)));
  filter.addEventListener("input", select);
  suspectsOnly.addEventListener("change", select);
  previous.addEventListener("click", () => turn(first - pageSize));
  next.addEventListener("click", () => turn(first + pageSize));
  document.addEventListener("click", (event) => {
    const address = event.target.closest("a")?.getAttribute("href");
    const plot = event.target.closest(".of-rows")?.getBoundingClientRect();
    if (ADDRESS.test(address)) {
      event.preventDefault();
      go(address);
    } else if (plot && event.clientX >= plot.left) {
      go(`#row-${Math.floor((event.clientX - plot.left) / plot.width * rows.length) + 1}`);
    }
  });
  window.addEventListener("hashchange", follow);
  // After Back, a browser fills the controls in again, late and without an event.
  window.addEventListener("pageshow", () => setTimeout(() => query() === applied || select()));
  select();
  centre(rows[table.dataset.start]);
  follow();
})();
