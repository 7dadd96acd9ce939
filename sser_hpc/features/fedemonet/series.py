"""Small operations on time series that would otherwise need scipy.signal, which is slow to import."""

import numpy as np


def compute_moving_mean(values: np.ndarray, width: int) -> np.ndarray:
    """Return the centred mean of `values` over windows of `width`, which are truncated at the ends."""
    length = len(values)
    half_width = width // 2
    # float64, because a running sum over ten minutes of audio would lose a quiet window to rounding in float32.
    totals = np.zeros(length + width)
    np.cumsum(values, out=totals[half_width + 1 : half_width + 1 + length])
    totals[half_width + 1 + length :] = totals[half_width + length]
    starts = np.arange(-half_width, length - half_width)
    counts = np.minimum(starts + width, length) - np.maximum(starts, 0)
    return ((totals[width:] - totals[:length]) / counts).astype(np.float32)


def find_true_runs(flags: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the start indices and the exclusive end indices of the runs of true values in `flags`."""
    padded = np.concatenate(([False], flags, [False]))
    changes = np.flatnonzero(padded[1:] != padded[:-1])
    return changes[::2], changes[1::2]
