"""`Op.arguments.kernel`: the answers for a program's own calls of a declared kernel."""

from functools import partial

import pytest
import torch
from kernels import own_registry  # noqa: F401

import opdb
from opdb.runtime.errors import Unchecked


def scan_one(x, gate, state, bias, factor):
    y = x.cumsum(0) * gate.repeat(1, 2) * factor + state + (0 if bias is None else bias)
    state += x.sum(0)
    return y


def scan(x, gate, cu_seqlens, state, bias=None, max_seqlen=None, factor=1.0, chunk=64):
    raise NotImplementedError("only the reference is called here")


@pytest.fixture
def kernel():
    operands = {
        "x": "* D",
        "gate": opdb.operand("* D/2", grad=False),
        "state": opdb.operand("B D", written=True),
        "bias": opdb.operand("D", optional=True),
    }
    call = partial(scan, chunk=32)
    op = opdb.define("mine.op", call, scan_one, operands=operands, result="* D", options={"factor": [2.0]}, packed=True)
    assert op.arguments.kernel.function is call
    return op.arguments.kernel


def arguments(**changes):
    x, gate = torch.arange(30.0).view(3, 10), torch.full((3, 5), 2.0)
    return {"x": x, "gate": gate, "cu_seqlens": torch.tensor([0, 1, 1, 3]), "state": torch.ones(3, 10)} | changes


def test_other_ops_have_none():
    assert opdb.get("jagged.sum").arguments.kernel is None


@pytest.mark.parametrize(("keywords", "factor"), [({}, 1), ({"factor": 7, "chunk": 32, "max_seqlen": 9}, 7)])
def test_it_takes_any_sizes_options_and_spelling_and_writes_the_state(kernel, keywords, factor):
    given = arguments()
    x, gate, state = given["x"].requires_grad_(), given["gate"].requires_grad_(), given["state"]
    [written] = kernel.written(x, gate, given["cu_seqlens"], state=state, **keywords)
    assert written is state and kernel.scratch(**given) == []
    y = kernel.reference(x, gate, given["cu_seqlens"], state=state, **keywords)
    assert torch.equal(y, torch.stack([x[0], x[1], x[1] + x[2]]) * 2 * factor + 1)
    assert torch.equal(state, torch.stack([x[0], 0 * x[0], x[1] + x[2]]) + 1) and not state.requires_grad
    y.sum().backward()
    assert x.grad[:, 0].tolist() == [2 * factor, 4 * factor, 2 * factor] and gate.grad is None


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"chunk": 64}, "'chunk', which the declaration doesn't vary"),
        ({"other": 1}, "signature"),
        ({"x": torch.ones(1, 3, 10)}, "x is declared as"),
        ({"state": None}, "state is declared as"),
        ({"gate": torch.ones(3, 10)}, "D/2"),
        ({"bias": torch.ones(1)}, "bias has the size 1"),
        ({"gate": torch.ones(4, 5)}, "gate doesn't have the rows"),
        ({"state": torch.ones(2, 10)}, "sequences"),
        ({"cu_seqlens": None}, "offsets that rise"),
        ({"cu_seqlens": torch.tensor([0, 2, 1, 3])}, "offsets that rise"),
        ({"cu_seqlens": torch.tensor([0, 1, 1, 2])}, "x doesn't have the rows"),
        ({"max_seqlen": 1}, "a sequence has 2 rows"),
    ],
)
def test_a_call_that_does_not_fit_is_unchecked(kernel, changes, message):
    with pytest.raises(Unchecked, match=message):
        kernel.reference(**arguments(**changes))


def test_jagged_tensors_come_and_go_as_components():
    operands = {"x": opdb.operand("* C", scratch=True), "y": "* C"}
    kernel = opdb.define("mine.op", torch.add, torch.Tensor.add_, operands=operands, result="* C").arguments.kernel
    x, y = (opdb.Components([torch.ones(2, 3), torch.ones(1, 3)]) for _ in range(2))
    result = kernel.reference(x, y)
    assert isinstance(result, opdb.Components) and result.lengths == [2, 1] and torch.cat(result).eq(2).all()
    assert kernel.scratch(x, y)[0] is x and torch.cat(x).eq(1).all()
    for wrong in (opdb.Components(y[::-1]), opdb.Components(y, 2), torch.ones(3, 3)):
        with pytest.raises(Unchecked):
            kernel.reference(x, wrong)
