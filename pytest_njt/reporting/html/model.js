// The report as cases, findings and cells, and how good a cell may look.

const report = JSON.parse(byId("data").textContent);
const OUTCOMES = { failed: "failed", xfailed: "xfailed (known)", passed: "passed", skipped: "skipped" };
const CHECKS = ["forward", "inplace", "backward", "errors", "meta", "compile", "path", "conditions", "sharded", "fuzz", "watch"];
const DTYPES = new Map(Object.entries({
  bool: "bool", uint8: "u8", int8: "i8", int16: "i16", int32: "i32", int64: "i64",
  float16: "f16", bfloat16: "bf16", float32: "f32", float64: "f64", complex64: "c64", complex128: "c128",
}));
// What a bug does, worst first. "new" and "unsorted" stand for no known issue, and for one that states no effect.
const EFFECTS = new Map(Object.entries({
  "new": "No known issue explains it, so it fails the run.",
  "silent": "A result or a gradient is wrong, and nothing warns of it.",
  "crash": "The process dies, or its memory is damaged.",
  "error": "A valid call raises an exception.",
  "missing-feature": "A valid call is refused, because it was never implemented.",
  "metadata": "A fact about a tensor is wrong, such as its dtype, shape, strides or aliasing.",
  "accepts-invalid": "An invalid call gives a result where it should raise.",
  "stray-read": "A kernel reads outside its tensors, and no result changes. Only the emulator sees it.",
  "disputed": "The result differs from the reference, and may be meant that way.",
  "unsorted": "Its entry doesn't say what the bug does.",
}));

const titles = new Map(Object.entries(report.titles));
const issues = new Map(Object.entries(report.issues));
const unchecked = report.watch?.unchecked ?? [];

const titleOf = (id) => titles.get(id) ?? id;
const caseId = (c) => `njt::${c.op}::${c.check}[${c.device}-${c.dtype}]`;
const cellId = (c) => `${c.op}[${c.device}-${c.dtype}]`;
const commandOf = (words) => words.map((word) => report.strings[word]).join(" ");
const samplesOf = (c) => sum(Object.values(c.samples ?? {}), (n) => n);
const isWatched = (c) => c.check === "watch";

for (const c of report.cases) c.cell = cellId(c);
// A bug that applies to some case is a cause too, even if no sample of this run met it.
const knownCauses = new Map(report.causes.filter((cause) => cause.known).map((cause) => [cause.known, cause]));
for (const id of distinct(report.cases.flatMap((c) => c.unmet ?? [])).filter((id) => !knownCauses.has(id))) {
  knownCauses.set(id, { known: id, label: id, tags: [], findings: [] });
  report.causes.push(knownCauses.get(id));
}
// Its key names it in a link. New causes can share a label.
for (const [label, causes] of groupBy(report.causes, (cause) => cause.label)) {
  for (const [index, cause] of causes.entries()) cause.key = index ? `${label} ${index + 1}` : label;
}
for (const cause of report.causes) {
  cause.effect = cause.known ? issues.get(cause.known)?.effect || "unsorted" : "new";
  cause.findings = cause.findings.map(([index, failing, times, command, ...texts]) => {
    const [sample, kind, check, message, tags, script, traceback, place, near] = texts.map((text) => report.strings[text]);
    const facts = { sample, kind, check, message, tags, script, traceback, place, near };
    return { case: report.cases[index], cause, failing, times, command, ...facts };
  });
}
const allEffects = inOrder(report.causes.map((cause) => cause.effect), [...EFFECTS.keys()]);
const worstFirst = (a, b) => allEffects.indexOf(a.effect) - allEffects.indexOf(b.effect);
const allFindings = [...report.causes].sort(worstFirst).flatMap((cause) => cause.findings);
// The known silent bugs that apply to a case, though none of its samples met them.
const unmetIn = (cases) => cases.flatMap((c) => (c.unmet ?? []).map((id) => ({ case: c, cause: knownCauses.get(id) })));
// Why cases that were selected may be missing from this report, if they may.
const incompleteness = report.partial ? "the run stopped early"
  : report.shard?.[1] > 1 ? `this is only shard ${report.shard.join("/")}` : "";

// The cells for one check, or for all. A finding counts in its case, and also under the check that got the wrong
// answer: a backward case can meet a forward bug that the forward case's samples miss.
function cellsOf({ check, device, dtype }) {
  const isHere = (c) => (!device || c.device === device) && (!dtype || c.dtype === dtype);
  const cells = new Map();
  const cellOf = ({ cell: id, op, device, dtype }) =>
    cells.get(id) ?? cells.set(id, { id, op, device, dtype, cases: [], findings: [] }).get(id);
  for (const c of report.cases) if (isHere(c) && (!check || c.check === check)) cellOf(c).cases.push(c);
  for (const f of allFindings) {
    if (isHere(f.case) && (!check || f.check === check || f.case.check === check)) cellOf(f.case).findings.push(f);
  }
  return cells;
}

// What a cell shows. It goes by all of the cell's cases and findings, whatever the reader is looking for.
function verdictOf({ op, cases, findings }) {
  const failing = findings.filter((f) => f.failing).length;
  const known = findings.length - failing;
  const compared = sum(cases, (c) => c.compared);
  const refused = sum(cases, (c) => c.samples?.unsupported);
  const idle = cases.filter((c) => c.outcome === "skipped" || samplesOf(c) === (c.samples?.unsupported ?? 0));
  const isThin = cases.some((c) => c.compared && 2 * c.compared < samplesOf(c)); // both sides refused most
  const missed = cases.some(isWatched) ? sum(unchecked.filter((row) => row.op === op), (row) => row.calls) : 0;
  const isCounted = cases.every((c) => "compared" in c); // the first release didn't count
  const met = new Set(findings.map((f) => f.cause));
  const unmet = distinct(unmetIn(cases).map((each) => each.cause)).filter((cause) => !met.has(cause)).length;
  const has = (outcome) => cases.some((c) => c.outcome === outcome);
  const [look, mark, words] =
    failing || has("failed") ? ["failed", `✗${failing || ""}`, "failed"]
    : known || has("xfailed") ? ["xfailed", `!${known || ""}`, "known bug"]
    : idle.length && !compared && (isCounted || idle.length === cases.length) ? ["skipped", "–", "nothing compared"]
    : !isCounted ? ["skipped", "ok", "no finding"]
    : !compared ? ["skipped", "ok", "no result to compare"]
    : missed > compared ? ["skipped", "?", "mostly unchecked"]
    : unmet ? ["xfailed part", "(!)", "passed, but a known silent bug applies"]
    : idle.length || isThin || missed || incompleteness ? ["passed part", "(✓)", "passed in part"]
    : ["passed", "✓", "passed"];
  const facts = [
    isCounted ? `${number(compared)} of ${count(sum(cases, samplesOf), "sample")} compared`
      : "this report doesn't say how much was compared",
    failing && count(failing, "failing finding"),
    known && count(known, "known finding"),
    unmet && `${count(unmet, "known silent bug")} that no sample here met`,
    refused && `${number(refused)} refused as unsupported`,
    idle.length && `${idle.length} of ${count(cases.length, "case")} skipped or refused`,
    missed && `${count(missed, "call")} of this op unchecked`,
    incompleteness && `cases may be missing, since ${incompleteness}`,
  ];
  return { look, mark, words, compared: isCounted ? compared : null, facts: facts.filter(Boolean).join(", ") };
}
