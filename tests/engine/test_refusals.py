"""Samples that would only repeat a refusal are left out, and no others."""

import torch
from kernels import kinds, own_registry, run  # noqa: F401

import opdb


def asked(result):
    return sum(result.samples.values())


def test_a_dtype_without_a_kernel_gets_few_samples_but_each_runs_by_name():
    listed = opdb.list_samples("foreach.ceil", dtype="complex64")
    [result] = run(ops="foreach.ceil", backend=None, dtypes="complex64", level="default")
    assert result.outcome == "skipped" and asked(result) < len(listed) / 3
    [named] = run(ops="foreach.ceil", backend=None, dtypes="complex64", level="default", samples="list*")
    assert asked(named) == len(listed)


def test_what_is_answered_in_a_case_of_many_refusals_is_all_compared():
    selection = {"ops": "foreach.pow", "backend": None, "dtypes": "bool", "level": "default"}
    [thinned], [whole] = run("forward", **selection), run("forward", samples="*", **selection)
    assert asked(thinned) < asked(whole) and thinned.compared == whole.compared > 0


def test_a_kernel_that_answers_what_it_should_refuse_is_still_seen(monkeypatch):
    monkeypatch.setattr(torch, "_foreach_sub", lambda tensors, *_, **__: [each.clone() for each in tensors])
    assert kinds(run(ops="foreach.sub", backend=None, dtypes="bool")) >= {"missing-error"}
