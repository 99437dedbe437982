"""What the emulator makes of stray accesses, of what it lacks, and of input that is cut off or malformed."""

import ctypes
import re
import struct

import numpy as np
import pytest
from emulated_gpu import (
    DeviceError,
    call,
    download,
    incidents,
    kernel_in,
    launch,
    library,
    load,
    module_text,
    per_thread,
    run,
    upload,
)
from hypothesis import given, settings
from hypothesis import strategies as st

ILLEGAL_ADDRESS, MISALIGNED, NOT_SUPPORTED, INVALID_PTX = 700, 716, 801, 218
OWN = "mad.lo.s64 %w1, %i, 4, %p0; mad.lo.s64 %w2, %i, 4, %p1;"
seeded = settings(max_examples=400, derandomize=True, deadline=None, database=None)


@pytest.fixture(autouse=True)
def _empty_log():
    incidents()


def status_and_message(action):
    with pytest.raises(DeviceError) as raised:
        action()
    return raised.value.status, str(raised.value)


@pytest.mark.parametrize("threads", [32, 7])
@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (f"{OWN} st.global.u32 [%w1+4], 0;", ILLEGAL_ADDRESS, "kernel writes 4 bytes up to 4 past the end of an alloc"),
        (f"{OWN} st.global.u8 [%w1+-1], 0;", ILLEGAL_ADDRESS, "writes 1 byte up to 1 before the start"),
        (f"{OWN} red.global.add.u32 [%w1+4], 1;", ILLEGAL_ADDRESS, "past the end"),
        ("ld.global.u32 %r1, [8];", ILLEGAL_ADDRESS, "reads 4 bytes through a null pointer"),
        ("ld.global.u32 %r1, [%p0+0x400000000000];", ILLEGAL_ADDRESS, "far from any allocation"),
        (".shared .u32 a[2]; st.shared.u32 [a+8], 0;", ILLEGAL_ADDRESS, "past the end of shared memory of 8 bytes"),
        (".local .u32 a[2]; st.local.u32 [a+8], 0;", ILLEGAL_ADDRESS, "past the end of local memory"),
        (f"{OWN} ld.global.u16 %h1, [%w1+1];", MISALIGNED, "misaligned address: kernel reads 2 bytes"),
        ("ld.global.v2.u32 {%r1, %r2}, [%p0+4];", MISALIGNED, "at 4 past a multiple of 8"),
    ],
)
def test_a_stray_write_a_wild_read_and_a_misaligned_access_stop_the_call(body, status, words, threads):
    arrays = np.zeros((2, threads), "i4")
    got, message = status_and_message(lambda: run(body, *arrays, threads=threads))
    assert got == status and words in message


def test_a_fault_lasts_but_memory_can_still_be_freed():
    pointer = ctypes.c_void_p()
    call("cudaMalloc", ctypes.byref(pointer), ctypes.c_size_t(4))
    assert library().cudaMemset(pointer, 0, ctypes.c_size_t(5)) == ILLEGAL_ADDRESS
    assert [library().cudaGetLastError(), library().cudaDeviceSynchronize()] == [ILLEGAL_ADDRESS] * 2
    assert [library().cudaFree(pointer), library().cudaDeviceReset()] == [0, 0]
    kernel = load(module_text(f"ld.global.u32 %r1, [{pointer.value}];", 0))
    assert "in memory that was freed" in status_and_message(lambda: launch(kernel))[1]


def test_a_stray_read_is_reported_and_gives_nan_and_the_call_goes_on(capfd):
    name = "_ZN2at6native11read_astrayIfEEvPT_"
    kernel = load(module_text(f"{OWN} ld.global.f32 %r1, [%w1+8]; st.global.f32 [%w2], %r1;", 2, name=name), name)
    result = launch(kernel, *np.float32([[1, 2, 3, 4], [0, 0, 0, 0]]), threads=4)[1]
    np.testing.assert_array_equal(result, [3, 4, np.nan, np.nan])
    message = "read_astray reads 4 bytes up to 4 past the end of an allocation of 16 bytes"
    assert incidents() == [["stray-read", "read_astray", message]] and incidents() == []
    assert message in capfd.readouterr().err


def confine(pointer, *tensors):
    extents = np.uint64([(pointer.value + start, size) for start, size in tensors])
    call("njt_confine_reads", ctypes.c_void_p(extents.ctypes.data), ctypes.c_size_t(len(tensors)))


@pytest.mark.parametrize(
    ("start", "stray"),
    [
        (16, None),
        (256, None),
        (20, "up to 4 past the end of a tensor of 128 bytes"),
        (12, "up to 4 before the start of a tensor of 128 bytes"),
        (248, "up to 8 before the start of a tensor of 132 bytes"),
        (264, "up to 4 past the end of a tensor of 132 bytes"),
    ],
)
def test_reads_can_be_confined_to_the_tensors_in_an_allocation(start, stray):
    numbers = np.arange(128, dtype="i4")
    pointer = upload(numbers)
    confine(pointer, (16, 128), (256, 132))
    body = f"mad.lo.s64 %w1, %i, 4, {pointer.value + start}; ld.global.u32 %r1, [%w1];"
    expected = [each if 4 <= each < 36 or 64 <= each < 97 else -1 for each in range(start // 4, start // 4 + 32)]
    assert per_thread(body) == expected
    assert [message for _, _, message in incidents()] == ([f"kernel reads 4 bytes {stray}"] if stray else [])
    assert download(pointer, numbers).tolist() == numbers.tolist()  # a copy still reads all of it
    call("cudaFree", pointer)
    assert upload(numbers).value == pointer.value and -1 not in per_thread(body) and incidents() == []


@pytest.mark.parametrize("tensors", [[(8, 8), (0, 4)], [(0, 8), (4, 8)], [(8, 9)], [(-4, 8)], [(0, 0)], [(2**46, 1)]])
def test_tensors_that_overlap_or_leave_their_allocation_are_refused(tensors):
    assert "invalid argument" in status_and_message(lambda: confine(upload(np.zeros(2)), *tensors))[1]


def test_a_vector_that_straddles_the_end_keeps_what_lies_inside():
    body = "ld.global.v2.u32 {%r1, %r2}, [%p0+8]; st.global.v2.u32 [%p1], {%r1, %r2};"
    assert run(body, np.int32([1, 2, 3]), np.int32([0, 0]), threads=1)[1].tolist() == [3, -1]
    assert [kind for kind, _, _ in incidents()] == ["stray-read"]


def test_the_word_around_a_last_byte_may_be_swapped_but_not_the_next():
    body = "ld.u32 %r1, [%p0+{0}]; add.s32 %r2, %r1, 1; atom.cas.b32 %r3, [%p0+{0}], %r1, %r2;"
    assert run(body.format(4), np.zeros(5, "u1"), threads=1)[0].tolist() == [0, 0, 0, 0, 1] and incidents() == []
    assert status_and_message(lambda: run(body.format(8), np.zeros(5, "u1"), threads=1))[0] == ILLEGAL_ADDRESS


@pytest.mark.parametrize("how", [{"blocks": 0}, {"threads": 1025}, {"shared": 100 << 10}])
def test_a_launch_that_a_gpu_would_refuse_is_refused(how):
    assert "invalid" in status_and_message(lambda: run("", np.zeros(1), **how))[1]


@pytest.mark.parametrize(
    "instruction",
    ["wgmma.fence.sync.aligned", "add.nonsense.s32 %r1, %r1, 1", "sub.s16x2 %r1, %r1, 1", "prmt.b32.f4e %r1, 1, 2, 3"],
)
def test_an_instruction_that_it_lacks_is_named_but_only_if_it_is_reached(instruction):
    body = f"mov.u32 %r1, 5; setp.eq.s32 %q0, %t, 2; @%q0 {instruction};"
    assert per_thread(body, threads=2) == [5, 5] and incidents() == []
    message = f"the emulator lacks the instruction {instruction.split()[0]}, in the kernel kernel"
    assert status_and_message(lambda: per_thread(body, threads=3)) == (NOT_SUPPORTED, message)
    assert incidents() == [["gap", "", message]]


def test_a_gap_that_the_caller_ignores_still_keeps_it_from_the_results():
    assert library().njt_lacks_entry_point(b"cudaGraphLaunch") == NOT_SUPPORTED
    assert status_and_message(lambda: per_thread("")) == (NOT_SUPPORTED, "the emulator lacks cudaGraphLaunch")


SOUND = module_text(
    """.shared .align 4 .b8 cells[128]; .local .align 4 .b8 own[4]; .pragma "nounroll";
    ld.const.v2.u32 {%r1, %r2}, [table]; setp.lt.and.u32 %q0|%q1, %t, 7, !%q2; @%q0 bra done;
    { .param .b32 a; st.param.b32 [a], %r1; call.uni (a), twice, (a); ld.param.b32 %r1, [a]; }
    mul.f32 %r3, %r1, 0f40000000; add.f32 %r3, %r3, 1.5e-3; cvt.rzi.s64.f32 %w1, %r3; mov.b64 {%r4, _}, %w1;
    shfl.sync.down.b32 %r4|%q1, %r4, 1, 31, 0xffffff80; atom.shared.add.u32 %r5, [cells+4], %r4;
    done: bar.sync 0; st.global.u32 [%p0], %r2;""",
    1,
    """.const .align 8 .u32 table[2] = {1, 42};
    .func (.param .b32 r) twice(.param .b32 x) { .reg .b32 v; ld.param.b32 v, [x]; st.param.b32 [r], v; ret; }""",
)
TOKENS = re.findall(r'1.5e-3|[\w%.$]+|"\w+"|\n|\S', SOUND)


def outcome_of(ptx):
    """Whatever the text, the process has to survive it."""
    try:
        return launch(load(ptx), np.zeros(1, "i4"))[0].tolist()
    except DeviceError as error:
        return error


def test_ptx_that_is_cut_off_anywhere_is_an_error():
    assert outcome_of(" ".join(TOKENS)) == [42]
    for length in range(len(SOUND.rstrip())):
        assert isinstance(outcome_of(SOUND[:length]), DeviceError), SOUND[:length]


ODD_TOKENS = [
    "",
    "-1",
    "99999999999999999999",
    "4294967296",
    "0f",
    "1e",
    '"',
    "/*",
    "\xff",
    ".align",
    "%r99",
    "{" * 999,
]


@seeded
@given(place=st.integers(0, len(TOKENS) - 1), token=st.sampled_from([*ODD_TOKENS, *sorted(set(TOKENS))]))
def test_ptx_with_a_wrong_token_gives_a_result_or_a_message(place, token):
    outcome = outcome_of(" ".join([*TOKENS[:place], token, *TOKENS[place + 1 :]]))
    assert isinstance(outcome, list) or re.search(r"emulator|illegal memory|misaligned|not found", str(outcome))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("bra nowhere;", "there is no label nowhere"),
        (".reg .b32 %many<999999999>;", "too many registers"),
        (".shared .b8 large[999999];", "too much shared memory"),
        ("@%r1 exit;", "a guard is no predicate"),
        ("{" * 5000 + "}" * 5000, "nest too deeply"),
    ],
    ids=["label", "registers", "shared", "guard", "nesting"],
)
def test_malformed_ptx_is_named(body, words):
    status, message = status_and_message(lambda: per_thread(body))
    assert status == INVALID_PTX and words in message


def fatbin(*entries):
    """From (kind, capability, flags, payload, full size)."""
    parts = [
        struct.pack("<H2xIQI8xI8xQ8xQ", kind, 64, len(payload), len(payload), target, flags, size) + payload
        for kind, target, flags, payload, size in entries
    ]
    return struct.pack("<IHHQ", 0xBA55ED50, 1, 16, sum(map(len, parts))) + b"".join(parts)


def as_lz4(data):
    """A block that is one run of literals."""
    more = len(data) - 15
    return b"\xf0" + b"\xff" * (more // 255) + bytes([more % 255]) + data


def as_zstd(data):
    """A frame that is one raw block."""
    return struct.pack("<IBI", 0xFD2FB528, 0xA0, len(data)) + (len(data) << 3 | 1).to_bytes(3, "little") + data


def run_fatbin(image):
    module = ctypes.c_void_p()
    call("njt_load_fatbin", ctypes.byref(module), image, ctypes.c_size_t(len(image)))
    return launch(kernel_in(module), np.zeros(1, "i4"))[0].tolist()


TEXT = SOUND.encode()
MACHINE_CODE = (2, 120, 0, b"\x7fELF", 0)
PACKED = fatbin(MACHINE_CODE, (1, 120, 0x2000, as_lz4(TEXT), len(TEXT)))


def test_a_fatbin_gives_its_newest_ptx_that_fits():
    other = TEXT.replace(b"42", b"13")
    assert run_fatbin(fatbin((1, 80, 0, other, 0), (1, 90, 0, TEXT + bytes(5), 0), (1, 130, 0, other, 0))) == [42]
    assert run_fatbin(PACKED) == run_fatbin(fatbin((1, 120, 0x8000, as_zstd(TEXT), len(TEXT)))) == [42]
    advice = "add `-gencode arch=compute_120,code=compute_120`"
    assert advice in status_and_message(lambda: run_fatbin(fatbin(MACHINE_CODE)))[1]
    assert "runs only PTX" in status_and_message(lambda: load(b"\x7fELF"))[1]


def test_a_fatbin_that_is_cut_off_anywhere_is_an_error():
    for length in range(len(PACKED)):
        assert status_and_message(lambda length=length: run_fatbin(PACKED[:length]))[0] == INVALID_PTX


@seeded
@given(place=st.integers(0, 160), byte=st.sampled_from([0, 1, 0x7F, 0xFF]))
def test_a_fatbin_with_a_damaged_header_gives_the_right_result_or_a_message(place, byte):
    try:
        assert run_fatbin(PACKED[:place] + bytes([byte]) + PACKED[place + 1 :]) == [42]
    except DeviceError as error:
        assert re.search("emulator|not found", str(error))
