"""Torch's CUDA build on the emulator, and the suite on that. Run them with `pytest-njt emulate pytest`."""

import json
import subprocess
import sys
import textwrap

import pytest

from opdb.runtime.emulation import is_emulated
from pytest_njt import cli

pytestmark = pytest.mark.skipif(not is_emulated("cuda"), reason="needs `pytest-njt emulate`, and a torch with PTX")

NEG = ["--njt-op=foreach.neg", "--njt-device=cuda", "--njt-dtype=float32", "--njt-level=quick"]
# A view of `x` and of the element after it. Torch takes the size of its memory on trust.
OVERLONG = """
def overlong(x):
    memory = torch._C._construct_storage_from_data_pointer(x.data_ptr(), x.device, 4 * (x.numel() + 1))
    return x.new_empty(0).set_(memory)
"""


def emulated(*words):
    return subprocess.run([sys.executable, "-m", "pytest_njt", "emulate", *words], capture_output=True, text=True)


def python(source, *options):
    return emulated(*options, "python", "-c", f"import torch\n{OVERLONG}\n{textwrap.dedent(source)}")


def test_a_model_trains_as_on_the_cpu_on_either_of_two_devices():
    done = python(
        """
        def trained(device):
            torch.manual_seed(0)
            model = torch.nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0).to(device)
            optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.5, fused=True)
            for batch in torch.randn(3, 5, 2, 16).to(device):
                optimizer.zero_grad()
                model(batch).sort().values[..., 0].mean().backward()
                optimizer.step()
            return [each.cpu() for each in model.parameters()]

        assert torch.cuda.device_count() == 2
        torch.testing.assert_close(trained("cuda:1"), trained("cpu"))
        x = torch.randn(10_000, device="cuda")
        assert abs(x.mean()) < 0.05 and abs(x.std() - 1) < 0.05
        torch.testing.assert_close(x.lgamma().cpu(), x.cpu().lgamma())  # the jiterator compiles it
        """,
        "--devices=2",
    )
    assert done.returncode == 0, done.stderr


def test_a_stray_write_stops_the_call():
    done = python("x = torch.ones(3, device='cuda'); overlong(x).fill_(2); torch.cuda.synchronize()")
    assert (
        done.returncode == 1 and "illegal memory access" in done.stderr and "elementwise_kernel writes" in done.stderr
    )


@pytest.mark.parametrize(("options", "status"), [((), 0), (("--strict-reads",), 1)])
def test_a_stray_read_is_reported_and_stops_the_call_only_if_asked(options, status):
    done = python("x = torch.ones(3, device='cuda'); assert overlong(x).neg()[:3].tolist() == [-1] * 3", *options)
    assert done.returncode == status and "elementwise_kernel reads 4 bytes up to 4 past the end" in done.stderr, (
        done.stderr
    )


def test_a_library_that_it_lacks_is_named():
    done = python("print(torch.fft.fft(torch.ones(4, device='cuda')))")
    assert (done.returncode, done.stdout) == (1, "") and "the emulator lacks cuFFT" in done.stderr


def test_stream_capture_is_refused_with_the_modes_that_need_it():
    done = python(
        """
        import pytest
        with pytest.raises(RuntimeError, match="the emulator lacks stream capture.*reduce-overhead"):
            with torch.cuda.graph(torch.cuda.CUDAGraph()):
                pass
        # Neither the error nor a question to one of NVIDIA's own libraries leaves the device unusable.
        assert torch.backends.cudnn.version() and torch.cuda.nccl.version()
        assert torch.ones(2, device="cuda").sum().item() == 2
        """
    )
    assert done.returncode == 0, done.stderr


def test_the_commands_status_is_passed_on_and_a_missing_command_is_named():
    assert emulated("sh", "-c", "exit 7").returncode == 7
    done = emulated("train.py")
    assert done.returncode == 2 and "pytest-njt emulate python train.py" in done.stderr


def test_shards_with_workers_take_the_fast_route_and_say_where_they_ran(njt):
    for shard in (1, 2):
        run = njt.run(*NEG, "--njt-check=forward,path", "-n2", f"--njt-shard={shard}/2")
        assert run.ret == 0 and "CUDA ran on the emulator, and not on a GPU" in run.output
        njt.write(f"shard-{shard}.json", json.dumps(run.report))
    assert cli.main(["merge", "shard-1.json", "shard-2.json", "-o", "all.json"]) == 0
    cases = json.loads((njt.path / "all.json").read_text())["cases"]
    assert {case["emulated_devices"] for case in cases} == {1}
    assert sum(case["routes"].get("fast", 0) for case in cases) > 0


def test_a_kernel_with_right_values_fails_for_a_stray_read(njt):
    njt.conftest(OVERLONG)
    njt.plant("_foreach_neg", "x = torch.ones(3, device='cuda'); overlong(x).neg(); return real(*args)")
    run = njt.run(*NEG, "--njt-check=forward", subprocess=True)
    assert run.ret == 1 and {(each["kind"], each["aspect"]) for each in run.findings} == {
        ("out-of-bounds", "stray-read")
    }
    assert "rerun: pytest-njt emulate pytest" in run.output


def test_a_gap_is_neither_a_finding_nor_a_pass(njt):
    njt.plant("_foreach_neg", "torch.fft.fft(torch.ones(4, device='cuda')); return real(*args)")
    run = njt.run(*NEG, "--njt-check=forward", subprocess=True)
    [case] = run.cases.values()
    assert (run.ret, run.findings) == (5, []) and "the emulator lacks cuFFT" in case["skipped"]


def test_a_side_stream_is_left_out_with_its_reason(njt):
    run = njt.run(*NEG[:3], "--njt-check=conditions", subprocess=True)
    assert run.ret == 0 and "it can't show a wrong stream" in run.output
