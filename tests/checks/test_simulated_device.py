"""The suite on a second device: a simulation of a GPU, first correct and then with faults planted in it.

A device stays in a process for good, so each group of tests shares one pytest run in a subprocess.
"""

import re

import pytest
from simulated_device import device
from simulated_runs import case_id, run_pytest

pytestmark = pytest.mark.skipif(device.unavailable() is not None, reason=str(device.unavailable()))


WITH_KERNELS = ("foreach.neg", "foreach.mul", "foreach.addcmul", "foreach.copy", "foreach.norm")
ROUTED = [
    *((op, "float32") for op in WITH_KERNELS),
    ("foreach.add", "bool"),
    ("foreach.add", "int64"),
    ("foreach.exp", "complex64"),
]
CORRECT = [
    *(case_id(op, check) for op in WITH_KERNELS for check in ("forward", "errors")),
    *(case_id(op, "inplace") for op in ("foreach.neg", "foreach.add", "foreach.copy")),
    *(case_id(op, "backward") for op in ("foreach.exp", "foreach.sub", "foreach.norm")),
    *(case_id(op, "path", dtype) for op, dtype in ROUTED),
    case_id("foreach.exp", "path", "int64"),
    case_id("foreach.sin", "path"),
    case_id("foreach.norm", "forward", "bfloat16"),
    *(case_id("jagged.sin", check) for check in ("forward", "inplace", "backward")),
    *(case_id(op) for op in ("jagged.sum", "jagged.to_padded_tensor", "optim.adamax")),
]


@pytest.fixture(scope="module")
def correct(tmp_path_factory):
    return run_pytest(tmp_path_factory, "--njt-level=quick", "--njt-dtype=bool,int64,bf16,fp32,complex64", *CORRECT)


def test_a_correct_device_passes(correct):
    assert correct.status == 0, correct.output
    assert set(correct.cases) == set(CORRECT)
    assert all(case["samples"]["passed"] for case in correct.cases.values())


@pytest.mark.parametrize(("op", "dtype"), ROUTED)
def test_samples_take_both_routes(correct, op, dtype):
    routes = correct.case(op, "path", dtype)["routes"]
    assert routes["fast"] > 0
    assert routes["slow"] > 0


@pytest.mark.parametrize(("op", "dtype"), [("foreach.sin", "float32"), ("foreach.exp", "int64")])
def test_without_a_fast_kernel_every_sample_is_slow(correct, op, dtype):
    assert list(correct.case(op, "path", dtype)["routes"]) == ["slow"]


def test_the_summary_counts_the_routes(correct):
    fast, slow = (sum(case["routes"].get(route, 0) for case in correct.cases.values()) for route in ("fast", "slow"))
    assert f"Routes: {fast:,} samples took the fast route, {slow:,} the slow one" in correct.output


# fault -> the op that gets it, and the tags of which a sample needs one to show it
BUGS = {
    "last-chunk": ("neg", {"chunk-boundary"}),
    "launch-boundary": ("exp", {"launch-boundary"}),
    "unaligned-start": ("mul", {"unaligned"}),
    "empty-at-boundary": ("sub", {"empty-tensor"}),
    "unequal-strides": ("div", {"transposed", "channels-last"}),
}


@pytest.fixture(scope="module")
def buggy(tmp_path_factory):
    faults = [f"--simulated-fault={op}={fault}" for fault, (op, _) in BUGS.items()]
    cases = [case_id(f"foreach.{op}") for op, _ in BUGS.values()]
    cases += [case_id("foreach.add"), case_id("foreach.add", "path")]
    return run_pytest(
        tmp_path_factory, *faults, "--simulated-fault=add=silent-fallback", "--njt-sample=[lL]ist*", *cases
    )


@pytest.mark.parametrize("fault", BUGS)
def test_a_planted_bug_is_caught_by_the_samples_meant_for_it(buggy, fault):
    op, tags = BUGS[fault]
    findings = buggy.new_findings(f"foreach.{op}")
    assert buggy.status == 1
    assert buggy.case(f"foreach.{op}")["outcome"] == "failed"
    assert {finding["kind"] for finding in findings} == {"wrong-value"}
    assert all(tags & set(finding["tags"]) for finding in findings)


def test_only_the_path_check_sees_a_silent_fallback(buggy):
    assert not buggy.new_findings("foreach.add")
    findings = buggy.new_findings("foreach.add", "path")
    assert {finding["kind"] for finding in findings} == {"wrong-path"}
    assert all({"transposed", "channels-last"} & set(finding["tags"]) for finding in findings)
    assert re.match(r"took the slow route \(aten\.add_?\.Tensor on each tensor\), but it meets", findings[0]["message"])


FATAL, TOO_LARGE = "list:sizes=block", "list:sizes=chunks"
MIXED = ("List:mix=cpu-last", "List:other=cpu-zero-dim", "Tensor:where=cpu")


@pytest.fixture(scope="module")
def failing(tmp_path_factory):
    """Exact names run in the order given, so each fatal sample has a harmless one before and after it."""
    samples = ["list", FATAL, "list:align=1", TOO_LARGE, "list:align=2", *MIXED, "List:other=transposed"]
    return run_pytest(
        tmp_path_factory,
        "--simulated-fault=neg=device-assert",
        "--simulated-fault=exp=out-of-memory",
        "--simulated-fault=div=unequal-strides",
        "--simulated-memory=100000",
        f"--njt-sample={','.join(samples)}",
        *(case_id(f"foreach.{op}") for op in ("neg", "exp", "sin", "mul")),
        *(case_id(f"foreach.{op}", "path") for op in ("mul", "div")),
    )


@pytest.mark.parametrize(("op", "cause"), [("neg", "device-side assert"), ("exp", "out of memory")])
def test_a_lost_device_costs_one_sample_and_a_fresh_process(failing, op, cause):
    findings = {finding["sample"]: finding for finding in failing.new_findings(f"foreach.{op}")}
    assert set(findings) == {FATAL, TOO_LARGE}
    assert findings[FATAL]["kind"] == "unexpected-error"
    assert cause in findings[FATAL]["message"]
    assert failing.case(f"foreach.{op}")["samples"]["passed"] == 3

    calls = re.findall(rf"^{op} (fails|runs) in process (\d+)$", failing.output, re.MULTILINE)
    *tried, lost = [index for index, (what, _) in enumerate(calls) if what == "fails"]
    assert [calls[index][1] != calls[lost][1] for index in tried] == [True] * (cause == "out of memory")
    later = {process for _, process in calls[lost + 1 :]}
    assert later
    assert calls[lost][1] not in later


def test_running_out_of_memory_while_building_operands_costs_one_sample(failing):
    [finding] = failing.new_findings("foreach.sin")
    assert (finding["sample"], finding["kind"]) == (TOO_LARGE, "unexpected-error")
    assert "tried to allocate" in finding["message"]
    assert failing.case("foreach.sin")["samples"]["passed"] == 4


def test_mixed_devices_give_right_results_by_the_predicted_routes(failing):
    assert failing.case("foreach.mul")["samples"]["passed"] == len(MIXED) + 1
    path = failing.case("foreach.mul", "path")
    assert path["outcome"] == "passed"
    assert path["routes"] == {"fast": 1, "slow": 3}  # only a CPU scalar tensor leaves the lists on the fast route


def test_a_wrong_result_on_the_wrong_route_is_reported_once(failing):
    [finding] = failing.new_findings("foreach.div", "path")
    assert (finding["sample"], finding["check"]) == ("List:other=transposed", "forward")


def test_a_device_that_refuses_all_that_the_cpu_answers_fails_unless_it_lacks_the_kernel(tmp_path_factory):
    done = run_pytest(
        tmp_path_factory,
        "--simulated-refusal=cos=the kernel image did not load",
        "--simulated-refusal=tan='tan' not implemented for 'Double'",
        "--njt-level=quick",
        "--njt-op=foreach.cos,foreach.tan",
        "--njt-check=forward",
        "--njt-dtype=float64",
        "--njt-sample=list,list:sizes=block",
    )
    [finding] = done.new_findings("foreach.cos", dtype="float64")
    assert finding["kind"] == "nothing-compared"
    assert "the kernel image did not load" in finding["message"]
    assert done.case("foreach.tan", dtype="float64")["outcome"] == "skipped"


def test_the_functional_copy_has_no_fast_route(tmp_path_factory):
    done = run_pytest(
        tmp_path_factory, "--njt-sample=List,List:align=1,List:variant=inplace", case_id("foreach.copy", "path")
    )
    assert done.status == 0 and done.case("foreach.copy", "path")["routes"] == {"slow": 2, "fast": 1}
