"""A small selection of foreach.neg, and bodies for `njt.plant("_foreach_neg", ...)` that go wrong on one sample."""

EMPTY = "list:sizes=all-empty"
BLOCK = "list:sizes=block"
SAMPLES = ("list", BLOCK, EMPTY, "list:sizes=zero-dim")
FORWARD = ("--njt-op=foreach.neg", "--njt-check=forward", "--njt-device=cpu", "--njt-level=quick")
FEW = (*FORWARD, f"--njt-sample={','.join(SAMPLES)}")
ONE_CASE = (*FEW, "--njt-dtype=float32")
THREE_CASES = (*FEW, "--njt-dtype=int32,float32,float64")  # they run in this order
FLOAT32 = "njt::foreach.neg::forward[cpu-float32]"

SEGFAULT = "ctypes.string_at(0)"
# In C, with the GIL held and deaf to signals, as a kernel would.
HANG = "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM]); ctypes.PyDLL(None).sleep(10000)"

# Wrong in the last element of a float32 tensor of 513, which BLOCK has.
DROPPED_TAIL = """
results = real(*args, **kwargs)
for result in results:
    if result.numel() == 513 and result.dtype == torch.float32 and result.is_contiguous():
        result.view(-1)[-1] = 12345
return results
"""


def on_empty(statement, otherwise="return real(*args, **kwargs)"):
    """Runs the statement on the sample EMPTY in float32."""
    return f"if all(t.numel() == 0 and t.dtype == torch.float32 for t in args[0]):\n    {statement}\n{otherwise}"


def known_file(*, kind, sample, more=""):
    return (
        'format = 1\n[[issue]]\nid = "planted"\ntitle = "the planted bug"\nops = ["foreach.neg"]\n'
        f'checks = ["forward"]\ndtypes = ["float32"]\nkinds = ["{kind}"]\nsamples = ["{sample}"]\n{more}'
    )


def kinds_by_sample(run):
    return {finding["sample"]: finding["kind"] for finding in run.findings}
