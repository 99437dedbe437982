"""For the tests of backends: a registry of their own, and quick ways to run a kernel."""

import pytest
import torch

import opdb
from opdb.engine import registry


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_added", {})
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on small tensors more threads only wait for each other
    yield
    torch.set_num_threads(threads)


def run(checks="forward", ops="*", backend="mine", **selectors):
    return opdb.run(
        ops, checks, backend=backend, **{"devices": "cpu", "dtypes": "float32", "level": "quick"} | selectors
    )


def kinds(results):
    assert any(sum(result.samples.values()) for result in results)
    findings = [finding for result in results for finding in result.new_findings]
    print(*(f"{each.sample}: {each.message}" for each in findings[:5]), sep="\n")  # shown if the test fails
    return {finding.kind for finding in findings}


def components(values, offsets):
    return values.split(offsets.diff().tolist())
