import opdb


@opdb.implements("foreach.neg", backend="mine")
def neg(tensors):
    """Wrong in tensors of 513 elements, and refuses one without dims."""
    if any(t.dim() == 0 for t in tensors):
        raise RuntimeError("no dims")
    return [t.clone() if t.numel() == 513 else -t for t in tensors]
