"""The speech part of RAVDESS."""

import re

from sser_hpc.corpora.readers.base import Download
from sser_hpc.corpora.readers.layout import Layout, Take, create_layout_reader
from sser_hpc.reasons import ExclusionCode, ExclusionReason

_CLASSES = ["neutral", "calm", "happiness", "sadness", "anger", "fear", "disgust", "surprise"]


def _parse_path(path: str) -> Take | ExclusionReason | None:
    match = re.search(r"(?:^|/)(\d\d-\d\d)-0([1-8])-(0[12])-(\d\d)-(\d\d)-(\d\d)$", path)
    if not match:
        return None
    kind, emotion, intensity, sentence, repetition, actor = match.groups()
    if kind != "03-01":
        return ExclusionReason(
            ExclusionCode.UNUSED_RECORDING_TYPE,
            "a song or video take: only speech audio (03-01) is used",
        )
    metadata = {
        "sex": "male" if int(actor) % 2 else "female",
        "intensity": "normal" if intensity == "01" else "strong",
        "sentence": sentence,
    }
    return Take(actor, _CLASSES[int(emotion) - 1], intensity + sentence + repetition, metadata)


READER = create_layout_reader(
    Layout(_parse_path, sorted(_CLASSES), "Actor_01/03-01-05-02-01-01-01.wav", ("ravdess", "audiospeechactors0124")),
    download=Download(
        "https://zenodo.org/records/1188976/files/Audio_Speech_Actors_01-24.zip",
        "sha256:5d208e01632cc3e5242106fa2af3273e6dc5239fb8143131979ac74c4aa40657",
        "RAVDESS is under CC BY-NC-SA 4.0: no commercial use. Cite Livingstone and Russo, PLoS ONE 13(5), 2018.",
    ),
)
