"""docs/levels.md shows the very tables that the engine reads. Run this file with `python` to print them."""

from pathlib import Path

import pytest

import opdb
from opdb.engine import levels
from opdb.model.families import HUGE, LARGE, RARE
from opdb.runtime.dtypes import DTYPES

PAGE = Path(__file__).parents[2] / "docs" / "levels.md"
STRENGTHS = {1: "each", 2: "key pairs", 3: "pairs", 4: "every pair"}


def table(*rows):
    head, *body = ("| " + " | ".join(row) + " |" for row in rows)
    return "\n".join([head, "|" + " --- |" * len(rows[0]), *body])


def dtypes_table():
    def cell(row, level):
        listed = "all" if len(getattr(row, level)) == len(DTYPES) else ", ".join(getattr(row, level)) or "none"
        more = {"default": ", and one of ", "full": ", "}.get(level) if row.in_turns else None
        is_heavy_only = level == "quick" and row.light_ops_from != level
        return listed + (more + ", ".join(row.in_turns) if more else "") + " (not for light ops)" * is_heavy_only

    rows = ([name, *(cell(row, level) for level in levels.LEVELS)] for name, row in levels.SCHEDULES.items())
    return table(["check", *levels.LEVELS], *rows)


def depths_table():
    def words(depth):
        sizes = next(
            word
            for trait, word in ((LARGE, "S"), (RARE, "M"), (HUGE, "L"), (None, "XL"))
            if trait in (*depth.without, None)
        )
        thinned = f", 1 in {depth.one_in}" * (depth.one_in > 1)
        turns = f" (pairs for 1 op in {depth.pairs_for_one_op_in})" * bool(depth.pairs_for_one_op_in)
        return f"{STRENGTHS[depth.strength]}{turns}{thinned}, {sizes}"

    rows = (
        [kind.value + f": {check}" * bool(check), *(" / ".join(map(words, pair)) for pair in row)]
        for (kind, check), row in levels.DEPTHS.items()
    )
    return table(["op", *levels.LEVELS], *rows)


def steps_table():
    rows = (
        [check + f", in {step.dtype}" * bool(step.dtype), step.what, *(each or "never" for each in step[2:6])]
        for check, own in levels.STEPS.items()
        for step in own
    )
    return table(["check", "samples", "most ops, and yours", "foreach", "light", "pointwise jagged"], *rows)


TABLES = [dtypes_table, depths_table, steps_table]


@pytest.mark.parametrize("make", TABLES)
def test_the_manual_shows_the_table(make):
    assert make() in PAGE.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["foreach.add", "jagged.softmax", "jagged.tanh", "jagged.embedding"])
@pytest.mark.parametrize("check", ["forward", "meta", "compile", "conditions"])
def test_a_level_runs_all_that_the_one_below_it_does(name, check):
    quick, default, full = (set(opdb.list_samples(name, check=check, level=level)) for level in levels.LEVELS)
    assert quick and quick <= default <= full and quick < full


if __name__ == "__main__":
    print(*(make() for make in TABLES), sep="\n\n")
