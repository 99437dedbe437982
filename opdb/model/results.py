"""What is run, how, and what came of it. Everything here is plain, picklable data."""

from dataclasses import dataclass, field

from opdb.model.findings import Finding

CHECKS = ("forward", "inplace", "backward", "errors", "meta", "compile", "path", "conditions", "fuzz")
VERDICTS = ("passed", "known", "unsupported", "failed")
DEFAULT_SEED = 0


@dataclass(frozen=True)
class Case:
    """Op x check x device x dtype."""

    op: str
    check: str
    device: str = "cpu"
    dtype: str = "float32"

    @property
    def id(self) -> str:
        return f"njt::{self.op}::{self.check}[{self.device}-{self.dtype}]"

    @property
    def namespace(self) -> str:
        return self.op.partition(".")[0]


@dataclass(frozen=True)
class Settings:
    """What a run's cases have in common."""

    level: str = "default"
    seed: int = DEFAULT_SEED
    fuzz: int | None = None  # Hypothesis examples per case; None leaves it to the level
    backend: str | None = None
    samples: tuple[str, ...] = ()  # globs over sample names; a whole name also builds a sample that no level lists
    debug: bool = False  # raise at the first new finding, from the frames that hold its tensors
    tags: tuple[str, ...] = ()  # those that a sample needs; "a|b" is either
    drafting: bool = False  # a fuzz case lists every sample that fails, and not only the smallest, for a draft to name

    @property
    def selects_samples(self) -> bool:
        return bool(self.samples or self.tags)


@dataclass
class CaseResult:
    """The verdicts on all samples of a case."""

    case: Case
    samples: dict[str, int] = field(default_factory=lambda: dict.fromkeys(VERDICTS, 0))
    findings: list[Finding] = field(default_factory=list)  # known ones too, but no refusal that is `unsupported`
    stale: list[str] = field(default_factory=list)  # strict entries that select samples here, none of which fail
    fixed: list[str] = field(default_factory=list)  # the same on a torch or device that the entry doesn't list
    routes: dict[str, int] = field(default_factory=dict)  # samples seen on the "fast" and the "slow" route
    skipped: str | None = None
    seconds: float = 0.0
    compared: int = 0  # samples whose results were held to an independent answer
    left_out: dict[str, int] = field(default_factory=dict)  # samples that a user's kernel doesn't take, by restriction
    emulated_devices: int = 0  # how many devices the emulator had, if the case ran on it
    unemulated: dict[str, int] = field(default_factory=dict)  # samples that the emulator can't ask, by reason

    @property
    def new_findings(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.known is None]

    @property
    def outcome(self) -> str:
        if self.skipped is not None:
            return "skipped"
        if self.new_findings or self.stale:
            return "failed"
        return "xfailed" if self.findings else "passed"
