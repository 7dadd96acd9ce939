"""Reason codes for records that were stored with only a message. No other module inspects a message's text."""

import re
from enum import StrEnum
from typing import TypeVar

from sser_hpc.reasons import ExclusionCode, FailureCode, WarningCode

Code = TypeVar("Code", bound=StrEnum)

# Each pattern is matched at the start of a message, and the first match wins.
_PATTERNS: dict[type[StrEnum], dict[str, StrEnum]] = {
    ExclusionCode: {
        "unreadable|a Git LFS pointer": ExclusionCode.UNREADABLE,
        "cut off": ExclusionCode.TRUNCATED,
        "longer than": ExclusionCode.TOO_LONG,
        "shorter than": ExclusionCode.TOO_SHORT,
        ".* is not a class of th": ExclusionCode.NOT_A_CLASS,
        "silent": ExclusionCode.SILENT,
        "its samples are not all finite": ExclusionCode.NOT_FINITE,
        "`start` or `end`|its timestamps jump": ExclusionCode.INVALID_SPAN,
        "`channel` is": ExclusionCode.INVALID_CHANNEL,
        "its path is not like": ExclusionCode.UNRECOGNIZED_PATH,
        "a song or video take|an uncut recording": ExclusionCode.UNUSED_RECORDING_TYPE,
        "`.*` is not an emotion": ExclusionCode.UNKNOWN_LABEL,
        "another copy of": ExclusionCode.DUPLICATE_FILE,
        "the same audio as": ExclusionCode.DUPLICATE_AUDIO,
        "the same audio is listed under": ExclusionCode.CONFLICTING_LABELS,
        "the same audio is in the target": ExclusionCode.AUDIO_IN_TARGET,
        "it has no label": ExclusionCode.UNLABELLED,
        ".*could be anyone": ExclusionCode.UNKNOWN_SPEAKER,
        "the model has heard its speaker": ExclusionCode.SEEN_SPEAKER,
        ".*outside the manifest's test split": ExclusionCode.OUTSIDE_TEST_SPLIT,
        "beyond data.train_fraction": ExclusionCode.BEYOND_TRAIN_FRACTION,
        "withheld for the audit": ExclusionCode.AUDIT_WITHHELD,
        "a canary of the audit": ExclusionCode.AUDIT_CANARY,
    },
    FailureCode: {
        "diverged": FailureCode.DIVERGED,
        "privacy.noise_multiplier": FailureCode.INVALID_SETTINGS,
    },
    WarningCode: {
        "collapsed": WarningCode.COLLAPSED,
        "drifted": WarningCode.DRIFTED,
        "it trained on CPUs": WarningCode.CPU_FALLBACK,
        "trained eagerly": WarningCode.EAGER_FALLBACK,
        "δ": WarningCode.LARGE_DELTA,
        "both .* have speaker numbers": WarningCode.SHARED_SPEAKER_IDS,
        ".* is no class of this task": WarningCode.EXCLUDED_LABEL,
        "the target .* is synthetic": WarningCode.SYNTHETIC_TARGET,
    },
}


def infer_reason_code(code_type: type[Code], text: str) -> Code:
    """Return the member of `code_type` for the stored message `text`, or its OTHER if the message is unknown."""
    codes = (code for pattern, code in _PATTERNS[code_type].items() if re.match(pattern, text))
    return code_type(next(codes, "other"))
