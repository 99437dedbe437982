"""Which ops get the sizes and values of a real training run: millions of elements, huge batches, colliding indices.

Such a sample is too costly for every op. Each row names the ops that stand for a code path, which get it at the default
level, and the further ops that get it at the full level. docs/scale.md says what each kind is for.
"""

from dataclasses import KW_ONLY, dataclass
from fnmatch import fnmatchcase


@dataclass(frozen=True)
class Row:
    """Some samples, and the cases that run them. Lists of picks and of ops are words with spaces between them."""

    checks: tuple[str, ...]
    dtypes: tuple[str, ...]  # if empty, only the op's lead dtype
    picks: str  # "dim=ragged|none" gives a sample for each of the two
    default: str = ""  # the ops that get it from the default level on, as names or globs
    _: KW_ONLY
    full: str = ""  # the further ops that get it at the full level
    preferred: str = ""  # further picks, used where the family has them
    fits_any_op: bool = False  # a user's own op gets it too, whatever that computes
    on_accelerator: bool = False  # it runs only where the op leads with its `accelerator_dtype`, and so not on the CPU

    def names(self, op: str, *, at_full: bool) -> bool:
        globs = f"{self.default} {self.full if at_full else ''}".split()
        return any(fnmatchcase(op, glob) for glob in globs)


def _jagged(names: str) -> str:
    return "".join(f" jagged.{name} " for name in names.split())


FORWARD, INPLACE, BACKWARD, CONDITIONS = ("forward",), ("inplace",), ("backward",), ("conditions",)
LEAD, FLOAT16, BFLOAT16, FLOAT32 = (), ("float16",), ("bfloat16",), ("float32",)
BOTH, HALVES = FORWARD + BACKWARD, FLOAT16 + BFLOAT16

_NORMS = "foreach.norm foreach.powsum"
_CLIPPING = "train.total_norm train.clip_grad_norm"
_LONG_LIST = "sizes=4200001_5"
_LONG_ROWS = "lengths=2100001_3 shape=narrow"
_WIDE_ROWS = "lengths=1_1 shape=2100001-wide"

_MILLIONS = (
    # From 2^24 terms on, float32 can't even count them.
    Row(FORWARD, FLOAT32, "sizes=16850001_5 values=equal", full=_NORMS),
    Row(FORWARD, FLOAT32, "lengths=16850001_3 shape=2d values=equal dim=none", full=_jagged("sum mean")),
    Row(FORWARD, FLOAT32, f"{_LONG_LIST} values=equal ord=1|2", _NORMS),
    Row(FORWARD, BFLOAT16, f"{_LONG_LIST} values=equal ord=1|2", "foreach.norm", full="foreach.powsum"),
    Row(FORWARD, FLOAT32, f"{_LONG_LIST} values=rising ord=3|inf", "foreach.norm", full="foreach.powsum"),
    Row(FORWARD, FLOAT16, f"{_LONG_LIST} values=equal", "foreach.norm", full=_CLIPPING),
    Row(FORWARD, ("complex64",), f"{_LONG_LIST} values=equal", full=_NORMS),
    Row(FORWARD, FLOAT32, f"{_LONG_LIST} values=rising", "foreach.max"),
    Row(FORWARD, FLOAT32, f"{_LONG_LIST} values=equal", "train.total_norm", full="train.clip_grad_norm"),
    Row(FORWARD, FLOAT32, "sizes=1050001_5 values=equal norm_type=1.0", _CLIPPING),
    Row(FORWARD, FLOAT32, f"{_LONG_ROWS} values=equal dim=ragged|none|batch+ragged", "jagged.sum", full="jagged.mean"),
    Row(FORWARD, FLOAT32 + HALVES, f"{_LONG_ROWS} values=equal dim=ragged|none", "jagged.mean", full="jagged.sum"),
    Row(FORWARD, FLOAT32, f"{_LONG_ROWS} values=rising", _jagged("softmax argmax"), full=_jagged("amax amin max min")),
    Row(FORWARD, FLOAT32, f"{_LONG_ROWS} values=rising over=ragged", "jagged.layer_norm"),
    Row(FORWARD, FLOAT32, f"{_WIDE_ROWS} values=rising dim=last", "jagged.softmax", full=_jagged("log_softmax sum")),
    # The default eps of `rms_norm` depends on the dtype, so the float64 run would have another.
    Row(FORWARD, FLOAT32, f"{_WIDE_ROWS} values=rising eps=0.5", "jagged.layer_norm", full="jagged.rms_norm"),
    Row(FORWARD, FLOAT32, "lengths=1050001_3 width=2 values=equal mode=sum", "jagged.embedding_bag"),
)

_BOTH_WAYS = "values=squares-overflow|squares-underflow"
NARROWER = HALVES + FLOAT32  # the true value of a float64 norm would overflow too
_OUT_OF_RANGE = (
    Row(FORWARD, (*NARROWER, "complex64"), f"{_BOTH_WAYS} ord=1|2|3|inf", "foreach.norm"),
    Row(FORWARD, NARROWER, f"{_BOTH_WAYS} result=wider", _NORMS),
    Row(BACKWARD, FLOAT16, f"{_BOTH_WAYS} ord=2|3", "foreach.norm"),
    Row(FORWARD, (*NARROWER, "complex64"), f"{_BOTH_WAYS} foreach=True|False", _CLIPPING),
    # The norm itself is out of range, or the factor is. The clipped gradients are not.
    Row(FORWARD, NARROWER, "values=norm-overflows norm_type=2.0|1.0|inf foreach=True|False", "train.clip_grad_norm"),
    Row(FORWARD, FLOAT16, "sizes=1 values=norm-overflows max_norm=0.001", "train.clip_grad_norm"),
    Row(FORWARD, NARROWER, "values=squares-overflow eps=0.5 over=last|ragged", _jagged("layer_norm rms_norm")),
)

# 65,600 is past both a 16-bit index and the blocks that a CUDA grid has in its second and third dims.
_MANY_SEQUENCES = "lengths=65600of1_2_3"
_MANY_TENSORS = "sizes=65600of1_2_3"
_SLIM = "shape=narrow heads=1 features=8 width=2"
_ATTENTION = "jagged.scaled_dot_product_attention"
_ONE_OF_EACH_KERNEL = _jagged(
    "sin add sum mean amax max argmax softmax log_softmax layer_norm rms_norm cat stack chunk select transpose where "
    "clone contiguous masked_select linear matmul bmm embedding embedding_bag to_padded_tensor "
    "jagged_to_padded_dense padded_dense_to_jagged nested_from_padded pad_sequence nested_tensor as_nested_tensor "
    "nested_tensor_from_jagged unbind"
)
_PAST_16_BITS = (
    Row(
        FORWARD,
        LEAD,
        _MANY_SEQUENCES,
        _jagged("sum softmax to_padded_tensor"),
        full=f"{_ONE_OF_EACH_KERNEL} {_ATTENTION} varlen.attention",
        preferred=_SLIM,
        fits_any_op=True,
    ),
    Row(FORWARD, FLOAT16, f"{_MANY_SEQUENCES} features=8", "jagged.padded_dense_to_jagged"),
    Row(FORWARD, LEAD, f"{_MANY_SEQUENCES} other=per-batch", "jagged.add", preferred=_SLIM),
    Row(FORWARD, LEAD, f"{_MANY_SEQUENCES} form=BjK@BKN", "jagged.matmul"),
    Row(BACKWARD, LEAD, _MANY_SEQUENCES, full="jagged.embedding", preferred=_SLIM),
    Row(FORWARD, LEAD, _MANY_TENSORS, "foreach.floor foreach.norm", full="foreach.max foreach.add", fits_any_op=True),
    Row(INPLACE, LEAD, f"{_MANY_TENSORS} family=ScalarList", full="foreach.mul"),
    Row(BOTH, LEAD, "lengths=3_65600_2", _ONE_OF_EACH_KERNEL, preferred=f"{_SLIM} cotangent=positive"),
    Row(INPLACE, LEAD, "lengths=3_65600_2", _jagged("add copy fill"), preferred=_SLIM),
    Row(BOTH, LEAD, "lengths=1_2 shape=65600-wide", _ONE_OF_EACH_KERNEL),
    Row(FORWARD, LEAD, "lengths=1_2 shape=65600-wide dim=last", _jagged("sum argmax max softmax log_softmax")),
    Row(FORWARD, LEAD, "lengths=1_2 features=65600", _jagged("jagged_to_padded_dense padded_dense_to_jagged")),
    Row(BOTH, LEAD, "lengths=1_2 width=65600", _jagged("embedding embedding_bag")),
    Row(FORWARD, LEAD, f"{_MANY_SEQUENCES} heads=1", _ATTENTION, on_accelerator=True),
    *(Row(FORWARD, dtypes, "lengths=1_2 heads=65600", _ATTENTION) for dtypes in (LEAD, FLOAT32)),
)

# A float16 sum of ones stalls at 2,048. These are enough rows for that in each row of an embedding's table, and few
# enough for the sum of all elements to stay in range.
_ONES = "lengths=9000_3_21000 cotangent=ones"
_LONG_SUMS = (
    *(
        Row(BACKWARD, HALVES, f"{_ONES} {picks}", _jagged(ops), preferred="shape=narrow width=2")
        for picks, ops in (
            ("other=zero-dim|trailing|per-batch", "add mul"),
            ("other=zero-dim|trailing", "where"),
            ("bias=present", "linear"),
            ("form=BjK@KN|BjK@BKN", "matmul"),
            ("shape=3d weight=True bias=True", "layer_norm"),
            ("shape=3d weight=True eps=0.5", "rms_norm"),
            ("shape=2d", "embedding"),
            ("mode=sum|mean", "embedding_bag"),
        )
    ),
    Row(BACKWARD, HALVES, "sizes=9000x2_21000x1 cotangent=ones other=zero-dim|broadcast", "foreach.add foreach.mul"),
    # Each tensor adds its share to the gradient of the one factor.
    Row(BACKWARD, BFLOAT16, "sizes=600of1 cotangent=ones family=Tensor", "foreach.add"),
)

_RACING = "condition=racing-threads"
_COLLISIONS = (
    Row(
        CONDITIONS,
        LEAD,
        f"{_RACING} lengths=batch-1 positions=colliding accumulate=True depth=rows|elements variant=functional|inplace",
        "jagged.index_put",
    ),
    *(
        Row(CONDITIONS, LEAD, f"{_RACING} grad=all lengths=9000_3_27000 indices=int64|large-table {picks}", op)
        for picks, op in (
            ("scale_grad_by_freq=None|True", "jagged.embedding"),
            ("mode=sum|mean|max|weighted", "jagged.embedding_bag"),
        )
    ),
    # Every row adds to the gradient of a broadcast operand, a weight or a bias.
    *(
        Row(CONDITIONS, LEAD, f"{_RACING} grad=all lengths=9000_3_27000 {picks}", _jagged(ops))
        for picks, ops in (
            ("other=trailing|per-batch", "mul"),
            ("bias=present", "linear"),
            ("weight=True", "layer_norm rms_norm"),
        )
    ),
)

ROWS = (*_MILLIONS, *_OUT_OF_RANGE, *_PAST_16_BITS, *_LONG_SUMS, *_COLLISIONS)


def gets(op: str, word: str) -> bool:
    """Whether any level gives the op with this name a sample that has `word` among its picks."""
    return any(word in row.picks and row.names(op, at_full=True) for row in ROWS)
