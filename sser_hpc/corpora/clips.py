"""The rows of a corpus."""

import re
import unicodedata
from dataclasses import dataclass, field, replace
from functools import cache

from sser_hpc.reasons import ExclusionCode, ExclusionReason
from sser_hpc.spec.labels import normalize_text
from sser_hpc.workspace.migration import infer_reason_code

MISSING_VALUE_MARKERS = {"", "na", "n/a", "#n/a", "nan", "<na>", "null", "-", "?"}
# Compared without case, accents, spaces and punctuation.
_UNKNOWN_SPEAKER = re.compile(
    r"(speaker|spk)?"
    r"(unknown|unk|unidentified|unspecified|undefined|unassigned|unnamed|anonymous|anon|missing|none|null|nil|nan|na"
    r"|notavailable|notapplicable|notknown|noname|nospeaker|tbd|various|multiple|mixed"
    r"|unbekannt|inconnue?|desconocid[oa]|desconhecid[oa]|sconosciut[oa]|onbekend|nieznan[ya]|неизвестно|未知|不明)"
    r"(speaker|spk)?"
)
_PLACEHOLDER = re.compile(r"[\s?_.*/\u2010-\u2015\ufffd-]*|-1(\.0)?|#(value!|ref!|name\?|div/0!)")


@dataclass(frozen=True, slots=True)
class Clip:
    """One labelled recording, or a segment or channel of one."""

    corpus: str
    path: str
    speaker: str
    label: str  # the class, or the listeners' majority; empty on a tie, if unlabelled, or if hidden from a run
    start: float | None = None
    end: float | None = None
    split: str = ""
    metadata: dict[str, str] = field(default_factory=dict)
    digest: str = ""  # of the file's bytes, the span and the channel
    size: int = 0  # bytes, for balancing shards
    changed: int = 0  # the file's ctime in nanoseconds when it was hashed
    channel: int | None = None  # index from 0; None mixes all channels
    line: int = 0  # in the manifest, from 1; 0 without one
    votes: dict[str, float] = field(default_factory=dict)  # a positive count by class
    values: dict[str, float] = field(default_factory=dict)  # a number by dimension
    test_set: str = ""  # such as `Test1`, where the `test` split has parts that are scored apart

    @property
    def is_labelled(self) -> bool:
        return bool(self.label or self.votes or self.values)

    @property
    def score_name(self) -> str:
        """The name of the clips that are scored together with this one: its corpus, and any test set."""
        return f"{self.corpus}/{self.test_set}" if self.test_set else self.corpus

    def remove_labels(self) -> "Clip":
        """Return this clip without its label, votes and values."""
        return replace(self, label="", votes={}, values={})

    @property
    def location(self) -> str:
        """The manifest line or the path of this clip, for messages."""
        return f"`{self.corpus}`, line {self.line}" if self.line else self.path


@dataclass(frozen=True, slots=True)
class ExcludedClip:
    """A clip that is not used, with the reason."""

    corpus: str
    path: str
    reason: str
    code: ExclusionCode = ExclusionCode.OTHER
    start: float | None = None
    end: float | None = None
    channel: int | None = None

    def __post_init__(self) -> None:
        if self.code is ExclusionCode.OTHER:  # an inputs.json or shard of format 1 stores only the text
            object.__setattr__(self, "code", infer_reason_code(ExclusionCode, self.reason))

    @classmethod
    def from_clip(cls, clip: Clip, reason: ExclusionReason | str) -> "ExcludedClip":
        """Exclude `clip` for `reason`, which is a string only if it was stored without a code."""
        text, code = (reason, ExclusionCode.OTHER) if isinstance(reason, str) else (reason.text, reason.code)
        return cls(clip.corpus, clip.path, text, code, clip.start, clip.end, clip.channel)


@dataclass(frozen=True)
class Corpus:
    """A named table of clips."""

    name: str
    clips: list[Clip]
    classes: list[str]  # a layout's are the published ones; empty where some clips have no label
    left_out: list[ExcludedClip] = field(default_factory=list)
    origin: str = "layout"  # or "manifest" or "synthetic"
    manifest: str | None = None  # the absolute path of its table or directory, if the spec gives a path
    warnings: list[str] = field(default_factory=list)  # about merged or similar spellings
    has_majority_labels: bool = False  # whether labels are computed from votes, and not published beside them
    has_inferred_votes: bool = False  # whether repeated rows were counted as votes without an annotator column
    has_official_split: bool = False  # whether its publisher assigned the splits, which may then share speakers
    fold_columns: list[str] = field(default_factory=list)  # the metadata with a clip's split in each official fold
    reader: str = ""  # the name of the reader that listed it
    header: list[str] = field(default_factory=list)  # the columns of its table, if data.columns applies to it


def normalize_name(name: str) -> str:
    """Normalise the case and number format of `name`, which spreadsheets rewrite: `03`, `3` and `3.0` are equal."""
    text = normalize_text(name)
    number_match = re.fullmatch(r"0*(\d+)(\.0+)?", text)
    return number_match[1] if number_match else text


def _normalize_separators(name: str) -> str:
    return re.sub(r"(?<=\w)[ _-]+(?=\w)", " ", name).rstrip(".")


@cache
def get_identity_key(name: str) -> str:
    """Return a key of `name` that also ignores accents and separators: `Anna Müller` equals `anna_muller.`."""
    return _normalize_separators(re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", normalize_name(name))))


def normalize_label(label: str) -> str:
    """Normalise `label` as `get_identity_key` does, but keep accents, which distinguish `má` from `mà`."""
    return _normalize_separators(normalize_name(label)) or label


@cache
def is_unknown_speaker(speaker: str) -> bool:
    """Return whether `speaker` marks a missing value. Na and Nan are names."""
    if speaker in ("Na", "Nan"):
        return False
    letters = re.sub(r"[\W_]", "", get_identity_key(speaker))
    return bool(_PLACEHOLDER.fullmatch(normalize_text(speaker)) or _UNKNOWN_SPEAKER.fullmatch(letters))
