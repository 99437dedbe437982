// The report as cases, findings and cells, and how good a cell may look.

const report = JSON.parse(byId("data").textContent);
const OUTCOMES = { failed: "failed", xfailed: "xfailed (known)", passed: "passed", skipped: "skipped" };
const CHECKS = ["forward", "inplace", "backward", "errors", "meta", "compile", "path", "conditions", "fuzz", "watch"];
const DTYPES = new Map(Object.entries({
  bool: "bool", uint8: "u8", int8: "i8", int16: "i16", int32: "i32", int64: "i64",
  float16: "f16", bfloat16: "bf16", float32: "f32", float64: "f64", complex64: "c64", complex128: "c128",
}));
// Worst first. "new" and "unsorted" stand for no known issue, and for one that states no effect.
const EFFECTS = [
  "new", "silent", "crash", "error", "missing-feature", "metadata", "accepts-invalid", "stray-read", "disputed",
  "unsorted",
];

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
for (const cause of report.causes) {
  cause.effect = cause.known ? issues.get(cause.known)?.effect || "unsorted" : "new";
  cause.findings = cause.findings.map(([index, failing, times, command, ...texts]) => {
    const [sample, kind, check, message, tags, script] = texts.map((text) => report.strings[text]);
    return { case: report.cases[index], cause, failing, times, command, sample, kind, check, message, tags, script };
  });
}
const allEffects = inOrder(report.causes.map((cause) => cause.effect), EFFECTS);
const allFindings = [...report.causes]
  .sort((a, b) => allEffects.indexOf(a.effect) - allEffects.indexOf(b.effect))
  .flatMap((cause) => cause.findings);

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
  const has = (outcome) => cases.some((c) => c.outcome === outcome);
  const [look, mark, words] =
    failing || has("failed") ? ["failed", `✗${failing || ""}`, "failed"]
    : known || has("xfailed") ? ["xfailed", `!${known || ""}`, "known bug"]
    : idle.length && !compared && (isCounted || idle.length === cases.length) ? ["skipped", "–", "nothing compared"]
    : !isCounted ? ["skipped", "ok", "no finding"]
    : !compared ? ["skipped", "ok", "no result to compare"]
    : idle.length || isThin || missed ? ["passed part", "(✓)", "passed in part"]
    : ["passed", "✓", "passed"];
  const facts = [
    isCounted ? `${number(compared)} of ${count(sum(cases, samplesOf), "sample")} compared`
      : "this report doesn't say how much was compared",
    failing && count(failing, "failing finding"),
    known && count(known, "known finding"),
    refused && `${number(refused)} refused as unsupported`,
    idle.length && `${idle.length} of ${count(cases.length, "case")} skipped or refused`,
    missed && `${count(missed, "call")} of this op unchecked`,
  ];
  return { look, mark, words, compared: isCounted ? compared : null, facts: facts.filter(Boolean).join(", ") };
}
