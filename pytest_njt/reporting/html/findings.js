// The side panel: findings by root cause, a cell's cases, and the calls that a watch left unchecked.

const UPSTREAM = "https://github.com/pytorch/pytorch/issues/";
const RULES_SHOWN = 3;

const casesOf = (findings) => distinct(findings.map((f) => f.case));
const extentOf = (findings) => `${count(findings.length, "finding")} in ${count(casesOf(findings).length, "case")}`;

function nearView(lines) {
  return el("div", { className: "near" },
    el("ul", {}, lines.split("\n").map((line) => el("li", {}, `Near the known issue ${line}`))),
    quiet("If only the wording has changed, add the new message to the entry's raises. Otherwise this is a new bug."));
}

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
    f.place && el("p", { className: "place" }, `Wrong elements: ${f.place}`),
    f.near && nearView(f.near),
    f.traceback && el("details", { className: "traceback", open: true },
      el("summary", {}, "Traceback, the innermost call last"), el("pre", {}, f.traceback)),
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

function causeView({ cause, findings, unmet }) {
  const lines = distinct(findings.filter((f) => isWatched(f.case)).map((f) => f.sample));
  const facts = [
    cause.known,
    findings.length && extentOf(findings),
    unmet.length && `applies to ${count(unmet.length, findings.length ? "more case" : "case")} where no sample met it`,
    cause.known && abridged(distinct([...findings, ...unmet].map((each) => each.case.op))),
    cause.known && lines.length && `at ${abridged(lines)}`,
    !cause.known && cause.tags.length && `all tagged ${cause.tags.join(", ")}`,
    cause.place && `wrong elements: ${cause.place}`,
  ];
  const label = !cause.known ? "new" : cause.effect === "unsorted" ? "known" : `known: ${cause.effect}`;
  const details = el("details", { className: `card cause ${findings.some((f) => f.failing) ? "failed" : "xfailed"}` },
    el("summary", {},
      badge(label),
      el("b", {}, cause.known ? titleOf(cause.known) : cause.label),
      el("span", { className: "quiet" }, dotted(facts))));
  details.dataset.bug = cause.key;
  const fill = () => {
    details.append(el("p", { className: "quiet effect" }, EFFECTS.get(cause.effect)));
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

function effectsView() {
  return el("details", { id: "effects" },
    el("summary", {}, "What the effects mean"),
    el("ul", {}, [...EFFECTS].map(([effect, meaning]) => el("li", {}, el("b", {}, effect), `: ${meaning}`))));
}

// An empty list must not look like a clean bill of health for what never ran.
function noFindingsText(cases) {
  if (!cases.length) return "Nothing in this report matches. It says nothing of an op or a bug that it didn't run.";
  if (cases.every((c) => c.outcome === "skipped")) return "These cases were skipped, so nothing is known of them.";
  return `No findings in ${count(cases.length, "case")}.`;
}

// `bug` is the key of the cause to open. Without one, the first is opened.
function causesViews({ findings, unmet, cases }, bug) {
  const [findingsOf, unmetOf] = [findings, unmet].map((some) => groupBy(some, (each) => each.cause));
  const causes = distinct([...findingsOf.keys(), ...unmetOf.keys()]).sort(worstFirst);
  const groups = causes.map((cause) =>
    ({ cause, findings: findingsOf.get(cause) ?? [], unmet: unmetOf.get(cause) ?? [] }));
  const opened = Math.max(0, causes.findIndex((cause) => cause.key === bug));
  const list = el("div");
  const first = appendPaged(list, groups, causeView, Math.max(5 * PAGE, opened + 1))[opened];
  if (first) first.open = true;
  const stale = absentViews(cases, "stale", "failed",
    "Listed for this release, but none of its samples fail: update or remove the entry");
  const fixed = absentViews(cases, "fixed", "passed", "None of its samples fail on this release or device");
  const totals = dotted([
    findings.length && extentOf(findings),
    findings.length && count(findingsOf.size, "cause"),
    !findings.length && !stale.length && noFindingsText(cases),
    causes.length > findingsOf.size && `${count(causes.length - findingsOf.size, "known bug")} that no sample here met`,
  ]);
  return [
    el("h2", {}, "Findings by root cause"),
    el("p", { id: "totals", className: "quiet" }, totals),
    incompleteness && el("p", { id: "incomplete", className: "banner" }, `This list is incomplete: ${incompleteness}.`),
    first && effectsView(),
    ...stale, list, ...fixed,
  ];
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
function cellViews(cell, selection, bug, close) {
  const wanted = new Set(selection.findings);
  const findings = [...cell.findings].sort((a, b) => wanted.has(b) - wanted.has(a));
  const { words, facts } = verdictOf(cell);
  return [
    el("button", { id: "back", onclick: close }, "← All findings"),
    el("h2", {}, cell.id),
    quiet(`${words}; ${facts}`),
    ...causesViews({ findings, unmet: unmetIn(cell.cases), cases: cell.cases }, bug),
    cell.cases.length && el("h2", {}, "Cases"),
    ...cell.cases.map(caseView),
    ...uncheckedViews(cell.cases.some(isWatched) ? unchecked.filter((row) => row.op === cell.op) : []),
  ];
}

function drawSide(selection, cell, bug, close) {
  const views = cell ? cellViews(cell, selection, bug, close)
    : [...causesViews(selection, bug), ...uncheckedViews(selection.unchecked)];
  byId("side").replaceChildren(el("div", {}, views));
  byId("side").scrollTop = 0;
}

// Tells `toggled` the key of a cause that the reader opens or closes, and which of the two it is.
function listenToCauses(toggled) {
  byId("side").addEventListener("click", ({ target }) => {
    const card = target.closest(".cause > summary")?.parentElement;
    if (card) toggled(card.dataset.bug, !card.open); // the click has yet to take effect
  });
}
