"""`pytest-njt show OP`: says how a kernel for the op is called, lists its tags and known issues, and gives a stub."""

import inspect
import textwrap
from collections.abc import Iterator, Sequence

from opdb import known
from opdb.backends.packed import recipes_of
from opdb.backends.parameters import defaults_of
from opdb.backends.signatures import signature_of
from opdb.engine import registry
from opdb.library import list_samples
from opdb.model.op import Op
from opdb.model.recipes import Dense, Jagged, TensorList, by_argument
from opdb.model.sample import Sample
from opdb.runtime.dtypes import DTYPES
from pytest_njt.command.listing import described

_WIDTH = 110
_USUAL_NAMES = ("x", "other", "third", "fourth")


def _wrapped(heading: str, words: Sequence[str]) -> str:
    return textwrap.fill(f"{heading} {', '.join(words)}", _WIDTH, subsequent_indent="      ", break_on_hyphens=False)


def _names(op: Op, count: int) -> list[str]:
    """Return names for the first `count` arguments: those of the reference's parameters, or else generic ones."""
    signature = signature_of(op.reference or op.inplace_reference or print)
    parameters = signature.parameters.values() if signature else ()
    own = [each.name for each in parameters if each.kind is inspect.Parameter.POSITIONAL_OR_KEYWORD]
    usual = [*_USUAL_NAMES, *(f"arg{position}" for position in range(len(_USUAL_NAMES), count))]
    return [*own, *(name if name not in own else f"{name}_" for name in usual[len(own) :])][:count]


def _parameters(op: Op, samples: Sequence[Sample], *, packed: bool) -> str:
    """Return the parameter list of a kernel that takes all of these samples, which are of one family."""
    counts = [len(each.call.args) for each in samples]
    longest = recipes_of(samples[counts.index(max(counts))].call)
    words = []
    for position, name in enumerate(_names(op, max(counts))):
        words += [name + "=None" * (position >= min(counts))]
        words += [f"{name}_offsets"] * (packed and isinstance(longest[position], Jagged))
    defaults = defaults_of(op)
    passed = dict.fromkeys(name for each in samples for name in each.call.kwargs)
    for name in (name for name in {**defaults, **passed} if name in passed):
        is_jagged = packed and any(isinstance(each.call.kwargs.get(name), Jagged) for each in samples)
        default = defaults.get(name, 1 if name in ("alpha", "value") else None)
        words += [f"{name}={default!r}", *[f"{name}_offsets=None"] * is_jagged]
    return ", ".join(words)


def _in_words(value: object, *, packed: bool) -> str:
    if isinstance(value, Jagged):
        sizes = [f"B={len(value.ragged.lengths)}", *map(str, value.shape_with(-1))]
        if packed:
            return f"values [{', '.join(['total', *map(str, value.regular)])}], and offsets [B + 1]"
        return f"jagged [{', '.join(sizes).replace('-1', '*')}]"
    if isinstance(value, Dense):
        return f"{value.dtype or ''} tensor {list(value.shape)}".strip()
    if isinstance(value, list | tuple) and any(isinstance(each, Dense | Jagged | TensorList) for each in value):
        return f"a list of {len(value)}, the first being {_in_words(value[0], packed=packed)}"
    return f"a list of {len(value.shapes)} tensors" if isinstance(value, TensorList) else repr(value)


def _packable(op: Op, samples: Sequence[Sample]) -> list[Sample]:
    """Return those of one family's samples that a kernel with `packed=True` can get."""
    if op.arguments.packed_families and samples[0].family not in op.arguments.packed_families:
        return []
    jagged = [[each for each in sample.call.operands if isinstance(each, Jagged)] for sample in samples]
    ragged_dim = 2 if op.arguments.packed_families else 1
    return [s for s, own in zip(samples, jagged, strict=True) if own and all(j.ragged_dim == ragged_dim for j in own)]


def _call_lines(op: Op, samples: Sequence[Sample], *, packed: bool) -> Iterator[str]:
    call = samples[0].call
    yield f"  {'with packed=True' if packed else 'called as'}: kernel({_parameters(op, samples, packed=packed)})"
    names = _names(op, len(call.args))
    for key, value in by_argument(recipes_of(call), call.kwargs):
        yield f"      {names[key] if isinstance(key, int) else key}: {_in_words(value, packed=packed)}"


def _tag_lines(samples: Sequence[Sample]) -> Iterator[str]:
    by_axis: dict[str, dict[str, None]] = {}
    for tag in (tag for sample in samples for tag in sorted(sample.tags)):
        axis, _, label = tag.rpartition("=")
        by_axis.setdefault(axis, {})[label] = None
    plain = sorted(by_axis.pop("", ()))
    yield from (_wrapped(f"    {axis}=", list(labels)).replace("= ", "=", 1) for axis, labels in by_axis.items())
    yield from [_wrapped("   ", plain)] * bool(plain)


def description(name: str) -> str:
    op = registry.get(name).with_features
    by_family: dict[str, list[Sample]] = {}
    for sample in list_samples(op):
        by_family.setdefault(sample.family, []).append(sample)
    lines = [op.name, _wrapped("variants:", op.variants), _wrapped("dtypes:", op.dtypes or tuple(DTYPES))]
    lines.append(_wrapped("conventions that a kernel may state:", (*op.judging.conventions, "overflow")))
    if op.arguments.by_name and op.arguments.by_name.features:
        lines.append(
            _wrapped("features, each asked for by a parameter or features=:", [*op.arguments.by_name.features])
        )
    for family, samples in by_family.items():
        lines += ["", f"family {family}", *_call_lines(op, samples, packed=False)]
        lines += ["      A kernel gets only those that it names."] * (op.arguments.by_name is not None)
        if packable := _packable(op, samples):
            lines += [*_call_lines(op, packable, packed=True), "      It may also name max_seqlen."]
        lines += ["  tags:", *_tag_lines(samples)]
    issues = [issue for issue in known.load().issues if any(each.selects_op(name) for each in issue.selectors)]
    exact = [issue for issue in issues if issue.backend is None and any(name in each.ops for each in issue.selectors)]
    lines += ["", "known issues of PyTorch's own:", *(f"  {issue.id}: {described(issue)}" for issue in exact)]
    lines.append(
        f"  {'and ' * bool(exact)}{len(issues) - len(exact)} that many ops share: pytest-njt list known {name}"
    )
    lines += ["", "For conftest.py; then run pytest --njt-backend mine:", "", "import opdb"]
    for family, samples in list(by_family.items())[:1]:
        only = f', families="{family}"' * (len(by_family) > 1 and op.arguments.by_name is None)
        for packed, own in ((False, samples), (True, _packable(op, samples))):
            if own:
                stub = [
                    f'@opdb.implements("{name}", backend="mine"{only}{", packed=True" * packed})',
                    f"def {name.rpartition('.')[2]}{'_packed' * packed}({_parameters(op, own, packed=packed)}):",
                    "    raise NotImplementedError",
                ]
                lines += ["", "", *(["# Or, on buffers:", *(f"# {line}" for line in stub)] if packed else stub)]
    return "\n".join(lines)
