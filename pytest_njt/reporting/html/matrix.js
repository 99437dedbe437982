// The op x dtype matrices. Together they are one Tab stop, within which the arrow keys move.

const compact = new Intl.NumberFormat("en", { notation: "compact", roundingMode: "floor" });
const buttons = new Map(); // by the cell's id
let grid = []; // the rows of all matrices, each with a button or a gap for every column
let tabStop = null;

function cellView(cell) {
  const { look, mark, words, compared, facts } = verdictOf(cell);
  const title = `${cell.op} ${cell.dtype}: ${words}; ${facts}`;
  const text = `${mark}\n${compared === null ? "?" : compact.format(compared)}`;
  const button = el("button", { className: `cell ${look}`, title, tabIndex: -1, value: cell.id }, text);
  button.ariaLabel = title;
  buttons.set(cell.id, button);
  return button;
}

function matrixView(heading, cells) {
  const dtypes = inOrder(cells.map((cell) => cell.dtype), [...DTYPES.keys()]);
  const byOp = groupBy(cells, (cell) => cell.op);
  const rows = [...byOp.keys()].sort().map((op) => {
    const byDtype = new Map(byOp.get(op).map((cell) => [cell.dtype, cellView(cell)]));
    const row = dtypes.map((dtype) => byDtype.get(dtype));
    grid.push(row);
    return el("tr", {}, el("th", { scope: "row" }, op), row.map((button) => el("td", {}, button)));
  });
  const head = dtypes.map((name) => el("th", { scope: "col", title: name }, DTYPES.get(name) ?? name));
  return [
    el("h2", {}, heading),
    el("table", { role: "grid", ariaLabel: heading },
      el("thead", {}, el("tr", {}, el("th", { ariaLabel: "op" }), head)), el("tbody", {}, rows)),
  ];
}

function setTabStop(button) {
  if (tabStop) tabStop.tabIndex = -1;
  tabStop = button;
  if (tabStop) tabStop.tabIndex = 0;
}

function drawMatrices(cells, check) {
  buttons.clear();
  grid = [];
  const views = [...groupBy(cells, (cell) => cell.device)].flatMap(([device, ofDevice]) =>
    matrixView(`${check || "Worst of all checks"} on ${device}`, ofDevice));
  const none = quiet("No case matches: none was run, or the filters hide it.");
  byId("matrices").replaceChildren(el("div", {}, views.length ? views : none));
  setTabStop(buttons.get(tabStop?.value) ?? grid[0]?.find(Boolean));
}

function markOpenCell(id) {
  byId("matrices").querySelector("[aria-pressed]")?.removeAttribute("aria-pressed");
  const button = buttons.get(id);
  if (!button) return;
  button.ariaPressed = "true";
  setTabStop(button);
}

// Where a key leads from a button. Each row has at least one, so going up or down skips no op.
function neighbour(button, { key, ctrlKey }) {
  const y = grid.findIndex((row) => row.includes(button));
  const x = grid[y].indexOf(button);
  const rowAt = (index) => grid[Math.max(0, Math.min(index, grid.length - 1))];
  const inRow = (index) => rowAt(index).filter(Boolean);
  const nearest = (index) => {
    const distance = (each) => Math.abs(rowAt(index).indexOf(each) - x);
    return inRow(index).sort((a, b) => distance(a) - distance(b))[0];
  };
  const place = inRow(y).indexOf(button);
  switch (key) {
    case "ArrowLeft": return inRow(y)[place - 1] ?? button;
    case "ArrowRight": return inRow(y)[place + 1] ?? button;
    case "ArrowUp": return nearest(y - 1);
    case "ArrowDown": return nearest(y + 1);
    case "PageUp": return nearest(y - 10);
    case "PageDown": return nearest(y + 10);
    case "Home": return inRow(ctrlKey ? 0 : y)[0];
    case "End": return inRow(ctrlKey ? grid.length : y).at(-1);
  }
}

function listenToMatrices(open) {
  const on = (type, handle) =>
    byId("matrices").addEventListener(type, (event) => event.target.matches(".cell") && handle(event));
  on("click", ({ target }) => open(target.value));
  on("focusin", ({ target }) => setTabStop(target));
  on("keydown", (event) => {
    const next = !event.altKey && !event.metaKey && neighbour(event.target, event); // Alt+Left is the browser's Back
    if (!next) return;
    event.preventDefault();
    next.focus();
  });
}
