// The side panel: findings by root cause, a cell's cases, and the calls that a watch left unchecked.

const UPSTREAM = "https://github.com/pytorch/pytorch/issues/";
const RULES_SHOWN = 3;

function findingView(f) {
  const facts = [
    caseId(f.case),
    f.check !== f.case.check && `${f.check} check`,
    f.times > 1 && count(f.times, "time"),
    isWatched(f.case) && !f.failing && "excused",
    f.tags,
  ];
  return el("div", { className: "finding" },
    el("div", {}, badge(f.kind), el("code", {}, f.sample || "the case as a whole")),
    quiet(dotted(facts)),
    el("pre", {}, f.message),
    f.script && quiet(`Script: ${f.script}`),
    copyBox(commandOf(f.command), "command"));
}

function issueViews(id) {
  const { repro, workaround, upstream = [], rules = [] } = issues.get(id) ?? {};
  const code = (heading, text, className) => text && [el("h3", {}, heading), copyBox(text.trimEnd(), className)];
  const link = (n) => el("a", { href: UPSTREAM + n, rel: "noreferrer" }, `pytorch#${n}`);
  return [
    code("Repro", repro, "repro"),
    code("Workaround", workaround, "workaround"),
    upstream.length && el("p", { className: "upstream" }, el("b", {}, "Upstream"), upstream.map(link)),
    rules.length && el("details", { className: "rules", open: rules.length <= RULES_SHOWN },
      el("summary", {}, `Where it applies (${count(rules.length, "rule")})`),
      el("ul", {}, rules.map((rule) => el("li", {}, rule)))),
  ].flat().filter(Boolean);
}

function causeView([cause, findings]) {
  const cases = distinct(findings.map((f) => f.case));
  const lines = distinct(findings.filter((f) => isWatched(f.case)).map((f) => f.sample));
  const facts = [
    cause.known,
    `${count(findings.length, "finding")} in ${count(cases.length, "case")}`,
    cause.known && abridged(distinct(cases.map((c) => c.op))),
    cause.known && lines.length && `at ${abridged(lines)}`,
    !cause.known && cause.tags.length && `all tagged ${cause.tags.join(", ")}`,
  ];
  const label = !cause.known ? "new" : cause.effect === "unsorted" ? "known" : `known: ${cause.effect}`;
  const details = el("details", { className: `card cause ${findings.some((f) => f.failing) ? "failed" : "xfailed"}` },
    el("summary", {},
      badge(label),
      el("b", {}, cause.known ? titleOf(cause.known) : cause.label),
      el("span", { className: "quiet" }, dotted(facts))));
  const fill = () => {
    const list = el("div");
    appendPaged(list, findings, findingView, Math.max(1, Math.min(lines.length, PAGE)));
    // The lines of a watched program are the news. Elsewhere a finding is only an example of the bug.
    details.append(...(lines.length ? [list, ...issueViews(cause.known)] : [...issueViews(cause.known), list]));
  };
  details.addEventListener("toggle", fill, { once: true });
  return details;
}

// Known issues that were expected and didn't show.
function absentViews(cases, key, look, advice) {
  const pairs = cases.flatMap((c) => (c[key] ?? []).map((id) => ({ id, c })));
  return [...groupBy(pairs, (pair) => pair.id)].map(([id, group]) =>
    el("div", { className: `card ${key} ${look}` },
      badge(key),
      el("b", {}, titleOf(id)),
      quiet(dotted([id, advice, abridged(group.map(({ c }) => caseId(c)))]))));
}

function causesViews(findings, cases) {
  const list = el("div");
  const [first] = appendPaged(list, [...groupBy(findings, (f) => f.cause)], causeView, 5 * PAGE);
  if (first) first.open = true;
  const stale = absentViews(cases, "stale", "failed",
    "Listed for this release, but none of its samples fail: update or remove the entry");
  const fixed = absentViews(cases, "fixed", "passed", "None of its samples fail on this release or device");
  const none = !first && !stale.length && quiet("No findings in the cases that are chosen.");
  return [el("h2", {}, "Findings by root cause"), none, ...stale, list, ...fixed];
}

function caseView(c) {
  const tally = (counts, describe) => Object.entries(counts ?? {}).map(([name, n]) => describe(name, number(n)));
  const facts = [
    "compared" in c && `${number(c.compared)} compared`,
    ...tally(c.samples, (verdict, n) => `${n} ${verdict}`),
    ...tally(c.left_out, (restriction, n) => `${n} left out by ${restriction}`),
    ...tally(c.routes, (route, n) => `${n} on the ${route} route`),
    c.skipped,
    c.seconds && `${c.seconds.toFixed(2)} s`,
  ];
  return el("div", { className: `card case ${c.outcome === "passed" && !c.compared ? "skipped" : c.outcome}` },
    badge(c.outcome), el("code", {}, caseId(c)), quiet(dotted(facts)), copyBox(commandOf(c.command), "command"));
}

function uncheckedViews(rows) {
  if (!rows.length) return [];
  const list = el("div", { id: "unchecked" });
  const rowView = ({ op, reason, calls }) =>
    el("div", { className: "card skipped" }, badge(count(calls, "call")), el("code", {}, op), `: ${reason}`);
  appendPaged(list, rows, rowView, PAGE);
  return [el("h2", {}, "Unchecked calls"), list];
}

// A cell shows all that made it look as it does, with what the filters ask for first.
function cellViews(cell, selection, close) {
  const wanted = new Set(selection.findings);
  const findings = [...cell.findings].sort((a, b) => wanted.has(b) - wanted.has(a));
  const { words, facts } = verdictOf(cell);
  return [
    el("button", { id: "back", onclick: close }, "← All findings"),
    el("h2", {}, cell.id),
    quiet(`${words}; ${facts}`),
    ...causesViews(findings, cell.cases),
    cell.cases.length && el("h2", {}, "Cases"),
    ...cell.cases.map(caseView),
    ...uncheckedViews(cell.cases.some(isWatched) ? unchecked.filter((row) => row.op === cell.op) : []),
  ];
}

function drawSide(selection, cell, close) {
  const views = cell ? cellViews(cell, selection, close)
    : [...causesViews(selection.findings, selection.cases), ...uncheckedViews(selection.unchecked)];
  byId("side").replaceChildren(el("div", {}, views));
  byId("side").scrollTop = 0;
}
