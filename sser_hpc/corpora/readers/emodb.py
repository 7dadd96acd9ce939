"""The Berlin Database of Emotional Speech."""

import re

from sser_hpc.corpora.readers.base import Download
from sser_hpc.corpora.readers.layout import Layout, Take, create_layout_reader

_LABELS = dict(w="anger", l="boredom", e="disgust", a="fear", f="happiness", t="sadness", n="neutral")  # noqa: C408


def _parse_path(path: str) -> Take | None:
    if match := re.search(r"(?:^|/)(\d\d)([ab]\d\d)([wleaftn])([a-z])$", path):
        return Take(match[1], _LABELS[match[3]], match[2] + match[4], {"sentence": match[2]})
    return None


READER = create_layout_reader(
    Layout(_parse_path, sorted(_LABELS.values()), "wav/03a01Fa.wav", ("emodb", "berlinemodb")),
    download=Download(
        "https://zenodo.org/records/7447302/files/emodb.zip",
        "md5:9d21362dbc5676ef3ab4745d83ced0db",
        "EmoDB is under CC0 1.0, as audEERING's edition states. Cite Burkhardt et al., Interspeech 2005.",
    ),
)
