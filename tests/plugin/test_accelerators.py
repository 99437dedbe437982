"""The harness on accelerators, by simulation: faults, several devices, streams, a device without float64."""

import re
from collections import Counter

import pytest
from simulated_device import device
from simulated_runs import case_id, run_pytest

from opdb import Case, Settings
from opdb.engine.selection import samples_of
from pytest_njt.plugin.workers import BYTES_PER_WORKER, slots_for

pytestmark = pytest.mark.skipif(device.unavailable() is not None, reason=str(device.unavailable()))

EXCUSES_ALL = 'format = 1\n[[issue]]\nid = "any"\ntype = "unsupported"\ntitle = "anything"\nops = "*"\n'
MISPLACED = {
    "side-stream": "neg=default-stream",
    "second-device": "exp=no-device-guard",
    "two-devices": "add=across-devices",
}


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    known = tmp_path_factory.mktemp("known") / "known.toml"
    known.write_text(EXCUSES_ALL)
    faults = [*MISPLACED.values(), "mul=unchecked-lengths", "norm=vector-tail"]
    return run_pytest(
        tmp_path_factory,
        *(f"--simulated-fault={each}" for each in faults),
        "--simulated-free=80,80",
        "--simulated-refusal=cos=an illegal memory access was encountered",
        f"--njt-known={known}",
        "--njt-level=quick",
        *(case_id(f"foreach.{op}", "conditions") for op in ("neg", "exp", "add", "sub", "copy")),
        *(case_id(op, "conditions") for op in ("jagged.sigmoid", "jagged.argmax")),
        case_id("foreach.mul", "errors"),
        case_id("foreach.norm", "fuzz"),
        case_id("jagged.cos", "conditions"),
    )


@pytest.mark.parametrize("condition", MISPLACED)
def test_a_kernel_in_the_wrong_place_is_caught(faulty, condition):
    findings = faulty.new_findings("foreach." + MISPLACED[condition].partition("=")[0], "conditions")
    conditions = {tag for finding in findings for tag in finding["tags"] if tag.startswith("condition=")}
    assert f"condition={condition}" in conditions
    assert ("condition=side-stream" in conditions) == (condition == "side-stream")


@pytest.mark.parametrize("op", ["foreach.sub", "foreach.copy", "jagged.sigmoid", "jagged.argmax"])
def test_a_right_kernel_is_compared_in_every_place(faulty, op):
    case = faulty.case(op, "conditions")
    listed = samples_of(Case(op, "conditions", "simulated"), Settings("quick"))
    assert {"side-stream", "second-device"} <= {sample.picks["condition"] for sample in listed}
    needs_autocast = ("autocast", "checkpoint")  # which the device lacks
    compared = [sample for sample in listed if not sample.picks["condition"].startswith(needs_autocast)]
    if op == "foreach.copy":  # which has no derivative
        compared = [sample for sample in compared if sample.picks["grad"] == "none"]
    assert (case["outcome"], case["compared"]) == ("passed", len(compared))


def test_an_illegal_access_is_no_refusal_and_is_never_unsupported(faulty):
    findings = faulty.new_findings("foreach.mul", "errors")
    assert findings and all("illegal memory access" in finding["message"] for finding in findings)
    assert all(re.search("shorter|longer|too-few|too-many", finding["sample"]) for finding in findings)


def test_nor_is_one_after_which_the_device_seems_to_go_on(faulty):
    findings = faulty.new_findings("jagged.cos", "conditions")
    assert findings and all(each["sample"] and "illegal memory access" in each["message"] for each in findings)


def test_a_fault_in_a_fuzz_case_is_a_finding_on_its_sample(faulty):
    [finding] = faulty.new_findings("foreach.norm", "fuzz")
    assert "vector-tail" in finding["tags"] and "illegal memory access" in finding["message"]


def test_running_out_of_memory_once_is_no_finding(tmp_path_factory):
    samples = "--njt-sample=list,list:sizes=block"
    done = run_pytest(
        tmp_path_factory, "--simulated-fault=neg=out-of-memory-once", samples, "-rP", case_id("foreach.neg")
    )
    assert done.status == 0 and done.case("foreach.neg")["compared"] == 2
    assert len(set(re.findall(r"neg fails in process (\d+)", done.output))) == 2


def test_a_device_like_mps(tmp_path_factory):
    """It has no float64, and its one device can be named with an index."""
    done = run_pytest(
        tmp_path_factory,
        "--simulated-lacks=float64",
        "--simulated-lacks=complex128",
        "--njt-level=quick",
        "--njt-op=foreach.mul,jagged.argmax,jagged.mul",
        "--njt-check=forward,conditions",
        "--njt-dtype=float32,float64",
        device="simulated:0",
    )
    assert done.status == 0, done.output
    assert {case["dtype"] for case in done.cases.values() if not case["compared"]} == {"float64"}
    assert done.cases["njt::foreach.mul::conditions[simulated:0-float32]"]["compared"] == 15  # not autocast


# As with CUDA once a conftest.py has started it, no fork can ask the device.
MANY_CORES = """
import os
from simulated_device.device import runtime

os.register_at_fork(after_in_child=lambda: setattr(runtime, "mem_get_info", lambda index: os._exit(1)))

def pytest_xdist_auto_num_workers():
    return 4
"""


def test_auto_starts_the_workers_that_fit_and_spreads_them(tmp_path_factory):
    plugin = tmp_path_factory.mktemp("plugin")
    (plugin / "many_cores.py").write_text(MANY_CORES)
    done = run_pytest(
        tmp_path_factory,
        *("-p", "xdist.plugin", "-p", "many_cores", "-n", "auto", "-rP"),
        "--simulated-free=1,3,2",
        "--simulated-fault=neg=device-assert",
        "--njt-op=foreach.neg",
        "--njt-check=forward",
        "--njt-sample=list",
        "--njt-dtype=int8,int16,int32,int64,float16,float32",
        imports=plugin,
    )
    assert done.status == 0 and "2 workers" in done.output, done.output
    assert set(re.findall(r"neg launches on device (\d)", done.output)) == {"1", "2"}


def test_workers_go_by_free_memory():
    assert Counter(slots_for([5 * BYTES_PER_WORKER, 0, 2 * BYTES_PER_WORKER])) == {0: 5, 2: 2}
    assert slots_for([10, 20]) == [1]
