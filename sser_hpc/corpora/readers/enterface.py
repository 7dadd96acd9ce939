"""The eNTERFACE'05 audio-visual emotion database."""

import re

from sser_hpc.corpora.readers.layout import Layout, Take, create_layout_reader
from sser_hpc.reasons import ExclusionCode, ExclusionReason
from sser_hpc.spec.labels import canonicalize_label

_CLASSES = ["anger", "disgust", "fear", "happiness", "sadness", "surprise"]


def _parse_path(path: str) -> Take | ExclusionReason | None:
    # The file names have typos, so only the directories are trusted.
    match = re.search(r"(?:^|/)subject[ _-]?(\d+)/([a-z]+)/(?:sentence[ _-]?(\d+)/)?([^/]+)$", path)
    if not match:
        return None
    if not match[3]:
        return ExclusionReason(
            ExclusionCode.UNUSED_RECORDING_TYPE,
            "an uncut recording of several sentences",
        )
    return Take(match[1], canonicalize_label(match[2]), f"{match[3]}/{match[4]}", {"sentence": match[3]})


READER = create_layout_reader(
    Layout(
        _parse_path,
        _CLASSES,
        "subject 1/anger/sentence 1/s1_an_1.avi",
        ("enterface", "enterface05", "enterfacedatabase"),
    ),
    download_instructions="Ask the publishers of the eNTERFACE'05 audio-visual emotion database for it.",
)
