"""Phase-space reconstruction: the 3-D histogram of a Takens embedding (the paper's equation 2), at three time scales.

Our copy of the paper lacks the formula that relates the scales to the embedding. Splitting one waveform into windows of
three lengths would give nearly the same density three times, so here each scale has its own series and its own delay:

    scale    series                         delay    what it captures
    25 ms    the waveform                   τ        the shape of a glottal cycle
    250 ms   log energy over 2.5 ms         10 τ     pulses, onsets and decays within a syllable
    2.5 s    log energy over 25 ms          100 τ    the rhythm of syllables and pauses

Each series is standardised over windows as long as its scale, which removes slower variation.
"""

import numpy as np

from sser_hpc.features.fedemonet.series import compute_moving_mean
from sser_hpc.features.fedemonet_layout import PHASE_BINS

_HISTOGRAM_RADIUS = 2.5  # in standard deviations; points outside are clipped to the outermost bins
_BLOCK_LENGTH = 10  # samples for each point of the energy series
_SHORT_WINDOW_BLOCKS = 40  # blocks in 25 ms
_ENERGY_FLOOR = 1e-5  # a mean square 50 dB below full scale: pauses map to the centre instead of being amplified


def compute_phase_densities(wave: np.ndarray, delay: int) -> np.ndarray:
    """Return the (3, bins, bins, bins) densities of `wave`, one for each scale.

    Each sums to 1, and its axes are x(t), x(t + `delay`) and x(t + 2 `delay`).
    """
    if delay < 1:
        raise ValueError(f"`delay` must be at least one sample, not {delay}")
    blocks = wave[: len(wave) // _BLOCK_LENGTH * _BLOCK_LENGTH].reshape(-1, _BLOCK_LENGTH)
    energy = np.einsum("ij,ij->i", blocks, blocks) / _BLOCK_LENGTH
    short_energy = compute_moving_mean(energy, _SHORT_WINDOW_BLOCKS) + _ENERGY_FLOOR
    cycles = (blocks / np.sqrt(short_energy)[:, None]).ravel()
    syllables = _standardize_locally(
        np.log(compute_moving_mean(energy, _SHORT_WINDOW_BLOCKS // 10) + _ENERGY_FLOOR), 10 * _SHORT_WINDOW_BLOCKS
    )
    phrases = _standardize_locally(np.log(short_energy), 100 * _SHORT_WINDOW_BLOCKS)
    # A step of the last two series is a block, which already makes their delays ten times longer.
    return np.stack(
        [compute_density(cycles, delay), compute_density(syllables, delay), compute_density(phrases, 10 * delay)]
    )


def compute_density(series: np.ndarray, delay: int) -> np.ndarray:
    """Return the fraction of the standardised `series`' delay vectors, at `delay`, in each histogram cell."""
    bin_indices = (
        (series * (PHASE_BINS / 2 / _HISTOGRAM_RADIUS) + PHASE_BINS / 2).clip(0, PHASE_BINS - 1).astype(np.int16)
    )
    if len(bin_indices) <= 2 * delay:  # too short for one vector: repeat it
        bin_indices = np.resize(bin_indices, len(bin_indices) + 2 * delay)
    flat_indices = (bin_indices[: -2 * delay] * PHASE_BINS + bin_indices[delay:-delay]) * PHASE_BINS + bin_indices[
        2 * delay :
    ]
    counts = np.bincount(flat_indices, minlength=PHASE_BINS**3).astype(np.float32)
    return (counts / len(flat_indices)).reshape((PHASE_BINS,) * 3)


def _standardize_locally(log_energy: np.ndarray, width: int) -> np.ndarray:
    centered = log_energy - compute_moving_mean(log_energy, width)
    # The constant, about 0.4 dB, keeps a steady sound's ripple from spreading over the histogram.
    return centered / np.sqrt(compute_moving_mean(np.square(centered), width) + 0.01)
