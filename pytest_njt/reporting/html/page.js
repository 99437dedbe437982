// The header and the filters. The URL holds all that the reader has chosen, and the page is drawn from it.

const choices = {
  check: inOrder(report.cases.map((c) => c.check), CHECKS),
  outcome: Object.keys(OUTCOMES),
  device: inOrder(report.cases.map((c) => c.device), ["cpu"]),
  dtype: inOrder(report.cases.map((c) => c.dtype), [...DTYPES.keys()]),
  effect: allEffects,
  kind: distinct(allFindings.map((f) => f.kind)).sort(),
};
const MENUS = ["device", "dtype", "effect", "kind"];
const FILTERS = ["q", ...Object.keys(choices)];
let state = {};
let selection;
let isTyping = false;

// A link may come from another report. What this one doesn't have is dropped, so no filter is on without showing.
function stateInUrl() {
  const given = new URLSearchParams(location.hash.slice(1));
  const valid = (key, value) => (!choices[key] || choices[key].includes(value) ? value : "");
  return Object.fromEntries([...FILTERS, "cell", "bug"].map((key) => [key, valid(key, given.get(key) ?? "")]));
}

function draw(next) {
  const hasNewFilters = FILTERS.some((key) => next[key] !== state[key]);
  state = next;
  if (hasNewFilters) {
    selection = select(state);
    drawFilters();
    drawMatrices(selection.shown, state.check);
  }
  markOpenCell(state.cell);
  drawSide(selection, selection.cells.get(state.cell), state.bug, closeCell);
}

function urlOf(chosen) {
  return `${location.href.split("#")[0]}#${new URLSearchParams(Object.entries(chosen).filter(([, value]) => value))}`;
}

// The link names the bug that was opened last. That is no step for Back, and nothing has to be drawn again.
function noteBug(key, isOpen) {
  if (!isOpen && state.bug !== key) return;
  state = { ...state, bug: isOpen ? key : "" };
  history.replaceState(null, "", urlOf(state));
}

// The letters of one search are one step for Back.
function go(changes, { typed = false } = {}) {
  const next = { ...state, cell: "", bug: "", ...changes };
  if (Object.keys(next).every((key) => next[key] === state[key])) return;
  history[typed && isTyping ? "replaceState" : "pushState"](null, "", urlOf(next));
  isTyping = typed;
  draw(next);
}

// In a narrow window the side panel is below the matrix, out of sight.
function revealSide() {
  if (byId("side").offsetTop <= byId("matrices").offsetTop) return;
  byId("side").scrollIntoView();
  byId("back")?.focus({ preventScroll: true });
}

function openCell(id) {
  go({ cell: id });
  revealSide();
}

function closeCell() {
  const button = buttons.get(state.cell);
  go({});
  button?.focus();
}

function followUrl() {
  isTyping = false;
  draw(stateInUrl());
  if (selection.cells.has(state.cell)) {
    buttons.get(state.cell)?.scrollIntoView({ block: "nearest", inline: "nearest" });
    revealSide();
  }
  if (state.bug) byId("side").querySelector(".cause[open]")?.scrollIntoView();
}

// In the search box Escape clears the search, and elsewhere it closes the cell.
function onEscape(event) {
  if (event.target === byId("q") && state.q) {
    event.preventDefault();
    go({ q: "" });
  } else if (state.cell) closeCell();
}

function drawFilters() {
  const isFiltered = FILTERS.some((key) => state[key]);
  const shown = groupBy(selection.cases, (c) => c.outcome);
  for (const button of byId("outcomes").children) {
    button.lastChild.textContent = isFiltered ? `${number(shown.get(button.value)?.length ?? 0)} shown` : "";
    button.ariaPressed = state.outcome === button.value;
  }
  for (const button of byId("checks").children) button.ariaPressed = state.check === button.value;
  for (const key of ["q", ...MENUS]) if (byId(key).value !== state[key]) byId(key).value = state[key];
  byId("clear").disabled = !isFiltered;
}

function drawHeader() {
  const { watch, onlyWatch } = report;
  const cases = report.cases.filter((c) => !isWatched(c));
  const samples = sum(cases, samplesOf);
  const compared = cases.every((c) => "compared" in c) ? `, ${number(sum(cases, (c) => c.compared))} compared` : "";
  const ofOps = [
    report.backend && `backend ${report.backend}`,
    `level ${report.level}`,
    `seed ${report.seed}`,
    ...report.selectors.map((selector) => `only ${selector.length > 80 ? `${selector.slice(0, 80)}…` : selector}`),
    report.shard && `shard ${report.shard.join("/")}`,
    `${count(samples, "sample")} in ${count(cases.length, "case")}${compared}`,
  ];
  byId("run").textContent = dotted([
    `torch ${report.torch}`, ...(onlyWatch ? [] : ofOps), report.emulated && "CUDA on the emulator, not a GPU",
  ]);
  byId("watched").textContent = !watch ? "" : dotted([
    `Watched: ${count(watch.compared, "call")} compared in ${count(report.cases.length - cases.length, "case")}`,
    watch.in_part && `${number(watch.in_part)} of them in part`,
    `the gradients of ${number(watch.gradients)}`,
    watch.distinct_calls && `${number(watch.distinct_compared)} of ${count(watch.distinct_calls, "distinct call")}`,
    watch.parameters && `${number(watch.parameters_compared)} of ${count(watch.parameters, "parameter")}`,
    watch.repeats && `${count(watch.repeats, "repeat")} not compared`,
    `${count(sum(unchecked, (row) => row.calls), "call")} unchecked`,
  ]);
  const extent = report.selected ? ` It has ${number(cases.length)} of ${count(report.selected, "case")}.` : "";
  byId("partial").hidden = !report.partial;
  byId("partial").textContent = onlyWatch
    ? "This report is partial: the program failed or stopped early. Its later calls are missing."
    : `This report is partial: the run stopped early.${extent} A cell shows only those of its cases that ran.`;
}

function start() {
  drawHeader();
  for (const [value, label] of Object.entries(OUTCOMES)) {
    const onclick = () => go({ outcome: state.outcome === value ? "" : value });
    // The large number is the whole run's, so that no filter can make a red run look green.
    const total = report.cases.filter((c) => c.outcome === value).length;
    const parts = [el("b", {}, number(total)), `${total === 1 ? "case" : "cases"} ${label}`, el("small")];
    byId("outcomes").append(el("button", { className: value, value, onclick }, parts));
  }
  for (const value of ["", ...choices.check]) {
    byId("checks").append(el("button", { value, onclick: () => go({ check: value }) }, value || "all checks"));
  }
  for (const key of MENUS) {
    for (const value of ["", ...choices[key]]) byId(key).append(el("option", { value }, value || `all ${key}s`));
    byId(key).oninput = () => go({ [key]: byId(key).value });
  }
  byId("q").oninput = () => go({ q: byId("q").value }, { typed: true });
  byId("clear").onclick = () => go(Object.fromEntries(FILTERS.map((key) => [key, ""])));
  listenToMatrices(openCell);
  listenToCauses(noteBug);
  addEventListener("keydown", (event) => event.key === "Escape" && onEscape(event));
  addEventListener("popstate", followUrl);
  followUrl();
}

start();
