"""opdb as a library: samples, checks, `assert_close`, new ops, and `cases` in a user's own tests."""

import re
from pathlib import Path

import pytest
import torch
from kernels import kinds, own_registry, run  # noqa: F401

import opdb


def jagged(values, offsets, lengths=None, **options):
    lengths = None if lengths is None else torch.tensor(lengths)
    return torch.nested.nested_tensor_from_jagged(torch.as_tensor(values), torch.tensor(offsets), lengths, **options)


def test_samples_can_be_built_called_and_compared():
    op = opdb.get("jagged.softmax")
    assert opdb.list_ops("jagged.softm*") == [op]
    sample = op.samples(torch.float64, level="quick")[0]
    built = sample.build()
    assert built.args[0].dtype == torch.float64
    opdb.assert_close(op(*built.args, **built.kwargs), opdb.expected(op, sample))


def test_one_sample_can_be_checked(monkeypatch):
    forward, inplace = (
        opdb.list_samples("foreach.neg", check=check, level="quick")[0] for check in ("forward", "inplace")
    )
    assert opdb.check("foreach.neg", forward) == opdb.check("foreach.neg", inplace) == []
    monkeypatch.setattr(torch, "_foreach_neg_", torch._foreach_abs_)
    assert opdb.check("foreach.neg", forward) == []
    [finding] = opdb.check("foreach.neg", inplace)
    assert (finding.kind, finding.check, finding.sample) == ("wrong-value", "inplace", inplace.name)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: opdb.list_samples("foreach.neg", check="froward"), "did you mean 'forward'"),
        (lambda: opdb.list_samples("foreach.neg", check="fuzz"), "draws its own"),
        (lambda: opdb.list_samples("jagged.sum", check="inplace"), "doesn't apply"),
        (lambda: opdb.list_samples("foreach.neg", level="fast"), "unknown level"),
        (lambda: opdb.run("foreach.nge"), "did you mean 'foreach.neg'"),
        (lambda: opdb.define("swish", abs, abs, like="jagged.sin"), "<namespace>.<name>"),
        (lambda: opdb.define("jagged.sin", abs, abs, like="jagged.sin"), "in the database already"),
        (lambda: opdb.define("my.op", abs, None, like="jagged.sin"), "have to be functions"),
        (lambda: opdb.define("my.op", abs, abs, like="jagged.sin", accuracy="exakt"), "did you mean 'exact'"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(opdb.UsageError, match=message):
        call()


def test_assert_close_ignores_holes_and_whose_offsets_they_are():
    with_holes = jagged([1.0, torch.nan, 2.0, 3.0, 9.0], [0, 2, 5], [1, 2])
    opdb.assert_close(with_holes, jagged([1.0, 2.0, 3.0], [0, 1, 3]))
    opdb.assert_close({"a": [with_holes, None, 2]}, {"a": ([torch.ones(1), torch.tensor([2.0, 3.0])], None, 2)})
    assert with_holes._maybe_max_seqlen is None


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: [jagged([1.0, 2.0, 3.5], [0, 1, 3])], r"actual\[0\] component\[1\]: Tensor-likes are not close"),
        (lambda: [jagged([1.0, 2.0, 3.0], [0, 2, 3])], "shape"),
        (lambda: [jagged([1.0, 2.0, 3.0], [0, 1, 2, 3])], "of 2 components, expected a jagged tensor of 3"),
        (lambda: [jagged([1, 2, 3], [0, 1, 3])], "dtype"),
        (lambda: [jagged([1.0, 2.0, 3.0], [0, 1, 3], max_seqlen=7)], "caches a max length of 7"),
        (lambda: [torch.tensor([1.0, 2.0, 3.0])], r"expected a tensor of shape \(3,\)"),
        (lambda: [None], "expected None"),
        (list, "expected a sequence of 0"),
    ],
)
def test_assert_close_says_what_differs(other, message):
    with pytest.raises(AssertionError, match=message):
        opdb.assert_close([jagged([1.0, 2.0, 3.0], [0, 1, 3])], other())


def test_assert_close_tells_ragged_dims_apart_and_takes_tolerances():
    with pytest.raises(AssertionError, match="ragged in dim 1, expected 2"):
        opdb.assert_close(jagged(torch.ones(2, 2), [0, 2]), jagged(torch.ones(2, 2), [0, 2], jagged_dim=2))
    opdb.assert_close([torch.ones(2)], [torch.ones(2) + 0.1], rtol=0, atol=0.2)


def test_a_new_op_gets_every_check_and_its_bug_is_found():
    def cube(tensors):
        return [t * t * t for t in tensors]

    opdb.define("mine.cube", cube, opdb.per_tensor(lambda t: t**3), like="foreach.neg", dtypes="float32")
    results = run((), "mine.cube", backend=None)
    assert {result.case.check for result in results} >= {"forward", "backward", "meta", "compile", "fuzz"}
    assert kinds(results) == set()
    opdb.define("mine.cube", cube, opdb.per_tensor(lambda t: t**2), like="foreach.neg", dtypes="float32")
    assert kinds(run("forward", "mine.cube", backend=None)) == {"wrong-value"}


def test_a_new_jagged_op_has_a_reference_per_component():
    opdb.define("mine.twice", lambda x: x + x, opdb.per_component(lambda c: 2 * c), like="jagged.neg")
    assert kinds(run("forward", "mine.twice", backend=None)) == set()


def test_cases_are_valid_calls_unless_the_invalid_ones_are_asked_for():
    assert opdb.cases("foreach.neg", dtypes="bool", without="all-empty") == []
    invalid = opdb.cases("foreach.add", check="errors", devices="cpu")
    assert invalid
    for case in invalid:
        with pytest.raises((RuntimeError, ValueError)):
            case.expected()


USERS_TESTS = """
    import pytest, opdb

    SIZES = "sizes=block|sizes=one-tensor|sizes=all-empty"
    CASES = opdb.cases("foreach.neg", devices="cpu", dtypes="float32", tags=SIZES)

    def check(case):
        built = case.build()
        assert case.sample.picks["sizes"] != "block"
        opdb.assert_close(case.function(*built.args, **built.kwargs), case.expected())

    @CASES
    def test_decorated(case):
        check(case)

    @pytest.mark.parametrize("each", CASES)
    def test_parametrized(each):
        check(each)
"""
KNOWN = """
    format = 1
    [[issue]]
    id = "blocks"
    title = "wrong on blocks"
    ops = ["foreach.neg"]
    tags = ["sizes=block"]
    [[issue]]
    id = "fatal"
    title = "crashes on nothing"
    ops = ["foreach.neg"]
    kinds = ["crash"]
    tags = ["all-empty"]
"""


def test_cases_parametrize_a_users_test_with_ids_and_markers(njt):
    njt.write("test_mine.py", USERS_TESTS)
    njt.write("known.toml", KNOWN)
    plain = njt.run("-v", report=False)
    outcomes = plain.result.parseoutcomes()
    assert set(outcomes) - {"warnings"} == {"passed", "failed"}
    for name in ("decorated", "parametrized"):
        assert f"test_{name}[foreach.neg-cpu-float32-list:sizes=block" in plain.output
    marked = njt.run("-rx", "--njt-known=known.toml", report=False)
    assert set(marked.result.parseoutcomes()) - {"warnings"} == {"passed", "xfailed"}
    assert "blocks: wrong on blocks" in marked.output
    assert "[NOTRUN] fatal: crashes on nothing" in marked.output


def test_a_decorated_test_without_the_argument_is_told_so(njt):
    njt.write("test_mine.py", "import opdb\n@opdb.cases('foreach.neg', dtypes='int64')\ndef test_it(sample): ...")
    assert "needs an argument named 'case'" in njt.run(report=False).output


@pytest.mark.parametrize(
    ("page", "block"), [*(("adding-an-op", n) for n in range(3)), ("own-kernels", 0), ("optimizers", 0)]
)
def test_the_manuals_registrations_pass(page, block):
    text = (Path(__file__).parents[2] / "docs" / f"{page}.md").read_text()
    exec(re.findall(r"```python\n(.*?)```", text, re.DOTALL)[block], {"__name__": "manual"})
    assert kinds(run() if page == "own-kernels" else run("forward", "mylib.*", backend=None)) == set()
