"""The script for a finding of a declared op fails as the op did, and passes once the bug is gone."""

import pytest
from kernels import own_registry, run  # noqa: F401

import opdb

BUG = True


def store(x, cu_seqlens, scale, bias, cache):
    y = x.float() * scale + (0 if bias is None else bias)
    cache.copy_((y.detach() * (1 + BUG)).clamp(-448, 448))
    return y


def store_one(x, scale, bias, cache):
    y = x.to(scale.dtype) * scale + (0 if bias is None else bias)
    cache.copy_(y.clamp(-448, 448))
    return y


def gate_and_count(x, gate, count):
    count += 1
    return x * (gate if BUG else gate.detach() + 0 * gate), x.sum()


def gate_and_count_one(x, gate, count):
    count += 1
    return x * gate.detach(), x.sum()


def triple(x):
    x.copy_(x.detach() * 3 + (x - x.detach()) * (3 + BUG))


FLOAT8 = {
    "x": opdb.operand("* C", dtype="float8_e5m2"),
    "scale": "C",
    "bias": opdb.operand("C", optional=True),
    "cache": opdb.operand("* C", dtype="float8_e4m3fn", written=True),
}
COUNTED = {"x": "N C", "gate": "C", "count": opdb.operand("", written=True)}
BUGS = {
    "cache after the call": (store, store_one, {"operands": FLOAT8, "result": "* C", "packed": True}, "declared"),
    "the gradient of gate": (
        gate_and_count,
        gate_and_count_one,
        {"operands": COUNTED, "result": ["N C", ""]},
        "declared:grad=only-1:outputs=first",
    ),
    "the gradient of x": (
        triple,
        lambda x: x.mul_(3),
        {"operands": {"x": opdb.operand("B C", written=True, grad=True)}},
        "declared",
    ),
}


@pytest.mark.parametrize("subject", BUGS)
def test_a_script_shows_the_bug(subject):
    kernel, reference, declared, sample = BUGS[subject]
    opdb.define("mine.op", kernel, reference, **declared)
    [result] = run("backward" if "gradient" in subject else "forward", "mine.op", backend=None, samples=sample)
    script = opdb.scripts.script_for(result.case, result.new_findings[0])
    print(script)  # shown if the test fails
    assert subject in script and "opdb" not in script and "did not fail" not in script
    with pytest.raises(AssertionError, match="expected"):
        exec(script, {})
    exec(script.replace("BUG = True", "BUG = False"), {})
