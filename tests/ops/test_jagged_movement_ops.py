"""Bugs planted in the jagged ops that move, copy or draw data are caught, and the real ops pass."""

import pytest
import torch

import opdb
from opdb import known
from opdb.comparison.structure import leaves, to_components
from opdb.engine import registry, runner
from opdb.model.results import Case, Settings
from opdb.ops.jagged_factories import jagged_factory_db
from opdb.ops.jagged_indexing import jagged_indexing_db
from opdb.ops.jagged_shapes import jagged_shape_db
from opdb.runtime import torch_private
from opdb.runtime.devices import torch_release


@pytest.fixture
def new_findings(monkeypatch):
    """Runs a case of an op in which `fields` are replaced."""

    def run(name, check="forward", *, samples=(), level="quick", **fields):
        planted = opdb.get(f"jagged.{name}").having(**fields)
        with monkeypatch.context() as patch:
            patch.setattr(registry, "get", lambda *_: planted)
            case = Case(planted.name, check, "cpu", "float32")
            result = runner.run_case(case, Settings(level=level, samples=samples), known.load())
        if torch_release() != (2, 13) and not (result.samples["passed"] or result.samples["failed"]):
            pytest.skip("on this release the op gives no result to spoil")
        assert any(result.samples.values())
        return [finding for finding in result.findings if finding.known is None]

    return run


def spoil(result):
    if not isinstance(result, torch.Tensor | list | tuple):
        return not result
    if isinstance(result, tuple) and isinstance(result[0], int):
        return result[0], result[1] + 1, result[2]
    for tensor in [tensor for tensor in leaves(to_components(result)) if tensor.numel()][-1:]:
        last = (-1,) * tensor.dim()
        with torch.inference_mode(tensor.is_inference()):
            tensor.data[last] = ~tensor[last] if tensor.dtype == torch.bool else 77
    return result


# The first two have no right values, and PyTorch's `equal` never gets as far as an answer.
_UNSPOILABLE = ("jagged.empty_like", "jagged.new_empty", "jagged.equal")
_OPS = [op for op in (*jagged_shape_db, *jagged_indexing_db, *jagged_factory_db) if op.name not in _UNSPOILABLE]


@pytest.mark.parametrize("op", _OPS, ids=lambda op: op.name)
def test_one_wrong_element_is_caught(op, new_findings):
    field, check = ("call", "forward") if op.call else ("inplace", "inplace")
    name, real, simplest = op.name.removeprefix("jagged."), getattr(op, field), (op.families[0].name,)
    assert not new_findings(name, check, samples=simplest)
    spoilt = {field: lambda *args, **kwargs: spoil(real(*args, **kwargs))}
    assert "wrong-value" in {finding.kind for finding in new_findings(name, check, samples=simplest, **spoilt)}


def componentwise_equal(x, other):
    return all(map(torch.equal, to_components(x), to_components(other)))


def test_equal_has_to_look_at_the_components_and_nothing_else(new_findings):
    assert not new_findings("equal", level="full", call=componentwise_equal)
    assert new_findings("equal", level="full", call=lambda x, other: torch.equal(x.values(), other.values()))


def own_offsets(x):
    parts = torch_private.jagged_parts(x)
    return torch_private.make_jagged(parts._replace(offsets=parts.offsets.clone()))


def restarted(x, **options):
    result = torch.rand_like(x, **options)
    for component in to_components(result):
        component.copy_(torch.rand(component.shape, generator=torch.Generator().manual_seed(0)) / 1.01)
    return result


def unscaled_dropout(x, p, training):
    return torch.nn.functional.dropout(x, p, training) * (1 - p)


@pytest.mark.parametrize(
    ("name", "call", "message"),
    [
        ("transpose", lambda x, *dims: x.transpose(*dims).clone(), "has to be a view"),
        ("clone", lambda x, **_: x, "shares memory"),
        ("detach", own_offsets, "new ragged size"),
        ("contiguous", lambda x: x, "is packed"),
        ("empty_like", lambda x, **_: torch.empty_like(x), "has dtype"),
        ("rand_like", lambda x, **options: torch.rand_like(x, **options) * 0.95, "(mean)"),
        ("rand_like", lambda x, **options: torch.rand_like(x, **options) * 0.8 + 0.1, "(variance)"),
        ("rand_like", restarted, "(repeated components)"),
        ("randn_like", lambda x, **options: torch.randn_like(x, **options) * 1.1, "(variance)"),
        ("randint_like", lambda x, *ends, **o: torch.randint_like(x, *ends[:-1], ends[-1] + 1, **o), "outside"),
        ("dropout", unscaled_dropout, "(kept)"),
        ("dropout", lambda x, p, training: x / (1 - p) if training and p < 1 else x, "(share dropped)"),
    ],
)
def test_what_the_values_alone_would_not_show(name, call, message, new_findings):
    assert any(message in finding.message for finding in new_findings(name, call=call))


def test_the_gradient_of_dropout_has_to_follow_its_own_mask(new_findings):
    def with_another_mask(x, p, training):
        shown, differentiated = (torch.nn.functional.dropout(x, p, training) for _ in range(2))
        return shown.detach() + (differentiated - differentiated.detach())

    assert not new_findings("dropout", "backward", samples=("drop",))
    [finding] = new_findings("dropout", "backward", samples=("drop",), call=with_another_mask)
    assert finding.message.startswith("gradient")
