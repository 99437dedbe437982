"""The samples at scale catch what smaller ones can't, even where the dense op is as wrong, and spare a right kernel."""

import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401

import opdb
from opdb import known
from opdb.checks import CHECKS
from opdb.engine import planning, runner
from opdb.model.results import Case
from opdb.runtime.devices import torch_release
from opdb.scripts import script_for

MILLION = "Scalar:sizes=1050001_5:values=equal:ord=1"
while_the_norm_drifts = pytest.mark.skipif(torch_release() > (2, 14), reason="this release's dense norm is accurate")


def findings(op, check, dtype, name, rules=(), **changes):
    """Those of a sample, with other functions in the place of PyTorch's own."""
    op = opdb.get(op).having(**changes)
    return runner.run_sample(op, CHECKS[check], planning.named(op, CHECKS[check], dtype, name, 0), rules=rules)


def norm_in_float64(tensors, ord=2):
    return [each.double().norm(ord).to(each.dtype) for each in tensors]


def dense_norm(tensors, ord=2):
    return [torch.linalg.vector_norm(each, ord) for each in tensors]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(MILLION, marks=while_the_norm_drifts),
        "Scalar:values=squares-overflow",
        "Scalar:values=squares-underflow",
    ],
)
def test_the_dense_ops_error_excuses_nothing(name):
    assert not findings("foreach.norm", "forward", "float32", name, call=norm_in_float64)
    assert [each.kind for each in findings("foreach.norm", "forward", "float32", name, call=dense_norm)] == [
        "wrong-value"
    ]


@while_the_norm_drifts
def test_the_known_drift_hides_no_smaller_bug():
    def a_little_more(tensors, ord):
        return [
            each * 1.003 if tensor.numel() > 5 else each
            for each, tensor in zip(dense_norm(tensors, ord), tensors, strict=True)
        ]

    rules = known.load().rules(Case("foreach.norm", "forward", "cpu", "float32"), torch_release())
    assert not findings("foreach.norm", "forward", "float32", MILLION, rules, call=dense_norm)
    assert findings("foreach.norm", "forward", "float32", MILLION, rules, call=a_little_more)


@pytest.mark.parametrize("kernel", [dense_norm, norm_in_float64])
def test_a_users_kernel_may_be_right_or_as_wrong_as_the_dense_op(kernel):
    opdb.implements("foreach.norm", backend="mine")(lambda tensors, ord=2, dtype=None: kernel(tensors, ord))
    assert kinds(run("forward", "foreach.norm", samples=[MILLION, "Scalar:values=squares-overflow"])) == set()


def test_a_gradient_that_stalls_as_the_references_does():
    def look_up_in_float32(indices, table):
        return torch.nn.functional.embedding(indices, table.float()).to(table.dtype)

    def stalling(indices, table):
        return torch.nn.functional.embedding(indices, table)

    name = "look-up:lengths=3000_3:cotangent=ones"
    assert not findings("jagged.embedding", "backward", "bfloat16", name, call=look_up_in_float32)
    assert [each.aspect for each in findings("jagged.embedding", "backward", "bfloat16", name, call=stalling)] == [
        "gradient"
    ]


def test_an_update_that_only_racing_threads_lose():
    def put(x, indices, values, accumulate):
        if torch.get_num_threads() > 1 and not torch.are_deterministic_algorithms_enabled():
            indices, values = [each[1:] for each in indices], values[1:]
        return torch.index_put(x, indices, values, accumulate)

    samples = opdb.list_samples("jagged.index_put", check="conditions")
    name = next(each.name for each in samples if "condition=racing-threads" in each.tags)
    assert not findings("jagged.index_put", "conditions", "float32", name)
    assert findings("jagged.index_put", "conditions", "float32", name, call=put)


def test_a_name_asks_for_any_number_of_sequences():
    sample = planning.named(opdb.get("jagged.sum"), CHECKS["forward"], "float32", "reduce:lengths=5of1_2", 0)
    assert sample.call.args[0].ragged.lengths == (1, 2, 1, 2, 1)
    for label in ("0of1", "of1", "5of", "99999999999of1"):
        assert not planning.named(opdb.get("jagged.sum"), CHECKS["forward"], "float32", f"reduce:lengths={label}", 0)


def test_users_ops_get_huge_batches_only_at_the_full_level():
    def has_one(op, level):
        return any("lengths=65600of1_2_3" in each.tags for each in opdb.list_samples(op, level=level))

    mine = opdb.define("mine.double", lambda x: x * 2, lambda x: x * 2, operands={"x": "* C"}, result="* C")
    assert [has_one("jagged.sum", level) for level in ("quick", "default")] == [False, True]
    assert [has_one(mine, level) for level in ("default", "full")] == [False, True]


@while_the_norm_drifts
def test_a_drift_gets_a_short_script_that_fails():
    [result] = opdb.run("foreach.norm", "forward", devices="cpu", dtypes="float32", samples=MILLION)
    script = script_for(result.case, result.findings[0])
    assert len(script) < 3000
    with pytest.raises(AssertionError, match="expected"):
        exec(script, {})


@while_the_norm_drifts
def test_the_watch_knows_the_drift_and_the_stalled_gradient():
    indices = torch.nested.nested_tensor([torch.zeros(1024, dtype=torch.long)], layout=torch.jagged)
    table = torch.zeros(1, 1, dtype=torch.bfloat16, requires_grad=True)
    with opdb.watch() as watched:
        torch._foreach_norm([torch.full((2**20,), 0.1)], 1)
        torch._foreach_norm([torch.ones(2**20)])
        torch._foreach_norm([torch.tensor([3e19, 4e19])])
        torch.nn.functional.embedding(indices, table).values().sum().backward()
    assert [each.known for each in watched.findings] == [
        "cpu-norm-of-millions-drifts",
        "norm-squares-leave-the-range",
        "embedding-gradient-sums-in-half",
    ]
