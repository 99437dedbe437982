"""A watch checks tensors of any size, every tensor of a list, and data that first comes late."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from watched_programs import found, here, packed, wrong_cpu_kernel, wrong_kernel

import opdb
from opdb.runtime.devices import torch_release

aten = torch.ops.aten
pytestmark = pytest.mark.skipif(torch_release() < (2, 11), reason="the programs need kernels that came later")
only_2_13 = pytest.mark.skipif(torch_release() != (2, 13), reason="they meet the bugs of one release")


def batch(components=40, length=128, width=64, dtype=torch.float32):
    rows = torch.randn(components * length, width, generator=torch.Generator().manual_seed(0)).to(dtype)
    return packed(rows.requires_grad_(), list(range(0, len(rows) + 1, length)))


@pytest.mark.parametrize("place", [(0, 0), (255, 255), (256, 0), (2048, 254)])
def test_a_wrong_element_at_an_edge_of_a_large_tensor_is_named_by_its_own_index(place):
    def wrong(tensors, scalar):
        for tensor in tensors:
            tensor.mul_(scalar)
        tensors[1][place] = 7

    tensors = [torch.ones(8), torch.ones(2049, 256 - (place[1] == 254))]
    with wrong_cpu_kernel("_foreach_mul_.Scalar", wrong), opdb.watch() as watched:
        torch._foreach_mul_(tensors, 2.0)
    assert found(watched) == ["foreach.mul"] and watched.in_part == 1
    assert watched.findings[0].message.startswith(f"target[1] at index {place}: got 7.0, expected 2.0")


def test_the_windows_move_on_so_that_the_middle_is_checked_too():
    def wrong(tensors):
        results = [-tensor for tensor in tensors]
        results[0][1_000_000:1_002_000] = 0
        return results

    tensors = [torch.ones(2_000_000)]
    with wrong_cpu_kernel("_foreach_neg", wrong), opdb.watch() as watched:
        for _ in range(3):
            torch._foreach_neg(tensors)
    assert found(watched) == ["foreach.neg"]


def test_a_foreach_op_is_held_to_numpy_where_the_dense_op_is_as_wrong():
    with wrong_cpu_kernel("expm1", lambda x: x.exp() - 1.001), opdb.watch() as watched:
        torch._foreach_expm1([torch.rand(5)])
    assert found(watched) == ["foreach.expm1"] and "according to NumPy" in watched.findings[0].message


def test_every_tensor_of_a_long_list_is_in_the_first_norm():
    def wrong(tensors, ord=2, dtype=None):
        return [tensor.norm() * (1.1 if number == 17 else 1) for number, tensor in enumerate(tensors)]

    tensors = [torch.ones(300_000) for _ in range(30)]
    with wrong_cpu_kernel("_foreach_norm.Scalar", wrong), opdb.watch() as watched:
        torch._foreach_norm(tensors)
    assert found(watched) == ["foreach.norm"] and watched.findings[0].message.startswith("result[17]")


@only_2_13
def test_one_transposed_gradient_among_many_large_parameters():
    weights, pull = [nn.Parameter(torch.zeros(192, 192)) for _ in range(48)], torch.randn(192, 192)
    optimizer = torch.optim.SGD([{"params": weights[:8]}, {"params": weights[8:]}], lr=0.125, fused=True)
    with opdb.watch() as watched:
        for step in range(6):
            for number, weight in enumerate(weights):
                weight.grad = pull.clone().t() if (step, number) == (5, 20) else pull.clone()
            optimizer.step()
    [finding] = watched.findings
    assert (finding.parameter, bool(finding.known)) == ("12 of group 1", True)
    assert (watched.parameters_compared, watched.parameters) == (48, 48)


@only_2_13
@pytest.mark.parametrize("are_names_given", [False, True])
def test_a_large_parameter_is_checked_and_named(are_names_given, tmp_path):
    model = nn.ModuleDict({"encoder": nn.Linear(8, 8), "decoder": nn.Linear(2048, 256, False, dtype=torch.bfloat16)})
    optimizer = torch.optim.SGD(model.named_parameters() if are_names_given else model.parameters(), 1.0, fused=True)
    sum(parameter.sum() for parameter in model.parameters()).backward()
    with opdb.watch(scripts=tmp_path) as watched:
        _, line = optimizer.step(), here()
    [finding] = watched.findings
    assert (finding.where, finding.parameter, bool(finding.known)) == (line, "decoder.weight", True)
    with pytest.raises(AssertionError):
        runpy.run_path(finding.script)


@pytest.mark.parametrize(("name", "options"), [("AdamW", {"fused": True}), ("Adafactor", {"foreach": True})])
def test_every_large_parameter_has_its_step_checked_early(name, options):
    weights = [nn.Parameter(torch.randn(1500, 1000)) for _ in range(4)]
    optimizer = getattr(torch.optim, name)(weights, **options)
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    with opdb.watch() as watched:
        optimizer.step()
        optimizer.step()
    assert (found(watched), watched.unchecked_by_reason, watched.parameters_compared) == ([], {}, 4)


def test_a_parameter_that_first_gets_a_gradient_late_is_checked_then():
    weights = [nn.Parameter(torch.ones(3)) for _ in range(2)]
    optimizer = torch.optim.Adam(weights, foreach=True)
    with opdb.watch() as watched:
        for step in range(9):
            for weight in weights[: 1 + (step == 8)]:
                weight.grad = torch.ones(3)
            optimizer.step()
    assert (found(watched), watched.parameters_compared) == ([], 2)


def through_a_layer(layer, x):
    with opdb.watch() as watched:
        (layer(x).values() * torch.linspace(-1, 2, layer(x).values().shape[-1])).sum().backward()
    assert not watched.unchecked
    return watched


@pytest.mark.parametrize("wrong", [0, 1, 2])
def test_each_gradient_of_a_large_linear_layer(wrong):
    def spoilt(real, *args, **kwargs):
        return tuple(each * 1.02 if number == wrong else each for number, each in enumerate(real(*args, **kwargs)))

    layer = nn.Linear(64, 4200)
    assert found(through_a_layer(layer, batch(12))) == []
    with wrong_kernel(aten.linear_backward.default, spoilt):
        watched = through_a_layer(layer, batch(12))
    assert set(found(watched)) == {"jagged.linear"}
    assert watched.findings[0].parameter == [None, "weight", "bias"][wrong]


def test_the_gradient_of_a_large_table():
    table, ids = nn.Embedding(3000, 128), packed(torch.randint(3000, (300,)), [0, 100, 300])
    assert found(through_a_layer(table, ids)) == []
    with wrong_kernel(aten.embedding_dense_backward.default):
        assert set(found(through_a_layer(table, ids))) == {"jagged.embedding"}


@only_2_13
def test_a_weights_gradient_that_is_only_wrong_over_a_whole_large_batch():
    norm = nn.LayerNorm(64, dtype=torch.bfloat16)
    with opdb.watch() as watched:
        norm(batch(64, dtype=torch.bfloat16)).values().sum().backward()
    assert found(watched) == ["jagged.layer_norm"] and watched.findings[0].parameter in ("weight", "bias")


def test_a_wrong_component_of_a_large_batch_is_named_by_its_own_number():
    def wrong(real, x):
        result = real(x)
        result._values.data[-1, 3] = 5
        return result

    with wrong_kernel(aten.sin.default, wrong), opdb.watch() as watched:
        batch().sin()
    assert watched.findings[0].message.startswith("result component[39] at index (127, 3): got 5.0")


def test_a_large_operand_that_is_only_borrowed_has_to_stay_as_it_was():
    def wrong(real, table, ids, *args):
        result = real(table, ids, *args)
        table.mul_(2)
        return result

    with wrong_kernel(aten.embedding.default, wrong), opdb.watch() as watched:
        F.embedding(packed(torch.arange(5), [0, 2, 5]), torch.randn(3000, 128))
    assert [each.kind for each in watched.findings] == ["input-changed"]


def with_infinity(rows):
    rows[len(rows) // 2 + 1, 1] = torch.inf
    return rows


@pytest.mark.parametrize("size", [4, 2000])
@pytest.mark.parametrize("kind", ["holes", "empty", "infinity"])
def test_data_that_first_comes_late_is_checked_when_it_comes(kind, size):
    def wrong(real, x):
        """It is wrong only in the unusual component."""
        result = real(x)
        for start, length in zip(x.offsets().tolist(), x.lengths().tolist(), strict=False):
            if length < 50 or x._values[start : start + 50].isinf().any():
                result._values[start : start + length] += 1
                result._values[-1] += not length
        return result

    offsets, rows = list(range(0, 50 * size + 1, 50)), torch.rand(50 * size, 4)
    with wrong_kernel(aten.tanh.default, wrong), opdb.watch() as watched:
        for step in range(12):
            lengths = [50] * size
            if step == 11:
                lengths[size // 2] = {"holes": 40, "empty": 0}.get(kind, 50)
                rows = with_infinity(rows) if kind == "infinity" else rows
            packed(rows, offsets, lengths).tanh()
    assert found(watched) == ["jagged.tanh"]


def test_an_infinite_gradient_late_in_a_run_is_in_the_windows():
    def wrong(tensors, scalar):
        for tensor in tensors:
            tensor.mul_(scalar).nan_to_num_(posinf=0)

    tensors = [torch.ones(40_000, 100)]
    with wrong_cpu_kernel("_foreach_mul_.Scalar", wrong), opdb.watch() as watched:
        for step in range(9):
            torch._foreach_mul_([with_infinity(tensors[0])] if step == 8 else tensors, 1.0)
    assert found(watched) == ["foreach.mul"]


@only_2_13
def test_a_call_that_a_known_silent_bug_selects_is_checked_more_often():
    def checks(dtype):
        x = packed(torch.rand(6, 2).to(dtype), [0, 2, 6])
        with opdb.watch() as watched:
            for _ in range(40):
                F.layer_norm(x, x.shape[1:]) if dtype == torch.half else x.sin()
        return watched.compared

    assert checks(torch.float32) == 4 < 10 < checks(torch.half)


def test_the_references_gradient_of_a_constructor_takes_no_buffer_for_each_component():
    from reference_impls.jagged_constructors import nested_tensor_from_jagged

    rows = torch.randn(600, 2, requires_grad=True)
    components = nested_tensor_from_jagged(rows, torch.arange(0, 601, 3), torch.full((200,), 2))
    assert len({each.grad_fn for each in components}) == 1
    assert all(torch.equal(each, rows[3 * index : 3 * index + 2]) for index, each in enumerate(components))
