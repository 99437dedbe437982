"""`pytest-njt watch` follows a program into its other processes, and loses and leaks nothing however it ends."""

import json
import os
import signal
import subprocess
import sys

import pytest

from opdb.runtime.devices import torch_release

pytestmark = pytest.mark.skipif(torch_release() != (2, 13), reason="the programs meet the bugs of one release")
WATCH = [sys.executable, "-m", "pytest_njt", "watch"]
HEAD = """\
import os, sys, torch
def holey():
    return torch.nested.nested_tensor_from_jagged(torch.ones(6), torch.tensor([0, 3, 6]), torch.tensor([2, 1]))
"""


def watch(*args, **options):
    return subprocess.run([*WATCH, *args], capture_output=True, text=True, timeout=600, **options)


def findings_in(path):
    return [each for case in json.loads(path.read_text())["cases"] for each in case["findings"]]


def test_workers_and_spawned_processes_are_watched_and_a_crash_loses_nothing(njt):
    njt.write(
        "encoding=x/train.py",
        HEAD
        + """\
def collate(items):
    return holey().sum()
def work(rank):
    holey().sum()
if __name__ == "__main__":
    print(sys.argv[1:], flush=True)
    list(torch.utils.data.DataLoader(range(2), collate_fn=collate, num_workers=1))
    torch.multiprocessing.spawn(work)
    sys.stdout.close()
    holey().sum()
    import resource, signal
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    signal.raise_signal(signal.SIGSEGV)
""",
    )
    arguments = ["--h", "4", "--", "--token", "s3cr3t"]
    done = watch("--report", "r.json", "--html=r.html", "--scripts", "repros", "encoding=x/train.py", *arguments)
    assert (done.returncode, done.stdout) == (128 + signal.SIGSEGV, f"{arguments}\n")
    lines = {f"encoding=x/train.py:{number}" for number in (5, 7, 13)}
    assert {each["where"] for each in findings_in(njt.path / "r.json")} == lines
    assert all(line in done.stderr for line in lines)
    scripts = list((njt.path / "repros").glob("*.py"))
    assert len(scripts) == 3 and all(compile(each.read_bytes(), each, "exec") for each in scripts)
    assert not any("s3cr3t" in each.read_text() for each in (*scripts, njt.path / "r.json", njt.path / "r.html"))
    assert done.stderr.splitlines()[-1] == "3 findings; checked 6 of 6 distinct calls (100%)"


def test_a_finding_is_printed_at_once_and_survives_a_preemption(njt):
    njt.write("train.py", HEAD + "holey().sum()\nimport time\ntime.sleep(600)\n")
    with subprocess.Popen([*WATCH, "--report=r.json", "train.py"], stderr=subprocess.PIPE, text=True) as running:
        assert any("train.py:4: jagged.sum" in line for line in iter(running.stderr.readline, ""))
        running.terminate()
        assert "1 finding" in running.stderr.read()
    assert running.returncode == 128 + signal.SIGTERM
    assert [each["where"] for each in findings_in(njt.path / "r.json")] == ["train.py:4"]


def test_two_ranks_with_ddp_and_fsdp2_make_one_report_that_names_the_rank(njt):
    njt.write(
        "train.py",
        HEAD
        + """\
from torch.distributed.fsdp import fully_shard
torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
def model():
    return torch.nn.Sequential(torch.nn.Linear(8, 5), torch.nn.Linear(5, 1))
def step(model, optimizer):
    model(torch.randn(3, 8)).sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True)
    optimizer.step()
mesh = torch.distributed.init_device_mesh("cpu", (2,))
for each in (torch.nn.parallel.DistributedDataParallel(model()), fully_shard(model(), mesh=mesh)):
    step(each, torch.optim.AdamW(each.parameters(), fused=True))
torch.optim.SGD(each.named_parameters(), momentum=0.9, nesterov=True, foreach=True).step()
if torch.distributed.get_rank() == 1:
    holey().sum()
from torch.distributed.tensor import DTensor, Partial
torch._foreach_neg([DTensor.from_local(torch.ones(3), mesh, [Partial()])])
torch.distributed.destroy_process_group()
""",
    )
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    done = watch("--report=r.json", *torchrun, "train.py", env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    assert done.returncode == 1, done.stderr
    found = {(each["where"], *each["ranks"], each.get("parameter")) for each in findings_in(njt.path / "r.json")}
    assert found == {("train.py:16", 0, "0.weight"), ("train.py:16", 1, "0.weight"), ("train.py:18", 1, None)}
    assert "train.py:16: optim.sgd: input-changed (ranks 0, 1, parameter 0.weight" in done.stderr
    assert "Unchecked: 3 calls\n" in done.stderr and "train.clip_grad_norm: no reference for DTensors" in done.stderr
    assert "the last rank to make the call checks it (1)" in done.stderr  # the shards went through torchrun's store
    assert done.stderr.endswith("and 16 of 16 parameters (100%)\n")


def test_ranks_that_each_have_a_supervisor_share_one_report(njt):
    njt.write("train.py", HEAD + "if os.environ['RANK'] == '0':\n    holey().sum()\nelse:\n    holey().sum()\n")
    for rank in "01":
        assert watch("--report=r.json", "train.py", env=os.environ | {"RANK": rank, "WORLD_SIZE": "2"}).returncode == 1
    found = [(each["where"], each["ranks"]) for each in findings_in(njt.path / "r.json")]
    assert sorted(found) == [("train.py:5", [0]), ("train.py:7", [1])]


@pytest.mark.parametrize("variables", [{}, {"PYTHONSAFEPATH": "1"}])
def test_the_program_starts_as_under_python_and_nothing_compared_is_no_success(njt, variables):
    njt.write("own/sitecustomize.py", "MARK = 7")
    njt.write("src/train.py", "import sys, sitecustomize\nprint(sys.path, sys.argv, sitecustomize.MARK, __file__)")
    environment = os.environ | variables | {"PYTHONPATH": os.pathsep.join(["own", *sys.path])}
    alone = subprocess.run([sys.executable, "src/train.py", "-x"], capture_output=True, text=True, env=environment)
    done = watch("src/train.py", "-x", env=environment)
    assert (alone.returncode, done.returncode, done.stdout) == (0, 5, alone.stdout)


def test_a_fault_of_our_own_has_an_exit_code_of_its_own(njt):
    njt.write("planted.py", "from opdb.comparison.compare import Comparison\nComparison.findings = lambda *args: 1 / 0")
    njt.write("train.py", HEAD + "holey()")
    done = watch("--import", "planted", "train.py")
    assert done.returncode == 3 and "ZeroDivisionError" in done.stderr
    assert done.stderr.endswith("Nothing was compared; 1 fault in pytest-njt; checked 0 of 1 distinct call (0%)\n")


def test_watched_tests_that_compare_nothing_are_no_success(njt):
    njt.write("test_model.py", "def test_nothing(): pass")
    assert njt.run("--njt-watch").ret == 5
