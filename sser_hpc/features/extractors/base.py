"""The interface of a feature extractor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from sser_hpc.spec.section import Section

if TYPE_CHECKING:
    import numpy as np

    from sser_hpc.graphs.array import GraphArray
    from sser_hpc.spec.features import FeaturesConfig


@dataclass(frozen=True, kw_only=True)
class FeatureExtractor:
    """The definition of a feature set: a function from waveforms to named arrays, and their properties.

    Attributes:
        extract: Takes trimmed 16 kHz waveforms with peak 1, the `features` section and a device name. Returns, for
            each waveform, arrays of shape (row_count, ...) by name.
        config: The type of `features.options`, which `features.extractor_config` gives validated.
        options: Its keys in `features`. No other extractor's cache key covers them.
        frames_array: The array with a row for each frame, or None if there is none.
        vector_array: The (1, width) array that represents a clip. Default: the frames' mean and standard deviation.
        stores_deviations: Whether the second half of `vector_array` holds standard deviations over time.
        has_same_units: Whether all columns share a unit, so that scaling may bound each by the others.
        is_spectral: Whether the columns of its frames are frequency bands.
        has_fedemonet_arrays: Whether it gives FedEmoNet's `spectral`, `handcrafted` and `phase` arrays.
        uses_device: Whether `extract` gets batches, and a GPU if there is one. Otherwise it gets one clip, on a thread.
        runs_plugin: Whether it runs the class that `features.plugin` names.
        has_layer_states: Whether it can store the input of the layers that fine-tuning trains.
        frame_options: For each subsection of `features`, the values that make it store `frames_array`.
        pin_model: For a pretrained model: takes `features` and whether to download, and fills in the exact revision.
        build_graph: Takes one trimmed waveform as a `GraphArray` and `features`, and returns the arrays of `extract`.
            Without it, an exported model starts from those arrays.
    """

    extract: Callable[[Sequence["np.ndarray"], "FeaturesConfig", str], list[dict[str, "np.ndarray"]]]
    config: type[Section] | None = None
    options: tuple[str, ...] = ()
    frames_array: str | None = "frames"
    vector_array: str | None = None
    stores_deviations: bool = False
    has_same_units: bool = True
    is_spectral: bool = False
    has_fedemonet_arrays: bool = False
    uses_device: bool = False
    runs_plugin: bool = False
    has_layer_states: bool = False
    frame_options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    pin_model: Callable[["FeaturesConfig", bool], "FeaturesConfig"] | None = None
    build_graph: Callable[["GraphArray", "FeaturesConfig"], dict[str, "GraphArray"]] | None = None

    def __post_init__(self) -> None:
        if self.frames_array is None and self.vector_array is None:
            raise ValueError("a FeatureExtractor needs a frames_array or a vector_array, and both are None.")

    @property
    def is_pretrained(self) -> bool:
        return self.pin_model is not None

    @property
    def has_deviations(self) -> bool:
        """Whether the second half of a clip's vector holds standard deviations over time."""
        return self.vector_array is None or self.stores_deviations
