"""What is run, how, and what came of it. Everything here is plain, picklable data."""

from dataclasses import dataclass, field

from opdb.model.findings import Finding

CHECKS = ("forward", "inplace", "backward", "errors", "meta", "compile", "path", "conditions", "sharded", "fuzz")
VERDICTS = ("passed", "known", "unsupported", "failed")
DEFAULT_SEED = 0


@dataclass(frozen=True)
class Case:
    """One check of one op, on one device and in one dtype. It runs many samples, and is one test in pytest.

    Attributes:
        op: The op's name.
        check: The check's name, such as "forward" or "backward".
        device: The device's name.
        dtype: The dtype's name, without "torch.".

    Example:
        >>> opdb.Case("foreach.neg", "forward").id
        'njt::foreach.neg::forward[cpu-float32]'
    """

    op: str
    check: str
    device: str = "cpu"
    dtype: str = "float32"

    @property
    def id(self) -> str:
        """The case's pytest id, which selects it on the command line."""
        return f"njt::{self.op}::{self.check}[{self.device}-{self.dtype}]"

    @property
    def namespace(self) -> str:
        """The part of the op's name before the first dot, such as "foreach"."""
        return self.op.partition(".")[0]


@dataclass(frozen=True)
class Settings:
    """The options that all cases of a run share. `opdb.scripts` needs them to repeat a finding.

    Attributes:
        level: "quick", "default" or "full". A higher level has more samples and dtypes.
        seed: The seed of the values in the samples' tensors.
        fuzz: How many examples Hypothesis draws in each "fuzz" case. None leaves that to the level.
        backend: The backend whose kernels run in place of PyTorch's, if any.
        samples: Run only the samples that match one of these globs. A whole name works even if no level lists it.
        debug: Raise at the first new finding, from the frames that hold its tensors, as `--pdb` needs.
        tags: Run only the samples that have all of these tags. "a|b" stands for either.
        drafting: Have a "fuzz" case report every sample that fails, and not only the smallest, so that a draft of a
            known issue can name them.

    Example:
        >>> settings = opdb.Settings(level="quick", backend="mine")
    """

    level: str = "default"
    seed: int = DEFAULT_SEED
    fuzz: int | None = None
    backend: str | None = None
    samples: tuple[str, ...] = ()
    debug: bool = False
    tags: tuple[str, ...] = ()
    drafting: bool = False

    @property
    def selects_samples(self) -> bool:
        """Whether `samples` or `tags` narrows the run to some of the samples."""
        return bool(self.samples or self.tags)


@dataclass
class CaseResult:
    """What came of running all samples of one case. `opdb.run` returns these.

    Attributes:
        case: The op, check, device and dtype that were run.
        samples: How many samples were "passed", "known", "unsupported" and "failed".
        findings: Everything that was wrong, known bugs too. A refusal that counts as unsupported is not listed.
        stale: The strict known issues that select samples of this case, though none of those samples failed.
        fixed: The same, on a torch release or a device that the known issue doesn't list. These don't fail the case.
        routes: How many samples were seen to take PyTorch's "fast" route, and how many its "slow" one.
        skipped: The reason why the case was skipped, or None.
        seconds: How long the case took.
        compared: How many samples had their results compared with an independent answer.
        left_out: How many samples your kernel didn't get, by the restriction that ruled them out.
        emulated_devices: How many devices the CUDA emulator had, if the case ran on it.
        unemulated: How many samples the emulator couldn't run, by reason.

    Example:
        >>> [result] = opdb.run("foreach.neg", "forward", devices="cpu", dtypes="float32", level="quick")
        >>> result.outcome, result.new_findings
        ('passed', [])
    """

    case: Case
    samples: dict[str, int] = field(default_factory=lambda: dict.fromkeys(VERDICTS, 0))
    findings: list[Finding] = field(default_factory=list)
    stale: list[str] = field(default_factory=list)
    fixed: list[str] = field(default_factory=list)
    routes: dict[str, int] = field(default_factory=dict)
    skipped: str | None = None
    seconds: float = 0.0
    compared: int = 0
    left_out: dict[str, int] = field(default_factory=dict)
    emulated_devices: int = 0
    unemulated: dict[str, int] = field(default_factory=dict)

    @property
    def new_findings(self) -> list[Finding]:
        """The findings that no known issue explains."""
        return [finding for finding in self.findings if finding.known is None]

    @property
    def outcome(self) -> str:
        """One of "passed", "failed", "skipped" and "xfailed". The last means that every finding is a known bug."""
        if self.skipped is not None:
            return "skipped"
        if self.new_findings or self.stale:
            return "failed"
        return "xfailed" if self.findings else "passed"
