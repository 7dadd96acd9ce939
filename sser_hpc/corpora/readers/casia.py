"""The CASIA Chinese emotional speech corpus."""

import re

from sser_hpc.corpora.readers.layout import Layout, Take, create_layout_reader
from sser_hpc.spec.labels import canonicalize_label

_CLASSES = ["anger", "fear", "happiness", "neutral", "sadness", "surprise"]


def _parse_path(path: str) -> Take | None:
    if match := re.search(r"(?:^|/)(\d+)-([a-z]+)-([^/]+)$", path):
        return Take(match[3], canonicalize_label(match[2]), match[1])
    match = re.search(r"([^/]+)/([a-z]+)/(\d+)$", path)
    return Take(match[1], canonicalize_label(match[2]), match[3]) if match else None


READER = create_layout_reader(
    Layout(_parse_path, _CLASSES, "liuchanhg/angry/201.wav", ("casia",)),
    download_instructions="Its publisher sells it under licence.",
)
