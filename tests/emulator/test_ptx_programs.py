"""Small PTX programs for control flow, calls, memory, what a warp does together, and the tensor cores."""

import numpy as np
import pytest
import torch
from emulated_gpu import DeviceError, each, per_thread, run

LANES = range(32)


def test_threads_know_their_place():
    body = "mov.u32 %r1, %tid.y; mov.u32 %r2, %laneid; mad.lo.s32 %r3, %r1, 5, %t; cvt.u64.u32 %i, %r3;"
    body += "mad.lo.s32 %r1, %r1, 100, %r2;"
    assert per_thread(body, threads=(5, 9)) == [100 * (index // 5) + index % 32 for index in range(45)]
    body = "mov.u32 %r1, %nctaid.x; mov.u32 %r2, %lanemask_lt; popc.b32 %r2, %r2; add.s32 %r1, %r1, %r2;"
    assert per_thread(body, threads=2, blocks=3) == [3, 4] * 3


def test_lanes_that_part_keep_their_own_registers():
    """The Collatz sequence: a loop of another length in each lane, with a branch inside."""
    body = """
        add.s32 %r2, %t, 1; mov.u32 %r1, 0;
    again:
        setp.eq.s32 %q0, %r2, 1; @%q0 bra done;
        and.b32 %r3, %r2, 1; setp.eq.s32 %q1, %r3, 0; @!%q1 bra odd;
        cvt.u64.u32 %w1, %r2; shr.u64 %w2, %w1, 1; cvt.u32.u64 %r2, %w2;
    counted:
        add.s32 %r1, %r1, 1; bra.uni again;
    odd:
        mul.lo.s32 %r4, %r2, 3; add.s32 %r2, %r4, 1; bra counted;
    done:
    """

    def steps(n):
        return 0 if n == 1 else 1 + steps(3 * n + 1 if n % 2 else n // 2)

    assert per_thread(body, threads=70) == [steps(n + 1) for n in range(70)]


def test_a_register_that_is_first_written_late_in_a_loop_survives_to_the_next_turn():
    body = """
        mov.u32 %r2, 0; mov.u32 %r1, 0;
    again:
        add.s32 %r5, %r2, 100; add.s32 %r6, %r5, 1; add.s32 %r7, %r5, %r6;
        setp.ne.s32 %q0, %r2, 0; @%q0 add.s32 %r1, %r1, %r3;
        add.s32 %r3, %r2, %t;
        add.s32 %r8, %r2, 1; add.s32 %r9, %r8, %r8; sub.s32 %r2, %r9, %r8;
        setp.lt.s32 %q1, %r2, 4; @%q1 bra again;
    """
    assert per_thread(body) == [3 + 3 * lane for lane in LANES]


def test_inline_assembly_has_scopes_of_its_own():
    block = "{.reg.b32 r, %r2; .reg .pred p; mov.b32 %r2, 9; setp.eq.s32 p, %t, 1; @p bra L; add.s32 %r1, %r1, %r2; L:}"
    body = f"mov.u32 %r1, 0; mov.u32 %r2, 0x10; {block} /* }} */ {block} // }}\n.loc 1 2 3\nadd.s32 %r1, %r1, %r2;"
    assert per_thread(body, threads=3) == [34, 16, 34]


FACTORIAL = """
.func (.param .b32 result) factorial(.param .b32 n);
.func (.param .b32 result) factorial(.param .b32 n) {
    .reg .b32 %r<3>; .reg .pred %q;
    ld.param.b32 %r0, [n]; st.param.b32 [result], 1; setp.le.s32 %q, %r0, 1; @%q ret;
    { .param .b32 less; .param .b32 back; sub.s32 %r1, %r0, 1; st.param.b32 [less], %r1;
      call.uni (back), factorial, (less); ld.param.b32 %r2, [back]; }
    mul.lo.s32 %r2, %r2, %r0; st.param.b32 [result], %r2; ret;
}"""
CALL = "{.param .b32 a; .param .b32 b; st.param.b32 [a], %t; call (b), factorial, (a); ld.param.b32 %r1, [b];}"


def test_calls_may_recurse_three_deep_and_no_deeper():
    assert per_thread(CALL, threads=4, outside=FACTORIAL) == [1, 1, 2, 6]
    with pytest.raises(DeviceError, match="the emulator lacks recursion"):
        per_thread(CALL, threads=5, outside=FACTORIAL)


def test_an_assertion_and_a_trap_are_faults():
    outside = ".extern .func __assertfail(.param .b64 a); .global .b8 words[6] = {120, 32, 60, 32, 51};"
    body = """setp.eq.s32 %q0, %t, 3; mov.u64 %w1, words;
        {.param .b64 a; .param .b32 line; st.param.b64 [a], %w1; st.param.b32 [line], 17;
         @%q0 call __assertfail, (a, a, line, a, a);} mov.u32 %r1, 0;"""
    assert per_thread(body, threads=3, outside=outside) == [0, 0, 0]
    with pytest.raises(DeviceError, match=r"device-side assert triggered in kernel: .*17: x < 3"):
        per_thread(body, threads=4, outside=outside)
    with pytest.raises(DeviceError, match="unspecified launch failure"):
        per_thread("trap;")


def test_printf(capfd):
    outside = f".global .b8 format[] = {{{', '.join(map(str, b'%d: %.1f %%|' + bytes(1)))}}};"
    body = """.local .align 8 .b8 values[16]; st.local.u32 [values], %t; st.local.f64 [values+8], 2.5;
        mov.u64 %w1, values; cvta.local.u64 %w1, %w1; mov.u64 %w2, format;
        {.param .b64 a; .param .b64 b; .param .b32 n; st.param.b64 [a], %w2; st.param.b64 [b], %w1;
         call (n), vprintf, (a, b); ld.param.b32 %r1, [n];}"""
    assert per_thread(body, threads=2, outside=outside) == [2, 2]
    assert capfd.readouterr().out == "0: 2.5 %|1: 2.5 %|"


@pytest.mark.parametrize("order", ["mov.u64 %w1, %i;", "xor.b64 %w1, %i, 5;"], ids=["in-line", "scattered"])
@pytest.mark.parametrize(("type", "count"), [("u8", 2), ("u16", 4), ("f32", 2), ("f32", 4), ("b32", 8), ("f64", 4)])
def test_vector_loads_and_stores(type, count, order):
    size = int(type[1:]) // 8
    names = [f"%{'w' if size == 8 else 'r'}{8 + index}" for index in range(count)]
    body = f"""{order} mad.lo.s64 %w2, %w1, {size * count}, %p0; mad.lo.s64 %w3, %w1, {size * count}, %p1;
        ld.global.nc.L2::128B.v{count}.{type} {{{", ".join(names)}}}, [%w2];
        st.global.v{count}.{type} [%w3], {{{", ".join(names[::-1])}}};"""
    source = np.arange(40 * count).astype(f"u{size}").reshape(40, count)
    np.testing.assert_array_equal(run(body, source, np.zeros_like(source), threads=40)[1], source[:, ::-1])


def test_a_narrow_load_extends_into_its_register():
    a = np.int32([-2, 200])
    assert each("ld.global.s8 d, [%w1];", "i8", a).tolist() == [-2, -56]
    assert each("ld.global.u16 d, [%w1];", "i8", a).tolist() == [65534, 200]
    assert each("ld.global.s32 d, [%w1];", "i8", a).tolist() == [-2, 200]


def test_each_state_space_can_be_reached_by_a_generic_address():
    outside = ".const .align 4 .u32 table[3] = {10, 20, 30}; .extern .shared .align 4 .b8 dynamic[];"
    body = """.local .align 4 .b8 own[8]; .shared .align 4 .b8 fixed[8];
        mov.u64 %w1, own; cvta.local.u64 %w1, %w1; st.u32 [%w1+4], %t; ld.local.u32 %r1, [own+4];
        mov.u64 %w2, fixed; cvta.shared.u64 %w2, %w2; st.u32 [%w2], 100; st.shared.u32 [dynamic], 1000;
        cvta.to.shared.u64 %w3, %w2; ld.shared.u32 %r2, [%w3]; mov.u32 %r3, dynamic; ld.shared.u32 %r3, [%r3];
        mov.u64 %w4, table+8; ld.u32 %r4, [%w4+-4];
        mov.b64 %w5, given0; ld.param.u64 %p0, [%w5];
        isspacep.local %q0, %w1; isspacep.local %q1, %w2; @%q0 add.s32 %r1, %r1, 10000; @%q1 mov.u32 %r1, 0;
        add.s32 %r1, %r1, %r2; add.s32 %r1, %r1, %r3; add.s32 %r1, %r1, %r4;"""
    assert per_thread(body, outside=outside, shared=4) == [11120 + lane for lane in LANES]


def test_a_barrier_orders_warps_and_does_not_wait_for_those_that_have_ended():
    body = """.shared .align 4 .b8 cells[400]; setp.ge.s32 %q0, %t, 70; @%q0 exit;
        mov.u32 %r2, cells; mad.lo.s32 %r3, %t, 4, %r2; st.shared.u32 [%r3], %t; bar.sync 0;
        sub.s32 %r4, 69, %t; mad.lo.s32 %r4, %r4, 4, %r2; ld.shared.u32 %r1, [%r4];"""
    assert per_thread(body, threads=100) == [*range(69, -1, -1), *[-1] * 30]


def test_named_and_reducing_barriers():
    body = """.shared .u32 cell; setp.lt.s32 %q0, %t, 32; mov.u32 %r1, 0; @%q0 bra consumer;
        st.shared.u32 [cell], 5; bar.arrive 1, 64; bra both;
    consumer: bar.sync 1, 64; ld.shared.u32 %r1, [cell];
    both: setp.lt.s32 %q1, %t, 40; bar.red.popc.u32 %r2, 0, %q1; add.s32 %r1, %r1, %r2;
        bar.red.and.pred %q2, 0, %q1; @%q2 mov.u32 %r1, 0; bar.red.or.pred %q2, 0, !%q1; @!%q2 mov.u32 %r1, 0;"""
    assert per_thread(body, threads=64) == [45] * 32 + [40] * 32


def test_threads_that_wait_for_each_other_for_ever_are_an_error():
    with pytest.raises(DeviceError, match="wait for each other"):
        per_thread("setp.eq.s32 %q0, %t, 0; @%q0 bar.sync 0; @!%q0 bar.sync 1;")


@pytest.mark.parametrize(
    ("mode", "pick", "bounds", "source"),
    [
        ("down", 3, 31, lambda lane: lane + 3 if lane < 29 else None),
        ("up", 2, 0, lambda lane: lane - 2 if lane >= 2 else None),
        ("bfly", 5, 31, lambda lane: lane ^ 5),
        ("idx", 3, 0x181F, lambda lane: lane // 8 * 8 + 3),
        ("down", 2, 0x181F, lambda lane: lane + 2 if lane % 8 < 6 else None),
    ],
)
def test_shuffles(mode, pick, bounds, source):
    body = f"mov.u32 %r1, %t; shfl.sync.{mode}.b32 %r1|%q0, %r1, {pick}, {bounds}, -1; @!%q0 add.s32 %r1, %r1, 100;"
    assert per_thread(body) == [100 + lane if source(lane) is None else source(lane) for lane in LANES]


def test_a_shuffle_waits_for_lanes_that_took_a_longer_way():
    body = """mov.u32 %r2, %t; setp.lt.s32 %q0, %t, 16; @%q0 bra aside;
    back: shfl.sync.bfly.b32 %r1, %r2, 16, 31, -1; bra done;
    aside: add.s32 %r2, %r2, 100; bra back;
    done:"""
    assert per_thread(body) == [*range(16, 32), *range(100, 116)]


@pytest.mark.parametrize(
    ("instruction", "expected"),
    [
        ("vote.sync.ballot.b32 %r1, %q0, -1;", [0b111] * 6),
        ("vote.sync.ballot.b32 %r1, !%q0, -1;", [0b111000] * 6),
        ("vote.sync.all.pred %q1, %q0, -1; selp.u32 %r1, 1, 0, %q1;", [0] * 6),
        ("vote.sync.any.pred %q1, %q0, -1; selp.u32 %r1, 1, 0, %q1;", [1] * 6),
        ("selp.u32 %r2, 7, 56, %q0; vote.sync.uni.pred %q1, %q0, %r2; selp.u32 %r1, 1, 0, %q1;", [1] * 6),
        ("selp.u32 %r2, 7, 56, %q0; redux.sync.add.s32 %r1, %t, %r2;", [3] * 3 + [12] * 3),
        ("sub.s32 %r2, %t, 2; redux.sync.min.s32 %r1, %r2, -1;", [-2] * 6),
        ("and.b32 %r2, %t, 1; match.any.sync.b32 %r1, %r2, -1;", [0b010101, 0b101010] * 3),
        ("mov.u32 %r1, 0; @%q0 activemask.b32 %r1;", [7] * 3 + [0] * 3),
    ],
)
def test_votes_and_reductions(instruction, expected):
    assert per_thread(f"setp.lt.s32 %q0, %t, 3; {instruction}", threads=6) == expected


@pytest.mark.parametrize(
    ("instruction", "start", "end"),
    [
        ("atom.global.add.u32 %r1, [%p0], %t;", np.uint32([1]), [1 + 2 * 780]),
        ("red.global.max.s32 [%p0], %t;", np.int32([-5]), [39]),
        ("atom.min.u64 %w1, [%p0], %i;", np.uint64([2**63]), [0]),
        ("atom.global.inc.u32 %r1, [%p0], 6;", np.uint32([0]), [80 % 7]),
        ("add.s32 %r2, %t, 1; atom.cas.b32 %r1, [%p0], %t, %r2;", np.int32([3]), [40]),
        ("atom.global.add.f32 %r1, [%p0], 0.25;", np.float32([1]), [21]),
        ("atom.global.add.f32 %r1, [%p0], 0f00000001;", np.float32([0]), [0]),  # it flushes subnormals
        ("atom.global.add.f64 %w1, [%p0], 0.25;", np.float64([1]), [21]),
        ("atom.add.noftz.f16x2 %r1, [%p0], 0x40003c00;", np.float16([2040, 0]), [2048, 160]),
        ("red.global.add.v4.f32 [%p0], {1.0, 2.0, 3.0, 4.0};", np.float32([1, 0, 0, 0]), [81, 160, 240, 320]),
        ("red.global.add.noftz.v2.f16 [%p0+4], {0x3c00, 0x4000};", np.float16([1, 1, 1, 1]), [1, 1, 81, 161]),
        ("red.global.add.noftz.v2.f16x2 [%p0], {0x3c00, 0x40000000};", np.float16([0] * 4), [80, 0, 0, 160]),
    ],
)
def test_atomics(instruction, start, end):
    assert run(instruction, start, threads=40, blocks=2)[0].tolist() == end


def test_an_atomic_gives_the_value_before_it():
    assert per_thread(".shared .u32 cell; atom.shared.add.u32 %r1, [cell], 2;", threads=40) == list(range(0, 80, 2))


def test_an_atomic_on_a_vector_gives_each_value_before_it_and_has_to_be_aligned():
    body = "atom.global.add.v2.f32 {%r1, %r2}, [%p0+OFFSET], {1.0, 2.0}; st.global.v2.f32 [%p0], {%r1, %r2};"
    assert run(body.replace("OFFSET", "8"), np.float32([0, 0, 5, 7]), threads=1)[0].tolist() == [5, 7, 6, 9]
    with pytest.raises(DeviceError, match="misaligned address: kernel writes 8 bytes"):
        run(body.replace("OFFSET", "4"), np.float32([0, 0, 5, 7]), threads=1)


def test_an_asynchronous_copy_fills_with_zeros_what_it_is_told_not_to_read():
    body = """.shared .align 16 .b8 tile[80]; mov.u32 %r2, tile; mad.lo.s32 %r2, %t, 16, %r2; shl.b32 %r3, %t, 2;
        st.shared.v4.u32 [%r2], {9, 9, 9, 9}; cp.async.cg.shared.global [%r2], [%p0+16], 16, %r3;
        cp.async.commit_group; cp.async.wait_group 0; ld.shared.v4.u32 {%r4, %r5, %r6, %r7}, [%r2];
        mad.lo.s64 %w1, %i, 16, %p1; st.global.v4.u32 [%w1], {%r4, %r5, %r6, %r7};"""
    copied = run(body, np.arange(8, dtype="i4"), np.ones((5, 4), "i4"), threads=5)[1]
    assert copied.tolist() == [[4, 5, 6, 7][:count] + [0] * (4 - count) for count in range(5)]


def tiles(matrix, width):
    """A matrix as a warp holds it: a register for each tile of 8 rows, down first, and 4 lanes to a row."""
    rows, columns = matrix.shape
    return [
        matrix[i : i + 8, j : j + width].reshape(32, -1) for j in range(0, columns, width) for i in range(0, rows, 8)
    ]


STORED = {
    **{"f32": "f4", "tf32": "f4", "f16": "f2", "s32": "i4", "s8": "i1", "u8": "u1"},
    **{"bf16": torch.bfloat16, "e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2},
}


def held(matrix, type, width=None):
    """The registers in which a warp holds a matrix of a PTX type: a row for each lane."""
    if isinstance(dtype := STORED[type], str):
        stored = matrix.astype(dtype)
    else:
        stored = torch.tensor(matrix).to(dtype).contiguous().view(torch.uint8).numpy().view(f"u{dtype.itemsize}")
    return np.hstack([np.ascontiguousarray(tile).view("u4") for tile in tiles(stored, width or 16 // stored.itemsize)])


def matrix_product(types, a, b, c, modifier=""):
    """The registers of a @ b + c. `types` are those of the sums, of a and of b, as in "f32.f16.f16"."""
    sums, left, right = types.split(".")
    words = [held(a, left), held(b.T, right), held(c, sums, 8)]
    numbers = iter(range(1, 11))
    a_names, b_names, c_names = (", ".join(f"%r{next(numbers)}" for _ in part.T) for part in words)
    registers = np.hstack(words)
    body = f"mad.lo.s64 %w1, %i, {registers[0].nbytes}, %p0; mad.lo.s64 %w2, %i, {words[2][0].nbytes}, %p1;"
    body += "".join(f"ld.global.b32 %r{index + 1}, [%w1+{4 * index}];" for index in range(registers.shape[1]))
    body += f"""mma.sync.aligned.m16n8k{len(b)}.row.col{modifier}.{types}.{sums}
        {{{c_names}}}, {{{a_names}}}, {{{b_names}}}, {{{c_names}}};
        st.global.v{len(words[2][0])}.b32 [%w2], {{{c_names}}};"""
    return run(body, registers, np.zeros_like(words[2]))[1]


@pytest.mark.parametrize(
    ("types", "depth"),
    [
        *[("f32.f16.f16", 16), ("f32.f16.f16", 8), ("f32.bf16.bf16", 16), ("f32.tf32.tf32", 8), ("f32.tf32.tf32", 4)],
        *[("f16.f16.f16", 16), ("f32.e4m3.e4m3", 32), ("f32.e5m2.e5m2", 32), ("f32.e4m3.e5m2", 16)],
        *[("f16.e5m2.e4m3", 32), ("s32.s8.s8", 32), ("s32.u8.s8", 32), ("s32.s8.u8", 16), ("s32.u8.u8", 32)],
    ],
)
def test_a_matrix_product(types, depth):
    random, (sums, left, right) = np.random.default_rng(0), types.split(".")
    ranges = {"s8": (-128, 128), "u8": (0, 256), "s32": (-(2**30), 2**30)}
    shapes = [(left, (16, depth)), (right, (depth, 8)), (sums, (16, 8))]
    a, b, c = (random.integers(*ranges.get(type, (-8, 9)), shape) for type, shape in shapes)
    np.testing.assert_array_equal(matrix_product(types, a, b, c), held(a @ b + c, sums, 8))


@pytest.mark.parametrize(("modifier", "result"), [("", 22 - 2**31), (".satfinite", 2**31 - 1)])
def test_an_integer_matrix_product_wraps_or_saturates(modifier, result):
    product = matrix_product("s32.s8.s8", np.ones((16, 32)), np.ones((32, 8)), np.full((16, 8), 2**31 - 10), modifier)
    assert set(product.view("i4").flat) == {result}


@pytest.mark.parametrize("transposes", [False, True])
def test_matrices_move_between_shared_memory_and_registers(transposes):
    matrices, how = np.arange(256, dtype="u2").reshape(4, 8, 8), f"sync.aligned.m8n8.x4{'.trans' * transposes}"
    body = f""".shared .align 16 .b8 tile[1024]; mov.u32 %r5, tile; mad.lo.s32 %r5, %t, 16, %r5;
        mad.lo.s64 %w1, %i, 16, %p0; cp.async.ca.shared.global [%r5], [%w1], 16; cp.async.wait_all;
        ldmatrix.{how}.shared.b16 {{%r1, %r2, %r3, %r4}}, [%r5];
        mad.lo.s64 %w2, %i, 16, %p1; st.global.v4.b32 [%w2], {{%r1, %r2, %r3, %r4}};
        stmatrix.{how}.shared.b16 [%r5+512], {{%r4, %r3, %r2, %r1}};
        ld.shared.v4.b32 {{%r1, %r2, %r3, %r4}}, [%r5+512]; st.global.v4.b32 [%w1], {{%r1, %r2, %r3, %r4}};"""
    back, loaded = run(body, matrices, np.zeros((32, 8), "u2"))
    np.testing.assert_array_equal(loaded, np.hstack([(x.T if transposes else x).reshape(32, 2) for x in matrices]))
    np.testing.assert_array_equal(back, matrices[::-1])
