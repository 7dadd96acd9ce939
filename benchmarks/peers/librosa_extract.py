"""Audio files to HDF5 with librosa: python -m benchmarks.peers.librosa_extract logmel|fedemonet MANIFEST FILE"""

import csv
import sys
from pathlib import Path

import h5py
import librosa
import numpy as np

SAMPLE_RATE = 16_000


def load_waveform(path: str) -> np.ndarray:
    """Decode, resample, trim and normalise the file at `path`."""
    waveform = librosa.load(path, sr=SAMPLE_RATE)[0]
    waveform = librosa.effects.trim(waveform - waveform.mean(), top_db=35, frame_length=480, hop_length=160)[0]
    return waveform / np.abs(waveform).max()


def main(feature_set: str, manifest: str, output_path: str) -> None:
    """Write the `feature_set` of each clip of `manifest` to `output_path`."""
    filters = librosa.filters.mel(
        sr=SAMPLE_RATE, n_fft=512, n_mels=64
    )  # `melspectrogram` would rebuild them for each clip

    def extract_features(waveform: np.ndarray) -> dict[str, np.ndarray]:
        if feature_set == "fedemonet":
            from benchmarks.peers import librosa_fedemonet

            return librosa_fedemonet.extract_features(waveform)
        power = np.abs(librosa.stft(waveform, n_fft=512, hop_length=160, win_length=400)) ** 2
        return {"frames": librosa.power_to_db(filters @ power, amin=1e-6, top_db=None).T}

    with Path(manifest).open(newline="") as rows, h5py.File(output_path, "w") as file:
        for index, row in enumerate(csv.DictReader(rows)):
            for name, values in extract_features(load_waveform(row["path"])).items():
                file[f"{name}/{index}"] = values


if __name__ == "__main__":
    main(*sys.argv[1:])
