"use strict";
// Text from the report reaches the page only through `el`, as text nodes, so it can't become markup.

const report = JSON.parse(document.getElementById("data").textContent);
const OUTCOMES = { failed: "failed", xfailed: "xfailed (known)", passed: "passed", skipped: "skipped" }; // worst first
const CHECKS = ["forward", "inplace", "backward", "errors", "meta", "compile", "path", "conditions", "fuzz"];
const DTYPES = {
  bool: "bool", uint8: "u8", int8: "i8", int16: "i16", int32: "i32", int64: "i64",
  float16: "f16", bfloat16: "bf16", float32: "f32", float64: "f64", complex64: "c64", complex128: "c128",
};
const PAGE = 20;
const filters = { check: "", device: "", dtype: "", outcome: "", op: "" };

const byId = (id) => document.getElementById(id);
const count = (n, noun) => `${n.toLocaleString("en")} ${noun}${n === 1 ? "" : "s"}`;
const distinct = (items) => [...new Set(items)];
const caseId = (c) => `njt::${c.op}::${c.check}[${c.device}-${c.dtype}]`;
const titleOf = (id) => (Object.hasOwn(report.titles, id) ? report.titles[id] : id);
const abridged = (names) => names.slice(0, 3).join(", ") + (names.length > 3 ? ` and ${names.length - 3} more` : "");

function el(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children.filter(Boolean));
  return element;
}

function inOrder(values, order) {
  const present = distinct(values);
  return [...order.filter((value) => present.includes(value)), ...present.filter((value) => !order.includes(value))];
}

function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) {
    if (!groups.has(item[key])) groups.set(item[key], []);
    groups.get(item[key]).push(item);
  }
  return groups;
}

// Appends the first of a long list, and a button for the next ones.
function appendPaged(parent, items, render, size, start = 0) {
  parent.append(...items.slice(start, start + size).map(render));
  const left = items.length - start - size;
  if (left <= 0) return;
  const more = el("button", { className: "more" }, `Show more (${left.toLocaleString("en")} left)`);
  more.onclick = () => {
    more.remove();
    appendPaged(parent, items, render, Math.max(size, PAGE), start + size);
  };
  parent.append(more);
}

function commandBox(words) {
  const code = el("code", {}, words.map((word) => report.strings[word]).join(" "));
  const button = el("button", {}, "Copy");
  button.onclick = async () => {
    try {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(code); // pages served over plain HTTP have no clipboard object
      button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
    }
  };
  return el("div", { className: "command" }, code, button);
}

function findingView([number, sample, kind, message, tags, command]) {
  const text = report.strings;
  return el("div", { className: "finding" },
    el("div", {}, el("span", { className: "badge" }, text[kind]), el("code", {}, text[sample])),
    el("div", { className: "quiet" }, [caseId(report.cases[number]), text[tags]].filter(Boolean).join(" · ")),
    el("pre", {}, text[message]),
    commandBox(command));
}

function causeView({ cause, findings }) {
  const cases = distinct(findings.map(([number]) => report.cases[number]));
  const facts = [
    cause.known,
    `${count(findings.length, "finding")} in ${count(cases.length, "case")}`,
    cause.known && abridged(distinct(cases.map((c) => c.op))),
    !cause.known && cause.tags.length && `all tagged ${cause.tags.join(", ")}`,
  ];
  const details = el("details", { className: `card cause ${cause.known ? "xfailed" : "failed"}` },
    el("summary", {},
      el("span", { className: "badge" }, cause.known ? "known" : "new"),
      el("b", {}, cause.known ? titleOf(cause.known) : cause.label),
      el("span", { className: "quiet" }, facts.filter(Boolean).join(" · "))));
  details.addEventListener("toggle", () => appendPaged(details, findings, findingView, 1), { once: true });
  return details;
}

// Known issues that were expected and didn't show.
function absentViews(cases) {
  const notices = [
    ["stale", "failed", "Listed for this release, but none of its samples fail: update or remove the entry"],
    ["fixed", "passed", "None of its samples fail on this release or device"],
  ];
  return notices.flatMap(([key, tone, advice]) => {
    const pairs = cases.flatMap((c) => (c[key] ?? []).map((id) => ({ id, c })));
    return [...groupBy(pairs, "id")].map(([id, group]) =>
      el("div", { className: `card ${key} ${tone}` },
        el("span", { className: "badge" }, key),
        el("b", {}, titleOf(id)),
        el("p", { className: "quiet" }, `${id} · ${advice} · ${abridged(group.map(({ c }) => caseId(c)))}`)));
  });
}

function causesView(cases) {
  const shown = new Set(cases);
  const groups = report.causes
    .map((cause) => ({ cause, findings: cause.findings.filter(([number]) => shown.has(report.cases[number])) }))
    .filter(({ findings }) => findings.length);
  const list = el("div");
  appendPaged(list, groups, causeView, 5 * PAGE);
  const absent = absentViews(cases);
  const none = !groups.length && !absent.length ? [el("p", { className: "quiet" }, "No findings in these cases.")] : [];
  return [el("h2", {}, "Findings by root cause"), ...absent, list, ...none];
}

function caseView(c) {
  const tally = (counts, describe) => Object.entries(counts ?? {}).filter(([, n]) => n).map(describe);
  const facts = [
    ...tally(c.samples, ([verdict, n]) => `${n} ${verdict}`),
    c.compared && `${c.compared} compared`,
    ...tally(c.routes, ([route, n]) => `${n} on the ${route} route`),
    c.skipped,
    c.seconds && `${c.seconds.toFixed(2)} s`,
  ];
  return el("div", { className: `card case ${c.outcome}` },
    el("span", { className: "badge" }, c.outcome),
    el("code", {}, caseId(c)),
    el("p", { className: "quiet" }, facts.filter(Boolean).join(" · ")),
    commandBox(c.command));
}

// Fills the side panel for the cases of one cell, or, with no cell, for all that the filters leave.
function showSide(cases, cell) {
  document.querySelector('td [aria-pressed="true"]')?.removeAttribute("aria-pressed");
  cell?.setAttribute("aria-pressed", "true");
  const back = el("button", { id: "back", onclick: () => showSide(filteredCases()) }, "← All findings");
  const perCase = cell ? [el("h2", {}, "Cases"), ...cases.map(caseView)] : [];
  byId("side").replaceChildren(...(cell ? [back] : []), ...causesView(cases), ...perCase);
  byId("side").querySelector(".cause")?.setAttribute("open", "");
  byId("side").scrollTop = 0;
}

function cellView(cases) {
  if (!cases) return el("td");
  const outcome = Object.keys(OUTCOMES).find((each) => cases.some((c) => c.outcome === each));
  const samples = (verdict) => cases.reduce((sum, c) => sum + (c.samples?.[verdict] ?? 0), 0);
  const refused = ["passed", "skipped"].includes(outcome) && !samples("passed") && samples("unsupported");
  const mark = { failed: samples("failed") || "!", xfailed: samples("known"), passed: "✓", skipped: "–" }[outcome];
  const title = `${cases[0].op} ${cases[0].dtype}: ${refused ? "unsupported" : outcome}`;
  const button = el("button", { className: refused ? "skipped" : outcome, title }, refused ? "n/a" : String(mark));
  button.setAttribute("aria-label", title);
  button.onclick = () => showSide(cases, button);
  return el("td", {}, button);
}

function matrixView(device, cases) {
  const dtypes = inOrder(cases.map((c) => c.dtype), Object.keys(DTYPES));
  const rows = [...groupBy(cases, "op")].map(([op, ofOp]) => {
    const cells = groupBy(ofOp, "dtype");
    return el("tr", {}, el("th", { scope: "row" }, op), ...dtypes.map((dtype) => cellView(cells.get(dtype))));
  });
  const head = el("tr", {}, el("th"), ...dtypes.map((name) => el("th", { title: name }, DTYPES[name] ?? name)));
  return [
    el("h2", {}, `${filters.check || "Worst of all checks"} on ${device}`),
    el("table", {}, el("thead", {}, head), el("tbody", {}, ...rows)),
  ];
}

function filteredCases(ignored) {
  const parts = filters.op.trim().toLowerCase().split("*");
  const pattern = new RegExp(parts.map((part) => part.replace(/[^\w]/g, "\\$&")).join(".*"));
  const exact = ["check", "device", "dtype", "outcome"].filter((key) => filters[key] && key !== ignored);
  return report.cases.filter((c) => exact.every((key) => c[key] === filters[key]) && pattern.test(c.op.toLowerCase()));
}

function render() {
  const totals = groupBy(filteredCases("outcome"), "outcome");
  for (const button of byId("outcomes").children) {
    button.firstChild.textContent = (totals.get(button.value)?.length ?? 0).toLocaleString("en");
    button.setAttribute("aria-pressed", filters.outcome === button.value);
  }
  for (const button of byId("checks").children) button.setAttribute("aria-pressed", filters.check === button.value);
  const cases = filteredCases();
  const matrices = [...groupBy(cases, "device")].flatMap(([device, ofDevice]) => matrixView(device, ofDevice));
  const legend = "Numbers count samples with a finding. n/a: all refused, as expected. Click a cell.";
  byId("matrices").replaceChildren(...matrices, el("p", { className: "quiet" }, cases.length ? legend : "No case matches."));
  showSide(cases);
}

function setFilter(key, value) {
  filters[key] = value;
  render();
}

function start() {
  const samples = report.cases.flatMap((c) => Object.values(c.samples ?? {})).reduce((sum, n) => sum + n, 0);
  byId("run").textContent = [
    `torch ${report.torch}`,
    report.backend && `backend ${report.backend}`,
    `level ${report.level}`,
    `seed ${report.seed}`,
    report.shard && `shard ${report.shard.join("/")}`,
    `${count(samples, "sample")} in ${count(report.cases.length, "case")}`,
  ].filter(Boolean).join(" · ");
  byId("partial").hidden = !report.partial;

  for (const [value, label] of Object.entries(OUTCOMES)) {
    const onclick = () => setFilter("outcome", filters.outcome === value ? "" : value);
    byId("outcomes").append(el("button", { className: value, value, onclick }, el("b"), label));
  }
  for (const value of ["", ...inOrder(report.cases.map((c) => c.check), CHECKS)]) {
    byId("checks").append(el("button", { value, onclick: () => setFilter("check", value) }, value || "all checks"));
  }
  for (const [key, order] of [["device", ["cpu"]], ["dtype", Object.keys(DTYPES)]]) {
    const values = ["", ...inOrder(report.cases.map((c) => c[key]), order)];
    byId(key).append(...values.map((value) => el("option", { value }, value || `all ${key}s`)));
  }
  for (const key of ["op", "device", "dtype"]) byId(key).oninput = () => setFilter(key, byId(key).value);
  render();
}

start();
