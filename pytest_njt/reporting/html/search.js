// What the search box and the filters pick out.

// `_foreach_add_` and `foreach.add` are one name, and so are `LayerNorm` and `layer_norm`.
const squashed = (name) => name.toLowerCase().replace(/[^\p{L}\p{N}]/gu, "");
const LIST_NAMESPACES = ["foreach", "fused", "optim"]; // without its namespace, `add` is the jagged op
const OVERLOAD = /(?<=aten\W+\w+|_foreach_\w+)\.\w+$/; // as in aten.add.Tensor
const CALL_ARGUMENTS = /(?<=\w)\(.*/; // as in torch.add(x, 1)
const UPSTREAM_PREFIX = /^(.*#|.*\/(issues|pull)\/)/; // as in pytorch#123, or in a link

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
  const parts = query.replace(OVERLOAD, "").split(/\.|::/);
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

// A word of the query, with the ops and the known bugs that it names.
function termOf(word) {
  const matches = matcher(word);
  const upstream = word.replace(UPSTREAM_PREFIX, "");
  const isNamedBug = (id) => matches(id) || matches(titleOf(id)) || issues.get(id)?.upstream.includes(upstream);
  const ops = new Set([...allOps.filter(matches), ...opsSpelled(word)]);
  const bugs = new Set(distinct([...titles.keys(), ...knownCauses.keys()]).filter(isNamedBug));
  const lower = word.toLowerCase();
  return {
    ops,
    bugs,
    namesCase: (c) => ops.has(c.op) || [c.check, c.device, c.dtype, DTYPES.get(c.dtype)].includes(lower) ||
      word.includes("::") && matches(caseId(c)),
    namesCause: (cause) => bugs.has(cause.known) || cause.effect === lower,
    namesFinding: (f) => f.kind === lower || isWatched(f.case) && matches(f.sample) ||
      !f.cause.known && matches(f.message),
  };
}

// What the filters leave: cells, cases, findings, unmet bugs and unchecked calls. A cell stays whole if any of it is
// wanted. Each word of the query has to name something of a finding, in any order.
function select(state) {
  const terms = state.q.replace(CALL_ARGUMENTS, "").split(/[\s,]+/).filter(Boolean).map(termOf);
  const hasEffect = (cause) => !state.effect || cause.effect === state.effect;
  const isWanted = (f) => hasEffect(f.cause) && (!state.kind || f.kind === state.kind) &&
    terms.every((term) => term.namesCase(f.case) || term.namesCause(f.cause) || term.namesFinding(f));
  const isWantedUnmet = (each) => hasEffect(each.cause) && !state.kind &&
    terms.every((term) => term.namesCase(each.case) || term.namesCause(each.cause));
  const isListed = (c) => !state.effect && !state.kind &&
    terms.every((term) => term.namesCase(c) || [...c.stale ?? [], ...c.fixed ?? []].some((id) => term.bugs.has(id)));
  const hasOutcome = (c) => !state.outcome || c.outcome === state.outcome;

  const cells = cellsOf(state);
  const inCells = [...cells.values()].flatMap((cell) => cell.cases).filter(hasOutcome);
  const wanted = new Set([...cells.values()].flatMap((cell) => cell.findings.filter(isWanted)));
  const findings = allFindings.filter((f) => wanted.has(f) && hasOutcome(f.case));
  const unmet = unmetIn(inCells).filter(isWantedUnmet);
  const cases = distinct([...inCells.filter(isListed), ...[...findings, ...unmet].map((each) => each.case)]);
  const shown = new Set(cases.map((c) => c.cell));
  return {
    cells,
    shown: [...cells.values()].filter((cell) => shown.has(cell.id)),
    cases,
    findings,
    unmet,
    unchecked: unchecked.filter((row) => terms.every((term) => term.ops.has(row.op))),
  };
}
