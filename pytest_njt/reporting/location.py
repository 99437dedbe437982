"""Says in words where the wrong elements of some findings lie, which often points at the faulty loop."""

from collections.abc import Iterator, Sequence

from pytest_njt.reporting.records import FindingRecord, SpanRecord

_OF_A_RESULT = ("tensor", "component", "sequence")  # the other units count within one of these
_END_PART = 4  # "the last 3" is only worth saying if that is at most a quarter of the whole


def _joined_spans(findings: Sequence[FindingRecord]) -> Iterator[SpanRecord]:
    """Yield a span that covers all of the findings, for each unit that every one of them is counted in."""
    by_unit: dict[str, list[SpanRecord]] = {}
    for finding in findings:
        for span in finding.get("spans", ()):
            by_unit.setdefault(span[0], []).append(span)
    for unit, spans in by_unit.items():
        if len(spans) == len(findings):
            _, firsts, lasts, from_ends, sizes = zip(*spans, strict=True)
            yield unit, min(firsts), max(lasts), max(from_ends), max(sizes)


def _in_words(span: SpanRecord, *, is_packed: bool) -> Iterator[str]:
    """Yield nothing for a span that leaves out too little to be a hint.

    The rows of a packed tensor count from the start of their sequence, which the words have to say.
    """
    unit, first, last, from_end, size = span
    position = "index" if unit == "element" else unit
    of_a_sequence = " of each sequence" if is_packed and unit == "row" else ""
    of_each = of_a_sequence or ("" if unit in _OF_A_RESULT else " of each tensor")

    def some(count: int) -> str:
        return unit if count == 1 else f"{count:,} {unit}s"

    if first == last and size > 1:
        yield f"only {'at' if unit == 'element' else 'in'} {position} {first:,}{of_a_sequence}"
    elif first > 0:
        yield f"from {position} {first:,}{of_a_sequence} on"
    elif (last + 1) * _END_PART <= size:
        yield f"in the first {some(last + 1)}{of_each}"
    if from_end * _END_PART <= size or from_end == 1 < size:
        yield f"in the last {some(from_end)}{of_each}"


def where_wrong(findings: Sequence[FindingRecord]) -> str:
    """Return words such as "only in component 0; from row 64 on", or "" if the wrong elements are all over."""
    spans = list(_joined_spans(findings))
    is_packed = any(unit == "sequence" for unit, *_ in spans)
    return "; ".join(words for span in spans for words in _in_words(span, is_packed=is_packed))
