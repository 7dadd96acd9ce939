"""CREMA-D."""

import re

from sser_hpc.corpora.readers.layout import Layout, Take, create_layout_reader
from sser_hpc.spec.labels import canonicalize_label

_CLASSES = ["anger", "disgust", "fear", "happiness", "neutral", "sadness"]


def _parse_path(path: str) -> Take | None:
    if match := re.search(r"(?:^|/)(\d{4})_([a-z]{3})_([a-z]{3})_(lo|md|hi|xx?)$", path):
        intensity = match[4].ljust(2, "x").upper()
        metadata = {"sentence": match[2].upper(), "intensity": intensity}
        return Take(match[1], canonicalize_label(match[3]), match[2] + intensity, metadata)
    return None


READER = create_layout_reader(
    Layout(_parse_path, _CLASSES, "AudioWAV/1001_DFA_ANG_XX.wav", ("cremad", "crema", "cremadmaster")),
    download_instructions="Fill in its authors' form at https://github.com/CheyneyComputerScience/CREMA-D, and clone "
    "that repository with Git LFS installed. It is under ODbL 1.0 and DbCL 1.0.",
)
