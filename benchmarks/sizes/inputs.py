"""The generated inputs of one size. Each is written at first use."""

import csv
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import soundfile
import soxr
from scipy.io import wavfile

from benchmarks import large_corpus
from sser_hpc.corpora.speech_synthesis import PROSODY, SAMPLE_RATE, synthesize_utterance
from sser_hpc.corpora.synthetic import CLASSES, DOMAINS

_TABLE_ROW_COUNT = 2000
_RECORDING_SECONDS = 60
_STUDIO_RATE = 48_000
Record = dict[str, object]


def _write_table(path: Path, records: Iterable[Record], delimiter: str = ",") -> Path:
    rows = list(records)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        if path.suffix == ".jsonl":
            file.writelines(json.dumps(row, default=str) + "\n" for row in rows)
        else:
            writer = csv.DictWriter(file, rows[0], delimiter=delimiter)
            writer.writeheader()
            writer.writerows(rows)
    return path


def _write_variant(path: Path, utterance: np.ndarray, rng: np.random.Generator) -> None:
    """Write `utterance` from a random start and with a random echo, which is cheaper than synthesizing another."""
    start, delay = rng.integers(1, 200, size=2)
    waveform = utterance[start:] + rng.uniform(-0.3, 0.3) * np.roll(utterance, delay)[start:]
    wavfile.write(path, SAMPLE_RATE, (waveform * 2**14).astype(np.int16))  # soundfile would call fsync


def _link_audio(record: Record, path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.hardlink_to(str(record["path"]))
    return path


@dataclass(frozen=True)
class Inputs:
    """Inputs under `directory` whose sizes are proportional to `scale`. `seed` determines the audio."""

    directory: Path
    scale: int
    seed: int

    def _synthesize_clips(self, name: str, domain: str, speaker_count: int, take_count: int) -> list[Record]:
        """Write clips of about 1.6 s. Speakers have sites, and clips have dimensions."""
        rng = np.random.default_rng([self.seed, self.scale, *name.encode()])
        (self.directory / name).mkdir(parents=True)
        records: list[Record] = []
        for index, voice in enumerate(rng.normal(size=(speaker_count, 2))):
            for label in CLASSES:
                utterance = synthesize_utterance(PROSODY[label], DOMAINS[domain], voice, rng)
                for take in range(take_count):
                    path = self.directory / name / f"{index}-{label}-{take}.wav"
                    _write_variant(path, utterance, rng)
                    arousal, valence = rng.normal((PROSODY[label].pitch, PROSODY[label].slope)).round(2)
                    record = {"path": path, "speaker": f"{name}{index}", "label": label, "site": f"site{index // 5}"}
                    records.append(record | {"arousal": arousal, "valence": valence})
        return records

    @cached_property
    def _source_records(self) -> list[Record]:
        return self._synthesize_clips("source", "synthetic-studio", 10 * self.scale, 4)

    @cached_property
    def _subset_records(self) -> list[Record]:
        return self._source_records[::4]

    @cached_property
    def source(self) -> Path:
        """For each unit of `scale`, 240 clips of 10 speakers at 2 sites. The target has the same size."""
        return _write_table(self.directory / "source.csv", self._source_records)

    @cached_property
    def target(self) -> Path:
        records = self._synthesize_clips("target", "synthetic-phone", 10 * self.scale, 4)
        return _write_table(self.directory / "target.csv", records)

    @cached_property
    def public(self) -> Path:
        """A corpus of one size at every scale."""
        return _write_table(self.directory / "public.csv", self._synthesize_clips("public", "synthetic-hall", 6, 2))

    @cached_property
    def fixed_target(self) -> Path:
        """A target of one size at every scale: 720 clips."""
        return _write_table(self.directory / "fixed.csv", self._synthesize_clips("fixed", "synthetic-room", 12, 10))

    @cached_property
    def subset(self) -> Path:
        """One clip for each of the source's speakers and classes."""
        return _write_table(self.directory / "subset.csv", self._subset_records)

    def _list_annotations(self, records: Sequence[Record]) -> list[Record]:
        rng = np.random.default_rng(self.seed)
        return [
            {"path": record["path"], "speaker": record["speaker"], "annotator": annotator, "label": label}
            for record in records
            for annotator, label in enumerate([record["label"]] * 3 + list(rng.choice(CLASSES, 2)))
        ]

    @cached_property
    def votes(self) -> Path:
        return _write_table(self.directory / "votes.csv", self._list_annotations(self._source_records))

    @cached_property
    def annotators(self) -> Path:
        return _write_table(self.directory / "annotators.csv", self._list_annotations(self._subset_records))

    @cached_property
    def stereo(self) -> Path:
        """The subset as 48 kHz stereo FLAC, with a delay between the channels."""
        (self.directory / "stereo").mkdir()
        records = []
        for index, record in enumerate(self._subset_records):
            waveform = soxr.resample(*soundfile.read(record["path"]), _STUDIO_RATE)
            path = self.directory / f"stereo/{index}.flac"
            soundfile.write(path, np.stack([0.9 * waveform, 0.7 * np.roll(waveform, 20)], axis=1), _STUDIO_RATE)
            records.append(record | {"path": path})
        return _write_table(self.directory / "stereo.csv", records)

    @cached_property
    def spans(self) -> Path:
        """The subset as spans of one MP3 file."""
        path = self.directory / "joined.mp3"
        records = []
        with soundfile.SoundFile(path, "w", SAMPLE_RATE, 1) as file:
            for record in self._subset_records:
                start = file.frames / SAMPLE_RATE
                file.write(soundfile.read(record["path"])[0])
                records.append(record | {"path": path, "start": start, "end": file.frames / SAMPLE_RATE})
        return _write_table(self.directory / "spans.csv", records)

    @cached_property
    def recording(self) -> Path:
        """Source clips with pauses of 1 s."""
        path = self.directory / "recording.wav"
        clips = [np.pad(soundfile.read(record["path"])[0], (0, SAMPLE_RATE)) for record in self._subset_records]
        soundfile.write(path, np.concatenate(clips)[: self.scale * _RECORDING_SECONDS * SAMPLE_RATE], SAMPLE_RATE)
        return path

    @cached_property
    def nemo(self) -> Path:
        records = []
        for index, record in enumerate(self._subset_records):
            name = _link_audio(record, self.directory / f"nemo/samples/{index}.wav").name
            text = {"raw_text": "Tak.", "normalized_text": "tak"}
            speaker = {"speaker_id": record["speaker"], "gender": "male", "age": 23}
            records.append({"file_id": name, "emotion": record["label"]} | text | speaker)
        return _write_table(self.directory / "nemo/data.tsv", records, "\t")

    @cached_property
    def audformat(self) -> Path:
        """A table of time deltas and labels, and another of speakers."""
        speakers = ({"file": record["path"], "speaker": record["speaker"]} for record in self._subset_records)
        _write_table(self.directory / "audformat/db.files.csv", speakers)
        span = {"start": "0 days", "end": "0 days 00:00:01.100000"}
        labels = ({"file": record["path"], **span, "emotion": record["label"]} for record in self._subset_records)
        return _write_table(self.directory / "audformat/db.emotion.csv", labels)

    @cached_property
    def audiofolder(self) -> Path:
        directory = self.directory / "audiofolder"
        records = [
            {"file_name": _link_audio(record, directory / f"train/{index}.wav").name, "label": record["label"]}
            for index, record in enumerate(self._subset_records)
        ]
        _write_table(directory / "train/metadata.jsonl", records)
        return directory

    @cached_property
    def class_directories(self) -> Path:
        for index, record in enumerate(self._subset_records):
            _link_audio(record, self.directory / f"classes/{record['label']}/{index}.wav")
        return self.directory / "classes"

    @cached_property
    def iemocap(self) -> Path:
        directory = self.directory / "IEMOCAP_full_release"
        for index, record in enumerate(self._subset_records):
            session = directory / f"Session{index // 30 % 5 + 1}"
            dialog = f"Ses0{session.name[-1]}F_impro{index // 30:02}"
            turn = f"{dialog}_{'FM'[index // 6 % 2]}{index % 30:03}"
            _link_audio(record, session / f"sentences/wav/{dialog}/{turn}.wav")
            (session / "dialog/EmoEvaluation").mkdir(parents=True, exist_ok=True)
            label = str(record["label"])
            with (session / f"dialog/EmoEvaluation/{dialog}.txt").open("a") as file:
                file.write(f"[4.1 - 5.7]\t{turn}\t{label[:3]}\t[2.5, 3.5, 3.0]\nC-E1:\t{label.title()};\t()\n\n")
        return directory

    @cached_property
    def meld(self) -> Path:
        """MELD's tree, with WAV data in its MP4 files."""
        directory = self.directory / "MELD.Raw"
        videos = {"train": "train_splits", "dev": "dev_splits_complete", "test": "output_repeated_splits_test"}
        for offset, (split, video_directory) in enumerate(videos.items()):
            records = []
            for index, record in enumerate(self._source_records[4 * offset :: 12]):
                _link_audio(record, directory / video_directory / f"dia{index}_utt0.mp4")
                ids = {"Dialogue_ID": index, "Utterance_ID": 0}
                records.append({"Speaker": record["speaker"], "Emotion": record["label"]} | ids)
            _write_table(directory / f"{split}_sent_emo.csv", records)
        return directory

    @cached_property
    def emobox(self) -> Path:
        root = self.directory / "EmoBox"
        records = [
            {"key": str(index), "wav": f"downloads/generated/{index}.wav", "emo": record["label"]}
            for index, record in enumerate(self._subset_records)
        ]
        for record, original in zip(records, self._subset_records, strict=True):
            _link_audio(original, root / record["wav"])
        for fold, split in itertools.product(range(5), ["train", "test"]):
            rows = (row for index, row in enumerate(records) if (index % 5 == fold) == (split == "test"))
            _write_table(root / f"data/generated/fold_{fold + 1}/generated_{split}_fold_{fold + 1}.jsonl", rows)
        (root / "data/generated/label_map.json").write_text(json.dumps({label: label for label in CLASSES}))
        return root / "data/generated"

    @cached_property
    def msp_podcast(self) -> Path:
        """MSP-Podcast's tree, whose audio files are too short to use."""
        large_corpus.write(self.directory / "msp", self.scale * _TABLE_ROW_COUNT)
        return self.directory / "msp"
