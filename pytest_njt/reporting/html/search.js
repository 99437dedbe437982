// What the search box and the filters pick out.

// `_foreach_add_` and `foreach.add` are one name, and so are `LayerNorm` and `layer_norm`.
const squashed = (name) => name.toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");
const LIST_NAMESPACES = ["foreach", "fused", "optim"]; // without its namespace, `add` is the jagged op
const OVERLOAD = /(?<=aten\W+\w+|_foreach_\w+)\.\w+$/; // as in aten.add.Tensor

const allOps = distinct([...report.cases, ...unchecked].map((each) => each.op));
const spellings = new Map(Object.entries(report.spellings));
const opsByName = groupBy(
  allOps.flatMap((op) => {
    const bare = LIST_NAMESPACES.some((each) => op.startsWith(each)) ? [] : [op.slice(op.indexOf(".") + 1)];
    return [op, ...bare, ...(spellings.get(op) ?? [])].map((name) => ({ name: squashed(name), op }));
  }),
  (each) => each.name);

// The ops that torch spells so. Leading parts, such as `torch.nn.functional` or `F`, are dropped until a name is left.
function opsSpelled(query) {
  const parts = query.replace(/\(.*/, "").replace(OVERLOAD, "").split(/\.|::/);
  for (const [start, part] of parts.entries()) {
    const found = opsByName.get(squashed(parts.slice(start).join(".")));
    if (found) return found.map((each) => each.op);
    if ([...LIST_NAMESPACES, "jagged"].includes(part)) break;
  }
  return [];
}

// Whether a text has the query's pieces in order, with anything where the query has "*".
function matcher(query) {
  const pieces = query.toLowerCase().split("*");
  return (text) => {
    const lower = text.toLowerCase();
    let end = 0;
    return pieces.every((piece) => {
      const at = lower.indexOf(piece, end);
      end = at + piece.length;
      return at >= 0;
    });
  };
}

// The cells, cases, findings and unchecked calls that the filters leave. A cell stays whole if any of it is wanted.
function select(state) {
  const query = state.q.trim();
  const matches = matcher(query);
  const ops = new Set([...allOps.filter(matches), ...opsSpelled(query)]);
  const bugs = new Set([...titles.keys(), ...report.causes.map((cause) => cause.known)]
    .filter((id) => id && (matches(id) || matches(titleOf(id)))));
  const isNamed = (c) => ops.has(c.op) || query.includes("::") && matches(caseId(c));
  const isWanted = (f) =>
    (!state.effect || f.cause.effect === state.effect) && (!state.kind || f.kind === state.kind) &&
    (isNamed(f.case) || bugs.has(f.cause.known) || isWatched(f.case) && matches(f.sample));
  const isListed = (c) =>
    !state.effect && !state.kind && (isNamed(c) || [...c.stale ?? [], ...c.fixed ?? []].some((id) => bugs.has(id)));
  const hasOutcome = (c) => !state.outcome || c.outcome === state.outcome;

  const cells = cellsOf(state);
  const wanted = new Set([...cells.values()].flatMap((cell) => cell.findings.filter(isWanted)));
  const withWanted = new Set([...wanted].map((f) => f.case));
  const anyOutcome = [...cells.values()].flatMap((cell) => cell.cases.filter((c) => isListed(c) || withWanted.has(c)));
  const cases = anyOutcome.filter(hasOutcome);
  const findings = allFindings.filter((f) => wanted.has(f) && hasOutcome(f.case));
  const shown = new Set([...cases, ...findings.map((f) => f.case)].map((c) => c.cell));
  return {
    cells,
    shown: [...cells.values()].filter((cell) => shown.has(cell.id)),
    anyOutcome,
    cases,
    findings,
    unchecked: unchecked.filter((row) => ops.has(row.op)),
  };
}
