"""FBGEMM's jagged ops as a backend. Its faults are in known.toml."""

import fbgemm_gpu  # noqa: F401  It loads torch.ops.fbgemm.
import torch

import opdb

fbgemm = torch.ops.fbgemm
COMMON = {"backend": "fbgemm", "devices": "cpu", "dtypes": torch.float32}


def is_matrix(sample):
    return "ndim=3" in sample.tags and sample.call.elements < 10_000


# The same arguments as PyTorch's op, so it needs no adapter.
opdb.implements("jagged.jagged_to_padded_dense", layouts="contiguous", **COMMON)(fbgemm.jagged_to_padded_dense)


@opdb.implements("jagged.padded_dense_to_jagged", layouts="contiguous", **COMMON)
def dense_to_jagged(dense, offsets, total=None):
    return fbgemm.dense_to_jagged(dense, offsets, total)[0]


@opdb.implements("jagged.softmax", packed=True, tags="dim=ragged", accepts=is_matrix, **COMMON)
def softmax(values, offsets, dim):
    return fbgemm.jagged_softmax(values, offsets, int(offsets.diff().max()))[0]


@opdb.implements(
    "jagged.add",
    packed=True,
    tags="other=jagged",
    accepts=is_matrix,
    checks=["forward", "backward", "compile"],
    **COMMON,
)
def add(values, offsets, other, other_offsets):
    rows = values.shape[0]  # no component is longer, and unlike the longest length it is known while tracing
    padded = fbgemm.jagged_dense_elementwise_add(
        values, [offsets], fbgemm.jagged_to_padded_dense(other, [offsets], [rows])
    )
    return fbgemm.dense_to_jagged(padded, [offsets], rows)[0]


# PyTorch has no softmax that stops at a maximum length. This one borrows the samples of the padding op, which has.
def truncated_softmax_reference(values, offsets, max_lengths):
    parts = values.split(offsets[0].diff().tolist())
    return torch.cat(
        [torch.cat([p[: max_lengths[0]].softmax(0), torch.zeros_like(p[max_lengths[0] :])]) for p in parts]
    )


opdb.define(
    "fbgemm.truncated_softmax",
    truncated_softmax_reference,
    truncated_softmax_reference,
    like="jagged.jagged_to_padded_dense",
)


@opdb.implements("fbgemm.truncated_softmax", layouts="contiguous", checks="forward", **COMMON)
def truncated_softmax(values, offsets, max_lengths):
    return fbgemm.jagged_softmax(values, offsets[0], max_lengths[0])[0]
