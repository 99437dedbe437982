"""Triton kernels of the kinds that authors write, compiled and run on the emulator, and held to torch on the CPU."""

import pytest
import torch
from torch.testing import assert_close

from opdb.runtime.emulation import is_emulated, take_stray_reads

if not is_emulated("cuda"):
    pytest.skip("needs `pytest-njt emulate`, and a torch with PTX", allow_module_level=True)

import triton
import triton.language as tl


@pytest.fixture(autouse=True)
def _no_false_alarm():
    torch.manual_seed(0)
    take_stray_reads("cuda")
    yield
    assert take_stray_reads("cuda") == []


@triton.jit
def product(a, b, out, m, n, k, TILE: tl.constexpr, SUMS: tl.constexpr, CHECKED: tl.constexpr):
    row, column = tl.program_id(0) * TILE, tl.program_id(1) * TILE
    left = tl.make_block_ptr(a, (m, k), (k, 1), (row, 0), (TILE, TILE), (1, 0))
    right = tl.make_block_ptr(b, (k, n), (n, 1), (0, column), (TILE, TILE), (1, 0))
    sums = tl.zeros((TILE, TILE), SUMS)
    for _ in range(0, k, TILE):
        x = tl.load(left, boundary_check=(0, 1) if CHECKED else (1,), padding_option="zero")
        sums = tl.dot(x, tl.load(right, boundary_check=(0, 1), padding_option="zero"), sums, out_dtype=SUMS)
        left, right = tl.advance(left, (0, TILE)), tl.advance(right, (TILE, 0))
    target = tl.make_block_ptr(out, (m, n), (n, 1), (row, column), (TILE, TILE), (1, 0))
    tl.store(target, sums.to(tl.float32), boundary_check=(0, 1))


def assert_right_product(dtype, sums, *, checked=True):
    a, b, out = torch.randint(-3, 4, (40, 80)), torch.randint(-3, 4, (80, 48)), torch.empty(40, 48, device="cuda")
    product[2, 2](a.to(dtype).cuda(), b.to(dtype).cuda(), out, 40, 48, 80, 32, sums, checked)
    assert torch.equal(out.cpu(), (a @ b).float())


@pytest.mark.parametrize(
    ("dtype", "sums"),
    [
        (torch.bfloat16, tl.float32),
        (torch.float16, tl.float16),
        (torch.float32, tl.float32),
        (torch.float8_e4m3fn, tl.float32),
        (torch.int8, tl.int32),
    ],
    ids=str,
)
def test_a_matrix_product_through_block_pointers(dtype, sums):
    assert_right_product(dtype, sums)


def test_a_block_pointer_without_its_boundary_check_gives_right_values_and_a_stray_read():
    assert_right_product(torch.bfloat16, tl.float32, checked=False)
    assert [each.kernel for each in take_stray_reads("cuda")] == ["product"]


@triton.jit
def add_rows(x, out, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    tl.atomic_add(out + columns, tl.load(x + tl.program_id(0) * WIDTH + columns))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_atomics(dtype):
    x, out = torch.randint(-4, 5, (3, 1024)).to(dtype), torch.zeros(1024, dtype=dtype, device="cuda")
    add_rows[(3,)](x.cuda(), out, 1024)
    assert torch.equal(out.cpu(), x.sum(0))


@triton.jit
def summaries(x, out, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    row = tl.load(x + columns).to(tl.float32)
    tl.store(out + columns, tl.cumsum(row, 0))
    tl.store(out + WIDTH + columns, tl.softmax(row))
    tl.store(out + 2 * WIDTH + columns, tl.clamp(row, -1.0, 1.0) + tl.argmax(row, 0))
    tl.store(out + 3 * WIDTH + columns, row.to(tl.float8e4nv).to(tl.float32))


def test_a_scan_reductions_a_clamp_and_float8():
    x, out = torch.randn(256).bfloat16(), torch.empty(4, 256, device="cuda")
    summaries[(1,)](x.cuda(), out, 256)
    x = x.float()
    expected = [x.cumsum(0), x.softmax(0), x.clamp(-1, 1) + x.argmax(), x.to(torch.float8_e4m3fn).float()]
    assert_close(out.cpu(), torch.stack(expected))
