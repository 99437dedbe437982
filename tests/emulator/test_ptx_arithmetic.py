"""The emulator's arithmetic, held to NumPy, to Python's integers and to exact fractions."""

import math
import operator
from fractions import Fraction

import numpy as np
import pytest
import torch
from emulated_gpu import each
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
seeded = settings(max_examples=6, derandomize=True, deadline=None, database=None)
SEEDS = st.integers(0, 2**32)
COUNT = 1000  # 31 full warps, and one that is not

INTEGERS = {f"{'su'[kind == 'u']}{bits}": np.dtype(f"{kind}{bits // 8}") for bits in (16, 32, 64) for kind in "iu"}
FLOATS = {"f32": np.dtype("f4"), "f64": np.dtype("f8")}
TYPES = {**INTEGERS, **FLOATS, "s8": np.dtype("i1"), "u8": np.dtype("u1"), "f16": np.dtype("f2")}


def draw(seed, dtype, arrays=2, count=COUNT):
    """Arrays that mix arbitrary bits, small numbers, and the edges of the dtype."""
    random, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "f":
        info = np.finfo(dtype)
        edges = np.array([0, 0.5, 1, 1.5, 2.5, np.inf, np.nan, info.max, info.tiny, info.smallest_subnormal], dtype)
        edges = np.concatenate([edges, -edges])
    else:
        info = np.iinfo(dtype)
        edges = np.array([0, 1, info.min, info.min + 1, info.max, info.max - 1, -1 if info.min else 2], dtype)

    def one():
        small = random.normal(size=count) * 40
        kinds = [np.frombuffer(random.bytes(count * dtype.itemsize), dtype), random.choice(edges, count)]
        kinds.append((small if dtype.kind == "f" else small.astype(int)).astype(dtype))
        return np.choose(random.integers(3, size=count), kinds).astype(dtype)

    return [one() for _ in range(arrays)]


def assert_same(got, expected):
    """Zeros have to have the same sign too."""
    expected = np.asarray(expected, got.dtype)
    np.testing.assert_array_equal(got, expected)
    np.testing.assert_array_equal(np.signbit(got[got == 0]), np.signbit(expected[got == 0]))


def exactly(function, dtype, *operands):
    """`function` on Python's integers, wrapped into `dtype`."""
    results = [
        function(*each) % 2 ** (8 * dtype.itemsize) for each in zip(*(x.tolist() for x in operands), strict=True)
    ]
    return np.array(results, f"u{dtype.itemsize}").view(dtype)


def quotient(a, b):
    return -1 if b == 0 else int(Fraction(a, b))


@pytest.mark.parametrize("type", INTEGERS)
@seeded
@given(seed=SEEDS)
def test_integer_arithmetic(type, seed):
    dtype = INTEGERS[type]
    (a, b, c), bits = draw(seed, dtype, 3), 8 * dtype.itemsize
    for name, function in {
        **{"add": operator.add, "sub": operator.sub, "mul.lo": operator.mul, "min": min, "max": max, "div": quotient},
        "mul.hi": lambda a, b: a * b >> bits,
        "rem": lambda a, b: a - b * quotient(a, b) if b else -1,
    }.items():
        assert_same(each(f"{name}.{type} d, a, b;", dtype, a, b), exactly(function, dtype, a, b))
    assert_same(each(f"mad.lo.{type} d, a, b, c;", dtype, a, b, c), a * b + c)
    if bits < 64:
        wide = np.dtype(f"{dtype.kind}{2 * dtype.itemsize}")
        assert_same(each(f"mul.wide.{type} d, a, b;", wide, a, b), a.astype(wide) * b)
        addend = c.astype(wide) << 9
        assert_same(each(f"mad.wide.{type} d, a, b, c;", wide, a, b, addend), a.astype(wide) * b + addend)
    if dtype.kind == "i":
        assert_same(each(f"abs.{type} d, a;", dtype, a), abs(a))
        assert_same(each(f"neg.{type} d, a;", dtype, a), -a)


@pytest.mark.parametrize("type", ["s16", "u16"])
@seeded
@given(seed=SEEDS)
def test_a_sum_of_pairs_carries_nothing_from_one_half_to_the_other(type, seed):
    a, b = draw(seed, INTEGERS[type], count=2 * COUNT)
    got = each(f"add.{type}x2 d, a, b;", INTEGERS["u32"], a.view("u4"), b.view("u4"))
    assert_same(got.view(a.dtype), a + b)


@seeded
@given(seed=SEEDS)
def test_carry_chains_and_dot_products(seed):
    a, b, c = draw(seed, "u8", 3)
    halves = "mov.b64 {%r1, %r2}, a; mov.b64 {%r3, %r4}, b;"
    for name, expected in (("add", a + b), ("sub", a - b)):
        chain = f"{name}.cc.u32 %r5, %r1, %r3; {name}c.u32 %r6, %r2, %r4; mov.b64 d, {{%r5, %r6}};"
        assert_same(each(halves + chain, "u8", a, b), expected)
    chain = "mov.b64 {%r5, %r6}, c; mad.lo.cc.u32 %r5, %r1, %r3, %r5; madc.hi.u32 %r6, %r1, %r3, %r6;"
    assert_same(each(halves + chain + "mov.b64 d, {%r5, %r6};", "u8", a, b, c), (a % 2**32) * (b % 2**32) + c)

    a, b, c = draw(seed, "i4", 3)
    assert_same(each("add.sat.s32 d, a, b;", "i4", a, b), (a.astype("i8") + b).clip(-(2**31), 2**31 - 1))
    fields = a.view("i1").reshape(-1, 4).astype("i4") * b.view("u1").reshape(-1, 4)
    assert_same(each("dp4a.s32.u32 d, a, b, c;", "i4", a, b, c), fields.sum(1, "i4") + c)
    fields = a.view("i2").reshape(-1, 2).astype("i4") * b.view("i1").reshape(-1, 4)[:, 2:]
    assert_same(each("dp2a.hi.s32.s32 d, a, b, c;", "i4", a, b, c), fields.sum(1, "i4") + c)


@pytest.mark.parametrize("type", INTEGERS)
@seeded
@given(seed=SEEDS)
def test_logic_and_shifts(type, seed):
    dtype = INTEGERS[type]
    (a, b), bits = draw(seed, dtype), type[1:]
    for name, expected in (("and", a & b), ("or", a | b), ("xor", a ^ b)):
        assert_same(each(f"{name}.b{bits} d, a, b;", dtype, a, b), expected)
    assert_same(each(f"not.b{bits} d, a;", dtype, a), ~a)
    counts = (b.astype("u4") % 80).astype("u4")  # beyond the width too
    assert_same(each(f"shl.b{bits} d, a, b;", dtype, a, counts), exactly(operator.lshift, dtype, a, counts))
    assert_same(each(f"shr.{type} d, a, b;", dtype, a, counts), exactly(operator.rshift, dtype, a, counts))
    assert_same(each(f"shr.{type} d, a, 3; shl.b{bits} d, d, 1;", dtype, a), a >> 3 << 1)


@pytest.mark.parametrize("bits", [32, 64])
@seeded
@given(seed=SEEDS)
def test_bit_fields(bits, seed):
    unsigned, signed, word = np.dtype(f"u{bits // 8}"), np.dtype(f"i{bits // 8}"), np.dtype("u4")
    (a, b), (start, length) = draw(seed, unsigned), (each % 70 for each in draw(seed + 1, word))
    for instruction, dtype, function in (
        (f"popc.b{bits}", word, int.bit_count),
        (f"clz.b{bits}", word, lambda a: bits - a.bit_length()),
        (f"bfind.u{bits}", word, lambda a: a.bit_length() - 1),
        (f"bfind.shiftamt.u{bits}", word, lambda a: bits - a.bit_length() if a else -1),
        (f"brev.b{bits}", unsigned, lambda a: int(f"{a:0{bits}b}"[::-1], 2)),
    ):
        assert_same(each(f"{instruction} d, a;", dtype, a), exactly(function, dtype, a))

    def field(a, start, length):
        return a >> start & (2**length - 1)

    def signed_field(a, start, length):
        return length and field(a, start, length) - (field(a, start + length - 1, 1) << length)

    def inserted(a, b, start, length):
        return b - (field(b, start, length) << start) + (field(a, 0, length) << start)

    for instruction, dtype, function, operands in (
        (f"bfe.u{bits} d, a, b, c;", unsigned, field, (a, start, length)),
        (f"bfe.s{bits} d, a, b, c;", signed, signed_field, (a.view(signed), start, length)),
        (f"bfi.b{bits} d, a, b, c, e;", unsigned, inserted, (a, b, start, length)),
    ):
        assert_same(each(instruction, dtype, *operands), exactly(function, dtype, *operands))


@seeded
@given(seed=SEEDS)
def test_permutations_funnel_shifts_and_truth_tables(seed):
    def permuted(a, b, selectors):
        source, nibbles = (b << 32 | a).to_bytes(8, "little"), [selectors >> 4 * place & 15 for place in range(4)]
        return int.from_bytes(bytes(source[n] if n < 8 else 255 * (source[n - 8] > 127) for n in nibbles), "little")

    operands, word = draw(seed, "u4", 3), np.dtype("u4")
    for instruction, function in (
        ("prmt.b32 d, a, b, c;", permuted),
        ("shf.l.wrap.b32 d, a, b, c;", lambda a, b, c: (b << 32 | a) << c % 32 >> 32),
        ("shf.r.clamp.b32 d, a, b, c;", lambda a, b, c: (b << 32 | a) >> min(c, 32)),
        (f"lop3.b32 d, a, b, c, {(0xF0 & ~0xCC | 0xAA) & 0xFF};", lambda a, b, c: a & ~b | c),
    ):
        assert_same(each(instruction, word, *operands), exactly(function, word, *operands))


@pytest.mark.parametrize("type", [*FLOATS, "f16"])
@seeded
@given(seed=SEEDS)
def test_float_arithmetic(type, seed):
    dtype = TYPES[type]
    a, b = draw(seed, dtype)
    expected = {"add": a + b, "sub": a - b, "mul": a * b, "neg": -a, "abs": abs(a)}
    if type != "f16":
        expected |= {"div.rn": a / b, "sqrt.rn": np.sqrt(a), "rcp.rn": 1 / a, "copysign": np.copysign(b, a)}
    for name, values in expected.items():
        operands = "a" if name[:3] in ("neg", "abs", "sqr", "rcp") else "a, b"
        assert_same(each(f"{name}.{type} d, {operands};", dtype, a, b), values)
    for name, first in (("min", (a < b) | ((a == b) & np.signbit(a))), ("max", (a > b) | ((a == b) & ~np.signbit(a)))):
        assert_same(each(f"{name}.{type} d, a, b;", dtype, a, b), np.where(first | np.isnan(b), a, b))
        if type != "f64":
            assert_same(each(f"{name}.NaN.{type} d, a, b;", dtype, a, b), np.where(first | np.isnan(a), a, b))


def rounded(exact, mode, precision, least_exponent, greatest):
    """A fraction in a binary format, under one of PTX's rounding modes."""
    exponent = abs(exact).numerator.bit_length() - exact.denominator.bit_length()
    exponent -= abs(exact) < Fraction(2) ** exponent
    step = Fraction(2) ** (max(exponent, least_exponent) - precision + 1)
    result = {"rn": round, "rz": math.trunc, "rm": math.floor, "rp": math.ceil}[mode](exact / step) * step
    if abs(result) <= greatest:
        return float(result)
    return (math.inf if mode in ("rn", "rp" if exact > 0 else "rm") else float(greatest)) * (1 if exact > 0 else -1)


FORMATS = {
    "f16": (11, -14, Fraction(65504)),
    "bf16": (8, -126, Fraction(255 * 2**120)),
    "f32": (24, -126, Fraction(float(np.finfo("f4").max))),
    "f64": (53, -1022, Fraction(float(np.finfo("f8").max))),
}


def from_bfloat16(bits):
    return (bits.astype("u4") << 16).view("f4")


def finite(seed, type, arrays):
    """The operands as stored, and their exact values."""
    stored = draw(seed, "f4" if type == "bf16" else TYPES[type], arrays, count=150)
    stored = [np.where(np.isfinite(each), each, each.dtype.type(3)) for each in stored]
    stored = [(each.view("u4") >> 16).astype("u2") for each in stored] if type == "bf16" else stored
    return stored, [list(map(Fraction, (from_bfloat16(x) if type == "bf16" else x).tolist())) for x in stored]


def result_of(instruction, type, *operands):
    result = each(instruction, "u2" if type == "bf16" else TYPES[type], *operands)
    return (from_bfloat16(result) if type == "bf16" else result).tolist()


@pytest.mark.parametrize(
    ("type", "mode"),
    [*((type, mode) for type in FLOATS for mode in ("rn", "rz", "rm", "rp")), ("f16", "rn"), ("bf16", "rn")],
)
@seeded
@given(seed=SEEDS)
def test_an_instruction_rounds_once_and_in_its_mode(type, mode, seed):
    stored, values = finite(seed, type, 3)
    for name, operands, function in (
        ("fma", "a, b, c", lambda a, b, c: a * b + c),
        ("add", "a, b", lambda a, b, c: a + b),
        ("mul", "a, b", lambda a, b, c: a * b),
    ):
        expected = [rounded(exact, mode, *FORMATS[type]) for exact in map(function, *values)]
        assert result_of(f"{name}.{mode}.{type} d, {operands};", type, *stored) == expected


def test_a_half_precision_fma_is_not_rounded_twice():
    """The product lies just on a tie, which an addend far below float32's last place breaks."""
    a, b, c = np.float16([1.5, 1.5]) * 1024, np.float16([1 + 2**-10] * 2), np.float16([2**-24, -(2**-24)])
    assert each("fma.rn.f16 d, a, b, c;", "f2", a, b, c).tolist() == [1538, 1537]


@pytest.mark.parametrize("mode", ["rn", "rz", "rm", "rp"])
@pytest.mark.parametrize("to", FORMATS)
@settings(seeded, max_examples=3)
@given(seed=SEEDS)
def test_conversions_to_floats_round_in_their_mode(to, mode, seed):
    for source in ("f64", "f32", "s32", "u32", "s64", "u64", "s16", "u8"):
        [stored], [values] = finite(seed, source, 1)
        expected = [rounded(value, mode, *FORMATS[to]) for value in values]
        assert result_of(f"cvt.{mode}.{to}.{source} d, a;", to, stored) == expected, source


def test_every_half_is_widened_exactly_and_comes_back():
    for start in range(0, 2**16, 1024):
        bits = np.arange(start, start + 1024).astype("u2")
        for type, wide in (("f16", bits.view("f2").astype("f4")), ("bf16", from_bfloat16(bits))):
            assert_same(each(f"cvt.f32.{type} d, a;", "f4", bits), wide)
            assert_same(each(f"cvt.rn.{type}.f32 d, a;", "u2", wide), np.where(np.isnan(wide), 0x7FFF, bits))


@pytest.mark.parametrize("source", FLOATS)
@settings(seeded, max_examples=2)
@given(seed=SEEDS)
def test_conversions_to_whole_numbers_round_and_saturate(source, seed):
    [a] = draw(seed, FLOATS[source], 1)
    for mode, function in {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}.items():
        assert_same(each(f"cvt.{mode}.{source}.{source} d, a;", a.dtype, a), function(a))
        for to, dtype in INTEGERS.items():
            info, of_nan = np.iinfo(dtype), 2 ** (8 * dtype.itemsize - 1) * ("64" in to + source)

            def saturated(x, info=info, of_nan=of_nan):
                return of_nan if x != x else int(max(info.min, min(info.max, x)))

            assert_same(each(f"cvt.{mode}.{to}.{source} d, a;", dtype, a), exactly(saturated, dtype, function(a)))


@pytest.mark.parametrize("source", [*INTEGERS, "s8", "u8"])
def test_conversions_between_integers_extend_and_cut(source):
    [a] = draw(0, TYPES[source], 1)
    for to in (*INTEGERS, "s8", "u8"):
        assert_same(each(f"cvt.{to}.{source} d, a;", TYPES[to], a), a.astype(TYPES[to]))
        assert_same(each(f"cvt.{to}.{source} d, a;", "i8", a), a.astype(TYPES[to]).astype("i8"))  # a wider register


@pytest.mark.parametrize("type", [*INTEGERS, *FLOATS, "f16"])
@settings(seeded, max_examples=2)
@given(seed=SEEDS)
def test_comparisons(type, seed):
    a, b = draw(seed, TYPES[type])
    unordered = (a != a) | (b != b)
    relations = {"eq": a == b, "ne": (a != b) & ~unordered, "lt": a < b, "le": a <= b, "gt": a > b, "ge": a >= b}
    if type[0] == "f":
        relations |= {f"{name}u": holds | unordered for name, holds in relations.items()}
        relations |= {"nan": unordered, "num": ~unordered}
    for name, holds in relations.items():
        assert_same(each(f"setp.{name}.{type} %q0, a, b; selp.u32 d, 7, 2, %q0;", "u4", a, b), np.where(holds, 7, 2))
        assert_same(each(f"set.{name}.f32.{type} d, a, b;", "f4", a, b), holds)
    both = f"setp.eq.{type} %q2, a, b; setp.lt.and.{type} %q0|%q1, a, b, !%q2;"
    both += "selp.u32 d, 1, 0, %q0; @%q1 add.u32 d, d, 2;"
    assert_same(each(both, "u4", a, b), np.where(a == b, 0, np.where(a < b, 1, 2)))


@seeded
@given(seed=SEEDS)
def test_pairs(seed):
    a, b = draw(seed, "f2", count=2 * COUNT)
    assert_same(each("mul.f16x2 d, a, b;", "u4", a.view("u4"), b.view("u4")).view("f2"), a * b)
    assert_same(each("set.le.u32.f16x2 d, a, b;", "u4", a.view("u4"), b.view("u4")).view("u2"), (a <= b) * 0xFFFF)
    a, b = draw(seed, "f4")
    assert_same(each("cvt.rn.f16x2.f32 d, a, b;", "u4", a, b).view("f2"), np.stack([b, a], 1).ravel().astype("f2"))
    assert_same(each("sub.f32x2 d, a, b;", "u8", a.view("u8"), b.view("u8")).view("f4"), a - b)


@seeded
@given(seed=SEEDS)
def test_approximate_instructions_are_within_two_units_in_the_last_place(seed):
    a, b = draw(seed, "f4")
    wide = a.astype("f8")
    for name, exact in {
        **{"ex2": np.exp2(wide), "lg2": np.log2(wide)},
        **{"tanh": np.tanh(wide), "rsqrt": 1 / np.sqrt(wide), "rcp": 1 / wide, "sqrt": np.sqrt(wide)},
    }.items():
        got = each(f"{name}.approx.f32 d, a;", "f4", a)
        np.testing.assert_allclose(got, exact.astype("f4"), rtol=2**-22, atol=2**-149, err_msg=name)
    angles = np.where(abs(a) < 100 * np.pi, a, np.float32(np.inf))  # the ISA promises nothing beyond
    for name, exact in {"sin": np.sin(angles.astype("f8")), "cos": np.cos(angles.astype("f8"))}.items():
        np.testing.assert_allclose(each(f"{name}.approx.f32 d, a;", "f4", angles), exact, rtol=0, atol=2**-22)
    assert_same(each("div.approx.f32 d, a, b;", "f4", a, b), np.where(abs(b) > 2**126, a * np.copysign(0, b), a / b))


@seeded
@given(seed=SEEDS)
def test_flushing_saturating_and_tensor_float(seed):
    def flushed(x):
        return np.where(abs(x) < np.finfo("f4").tiny, np.copysign(np.float32(0), x), x)

    a, b = draw(seed, "f4")
    assert_same(each("mul.ftz.f32 d, a, b;", "f4", a, b), flushed(flushed(a) * flushed(b)))
    assert_same(each("cvt.ftz.f64.f32 d, a;", "f8", a), flushed(a))
    assert_same(each("cvt.sat.f32.f32 d, a;", "f4", a), np.where(a > 0, np.minimum(a, 1), 0))
    [stored], [values] = finite(seed, "f32", 1)
    expected = [rounded(value, "rn", 11, -126, Fraction(2047 * 2**117)) for value in values]
    assert each("cvt.rn.tf32.f32 d, a;", "f4", stored).tolist() == expected


@pytest.mark.parametrize(("type", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
def test_float8_is_widened_exactly_and_narrowed_as_torch_does_after_clamping(type, dtype):
    def widened(bits):
        return torch.from_numpy(bits).view(dtype).float().numpy()

    def assert_narrowed(pairs, given):
        largest = torch.finfo(dtype).max
        expected = torch.from_numpy(given).float().clamp(-largest, largest).to(dtype).float()
        assert_same(widened(pairs.view("u1")), expected.numpy())

    every = np.arange(256, dtype="u1")
    assert_same(each(f"cvt.rn.f16x2.{type}x2 d, a;", "u4", every.view("u2")).view("f2"), widened(every))
    ties = (widened(every) + widened(np.roll(every, 1))) / 2
    wide = np.concatenate([ties, np.nextafter(ties, 0), np.nextafter(ties, 2 * ties), *draw(0, "f4", 1)])
    assert_narrowed(each(f"cvt.rn.satfinite.{type}x2.f32 d, a, b;", "u2", wide[1::2], wide[::2]), wide)
    halves = wide.astype("f2")
    assert_narrowed(each(f"cvt.rn.satfinite.{type}x2.f16x2 d, a;", "u2", halves.view("u4")), halves)


@pytest.mark.parametrize("type", ["f32", "f16"])
def test_extremes_of_magnitudes_have_the_sign_of_the_product(type):
    a, b = draw(0, TYPES[type])
    sign = np.where(np.signbit(a) != np.signbit(b), -1, 1)
    a, b = (np.where(np.isnan(x), np.copysign(np.nan, x), x).astype(x.dtype) for x in (a, b))  # quiet, for NumPy
    for name, function in {"min": np.fmin, "max": np.fmax, "min.NaN": np.minimum, "max.NaN": np.maximum}.items():
        assert_same(each(f"{name}.xorsign.abs.{type} d, a, b;", a.dtype, a, b), sign * function(abs(a), abs(b)))


def test_approximate_instructions_on_halves():
    [a] = draw(0, "f2", 1)
    for name, function in {"tanh": np.tanh, "ex2": np.exp2}.items():
        got = each(f"{name}.approx.f16x2 d, a;", "u4", a.view("u4")).view("f2")
        np.testing.assert_allclose(got, function(a.astype("f8")).astype("f2"), rtol=2**-10, atol=2**-24)
    powers = (np.float32([3, -126, -127]).view("u4") >> 16).astype("u2")
    assert from_bfloat16(each("ex2.approx.ftz.bf16 d, a;", "u2", powers)).tolist() == [8, 2**-126, 0]


def test_float32_has_one_nan():
    infinite = np.float32([np.inf])
    assert each("sub.f32 d, a, a;", "u4", infinite).tolist() == [0x7FFFFFFF]


@pytest.mark.parametrize(
    ("instructions", "expected"),
    [
        ("mul.f32 %r1, a, a; sub.f32 d, %r1, b;", 2**-24),
        ("mul.f32 %r1, a, a; sub.f32 d, b, %r1;", -(2**-24)),
        ("mul.f32 %r1, a, a; neg.f32 b, b; add.f32 d, b, %r1;", 2**-24),
        ("mul.rn.f32 %r1, a, a; sub.f32 d, %r1, b;", 0),
        ("mul.f32 %r1, a, a; sub.rn.f32 d, %r1, b;", 0),
        ("mul.f32 %r1, a, a; mov.f32 a, 0f00000000; sub.f32 d, %r1, b;", 0),  # the factor is gone by then
    ],
)
def test_a_product_is_fused_into_its_sum_unless_either_names_a_rounding(instructions, expected):
    assert each(instructions, "f4", np.float32([1 + 2**-12]), np.float32([1 + 2**-11])).tolist() == [expected]
