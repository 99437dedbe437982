"""A user's axis may have any name, and a sample knows whose it is."""

import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401

import opdb
from opdb.families import axis, family
from opdb.recipes import Dense, call


def register(name, function):
    @family("power", axis(name, 1, 2, 3))
    def power(picks):
        return call(Dense((5,)), getattr(picks, name))

    return opdb.register(opdb.Op("mine.power", function, torch.pow, (power,), inplace=torch.Tensor.pow_))


@pytest.mark.parametrize("name", ["order", "grad", "variant", "cotangent", "tensors", "operands"])
def test_a_checks_axis_does_not_replace_it(name):
    op = register(name, torch.pow)
    for check in ("forward", "inplace", "backward"):
        assert {sample.call.args[1] for sample in op.samples(check=check)} == {1, 2, 3}
    results = run(["forward", "inplace", "backward", "meta", "compile", "fuzz"], op, backend=None, level="default")
    assert [each.outcome for each in results] == ["passed"] * 6


def test_both_axes_are_covered_and_can_be_named():
    def wrong_second_derivative_of_the_cube(x, n):
        return x.detach() ** n + n * x.detach() ** (n - 1) * (x - x.detach()) if n == 3 else x**n

    op = register("order", wrong_second_derivative_of_the_cube)
    [result] = run("backward", op, backend=None, level="default")
    assert {"order=3", "check_order=2"} <= set.intersection(*(set(each.tags) for each in result.new_findings))
    assert kinds(run("backward", op, backend=None, samples="power:order=3:check_order=2"))
    assert not kinds(run("backward", op, backend=None, samples="power:order=3"))


def test_samples_of_different_ops_differ():
    sin, cos, log = (opdb.get(f"foreach.{name}").samples() for name in ("sin", "cos", "log"))
    assert sin[0].name == cos[0].name == log[0].name
    assert len({*sin, *cos, *log}) == len(sin) + len(cos) + len(log)
    assert sin == opdb.list_samples("foreach.sin")
    assert opdb.cases("foreach.sin", dtypes="float32", devices="cpu")[0].sample == sin[0]
