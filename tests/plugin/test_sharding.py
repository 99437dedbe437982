"""Shards are disjoint, complete and balanced."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_njt.plugin import sharding

SELECTION = ("--njt-op=foreach.neg,foreach.abs", "--njt-check=forward", "--njt-device=cpu", "--njt-level=quick")
SIX = (*SELECTION, "--njt-dtype=float32,float64,int64")


def collected(njt, *args):
    run = njt.run("--collect-only", "-q", *args, report=False)
    return [line for line in run.result.outlines if "::" in line]


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(st.dictionaries(st.text(max_size=3), st.floats(0, 100), min_size=1), st.integers(1, 9), st.randoms())
def test_the_split_is_balanced_whatever_the_order(seconds, count, random):
    shards = sharding.assign(seconds, count)
    assert shards.keys() == seconds.keys()
    assert set(shards.values()) == set(range(1, min(count, len(seconds)) + 1))
    loads = [sum(seconds[name] for name in shards if shards[name] == shard) for shard in range(1, count + 1)]
    assert max(loads) - min(loads) <= max(seconds.values()) + 0.01 * len(seconds)
    assert sharding.assign(dict(random.sample(list(seconds.items()), len(seconds))), count) == shards


def test_estimates_are_scaled_to_the_machine_that_measured():
    assert sharding.costs({"a": 1.0, "b": 2.0}, {"a": 3.0, "gone": 50.0}) == {"a": 3.0, "b": 6.0}


def test_the_split_is_the_same_under_any_hash_seed():
    script = (
        "from pytest_njt.plugin.sharding import *\n"
        "names = {f'case{n}' for n in range(40)}\n"
        "seconds = costs(dict.fromkeys(names, 0.1), {name: len(name) / 7 for name in names if '1' in name})\n"
        "print(sorted(assign(seconds, 3).items()), [by_hash(name, 3) for name in sorted(names)])"
    )
    root = Path(__file__).parents[2]
    outputs = {
        subprocess.check_output([sys.executable, "-c", script], cwd=root, env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "123"
    }
    assert len(outputs) == 1


def test_shards_share_out_the_cases_and_the_users_tests(njt):
    njt.write("test_mine.py", "import pytest\n@pytest.mark.parametrize('n', range(9))\ndef test_it(n): pass")
    args = ("--njt-op=foreach.a*", "test_mine.py")
    shards = [collected(njt, *args, f"--njt-shard={index}/3") for index in (1, 2, 3)]
    assert all(shards)
    assert Counter(name for shard in shards for name in shard) == Counter(collected(njt, *args))


def test_each_shards_report_describes_the_whole_selection(njt):
    whole = njt.run(*SIX, "-k", "not int64")
    first, second = (njt.run(*SIX, "-k", "not int64", f"--njt-shard={index}/2") for index in (1, 2))
    assert whole.report["selection"]["cases"] == 4
    assert first.report["selection"] == second.report["selection"] == whole.report["selection"]
    assert (first.report["shard"], first.report["partial"]) == ([1, 2], False)
    assert sorted([*first.cases, *second.cases]) == list(whole.cases)


def test_durations_from_an_earlier_report_decide_the_split(njt):
    report = njt.run(*SIX).report
    for case in report["cases"]:
        case["seconds"] = 1.0
    report["cases"][2]["seconds"] = 60.0
    njt.write("earlier.json", json.dumps(report))
    assert collected(njt, *SIX, "--njt-shard=1/2", "--njt-durations=earlier.json") == [report["cases"][2]["id"]]


def test_a_shard_without_cases_passes(njt):
    run = njt.run(*SIX, "--njt-shard=7/7")
    assert (run.ret, run.report["cases"], run.report["partial"]) == (0, [], False)


def test_a_duration_that_is_no_duration_is_a_usage_error(njt):
    stored = (Path(__file__).parents[1] / "data" / "report-format-1.json").read_text()
    for seconds in ("NaN", "-3"):
        njt.write("earlier.json", stored.replace("0.02", seconds))
        run = njt.run(*SIX, "--njt-shard=1/2", "--njt-durations=earlier.json")
        assert run.ret == 4 and "earlier.json: cases[0].seconds: Input should be" in run.output
