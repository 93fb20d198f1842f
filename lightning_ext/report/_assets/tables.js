// Sorts tables, shortens long ones, and shows the mistakes of the class that is chosen in one.

const byText = new Intl.Collator("en", { numeric: true }).compare;

function breakAtSeparators(element) {
  element.replaceChildren(...element.textContent.split(/(?<=[_/])/).flatMap((piece) => [piece, make("wbr")]));
}

function makeSortable(table) {
  const body = table.tBodies[0], headers = all("thead th", table), first = Number(table.dataset.first);
  const count = body.rows.length;
  let isShort = count > first + 2;
  const note = make("span", { className: "note" });
  const more = make("button", { className: "tool", onclick: () => { isShort = !isShort; show(); } });
  function show() {
    [...body.rows].forEach((row, index) => { row.hidden = isShort && index >= first; });
    note.textContent = isShort ? `${first} of ${count} rows` : `${count} rows`;
    more.textContent = isShort ? "Show all" : `Show the first ${first}`;
    more.ariaExpanded = !isShort;
  }
  if (isShort) table.parentElement.after(make("p", { className: "more" }, note, more));
  show();

  headers.forEach((header, column) => {
    for (const row of body.rows) row.cells[column].dataset.label = header.textContent;
    header.firstElementChild.addEventListener("click", () => {
      const sign = header.ariaSort === "ascending" ? -1 : 1, isNumeric = header.classList.contains("number");
      for (const other of headers) other.ariaSort = other === header ? (sign > 0 ? "ascending" : "descending") : null;
      body.append(...[...body.rows].sort((...rows) => {
        const [a, b] = rows.map((row) => row.cells[column]), [x, y] = [a.dataset.value, b.dataset.value];
        if (!isNumeric || (x === undefined && y === undefined)) return sign * byText(a.textContent, b.textContent);
        return x === undefined ? 1 : y === undefined ? -1 : sign * (x - y); // no number: last either way
      }));
      show();
    });
  });
  for (const cell of all("th, td:not(.number)", table)) breakAtSeparators(cell.firstElementChild ?? cell);
  for (const cell of all(".meter", table)) cell.style.setProperty("--share", cell.dataset.value);
}

// A phone shows the first columns, until all are asked for.
function offerAllColumns(table) {
  if (table.rows[0].cells.length < 4) return;
  const button = make("button", { className: "tool all-columns", ariaPressed: false }, "All columns");
  button.addEventListener("click", () => {
    table.classList.toggle("brief");
    button.ariaPressed = table.classList.toggle("wordy");
  });
  table.parentElement.after(button);
}

function countList(title, pairs) {
  if (!pairs.length) return [];
  const row = ([name, count]) => make("div", {}, make("dt", {}, name), make("dd", {}, whole(count)));
  return [make("h4", {}, title), make("dl", {}, ...pairs.map(row))];
}

function makeExplorer(explorer) {
  const details = DATA.items[explorer.dataset.item].rows, panel = explorer.querySelector("aside");
  const buttons = all("tbody button", explorer);
  function choose(chosen) {
    for (const button of buttons) button.ariaPressed = button === chosen;
    const { missed, wrong, examples } = details[chosen.closest("tr").dataset.row];
    const rows = examples.map(([input, facts]) => make("li", {}, input, make("small", {}, facts)));
    panel.replaceChildren(
      make("h3", {}, chosen.textContent),
      ...countList("Its rows were mistaken for", missed),
      ...countList("Rows mistaken for it were really", wrong),
      ...(rows.length ? [make("h4", {}, "Examples"), make("ul", {}, ...rows)]
        : [make("p", { className: "note" }, "None of the logged mistakes is about this one.")]),
    );
  }
  for (const button of buttons) {
    button.closest("tr").addEventListener("click", ({ detail: clicks }) => {
      choose(button);
      // On a phone the panel is below the table. A keyboard user's place must stay in view.
      if (clicks && panel.offsetTop > button.offsetTop + explorer.offsetTop) panel.scrollIntoView({ block: "nearest" });
    });
  }
  choose(buttons[0]);
}

// A box that is too narrow for its table says so, and takes the arrow keys.
function noteOverflow(box) {
  const note = make("p", { className: "note" }, "Scroll sideways for more columns.");
  box.before(note);
  const check = () => {
    note.hidden = box.scrollWidth <= box.clientWidth + 1;
    box.tabIndex = note.hidden ? -1 : 0;
  };
  check();
  addEventListener("resize", check);
  box.parentElement.addEventListener("click", check);
}
