"""Reason codes. Code branches on these, and the text beside each is only for display. Their values are stored."""

from dataclasses import dataclass
from enum import StrEnum, auto


class ExclusionCode(StrEnum):
    """The reason for excluding a clip from training or scoring."""

    # The audio.
    UNREADABLE = auto()
    TRUNCATED = auto()
    TOO_LONG = auto()
    TOO_SHORT = auto()
    SILENT = auto()
    NO_SPEECH = auto()  # only in prediction and `corpus check`
    NOT_FINITE = auto()
    INVALID_SPAN = auto()
    INVALID_CHANNEL = auto()
    # The corpus.
    UNRECOGNIZED_PATH = auto()
    UNUSED_RECORDING_TYPE = auto()
    UNKNOWN_LABEL = auto()
    DUPLICATE_FILE = auto()  # a second file for one utterance of a layout
    DUPLICATE_AUDIO = auto()
    CONFLICTING_LABELS = auto()
    # The task.
    UNLABELLED = auto()
    NOT_A_CLASS = auto()
    UNKNOWN_SPEAKER = auto()
    SEEN_SPEAKER = auto()
    AUDIO_IN_TARGET = auto()
    OUTSIDE_TEST_SPLIT = auto()
    RESERVED_TEST_SPEAKER = auto()
    BEYOND_TRAIN_FRACTION = auto()
    AUDIT_WITHHELD = auto()
    AUDIT_CANARY = auto()
    OTHER = auto()


class FailureCode(StrEnum):
    """The cause of a run's failure."""

    DIVERGED = auto()
    INVALID_SETTINGS = auto()  # the same settings would fail again
    UNFINISHED = auto()  # it has no output, and a relaunch resumes it
    OTHER = auto()


class WarningCode(StrEnum):
    """The category of a run's warning."""

    COLLAPSED = auto()
    DRIFTED = auto()
    PROBE_KEPT = auto()
    CPU_FALLBACK = auto()
    EAGER_FALLBACK = auto()
    LARGE_DELTA = auto()  # only in stored results: such a spec is now refused
    SHARED_SPEAKER_IDS = auto()
    SIMILAR_SPELLINGS = auto()
    EXCLUDED_LABEL = auto()
    UNTRAINED_CLASS = auto()
    DEFAULT_CLASSES = auto()
    SYNTHETIC_TARGET = auto()
    PUBLIC_CLIENT_SIZES = auto()
    OTHER = auto()


@dataclass(frozen=True, slots=True)
class ExclusionReason:
    """The code and display text of a clip's exclusion. `text` does not name the clip."""

    code: ExclusionCode
    text: str

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, slots=True)
class RunWarning:
    """A warning about a task or its run."""

    code: WarningCode
    text: str

    def __str__(self) -> str:
        return self.text
