"""The definition of a method, for the spec, the planner and the reports. Importing one loads no numerical library."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from sser_hpc.features.extractors.base import FeatureExtractor
from sser_hpc.files import hash_to_unit_interval
from sser_hpc.spec.section import Section

if TYPE_CHECKING:
    from sser_hpc.methods.interface import Predictor, TrainingGenerator
    from sser_hpc.spec.schema import Spec


@dataclass(frozen=True)
class FeatureCopies:
    """The number of altered copies of each training clip that a run reads."""

    degraded_count: int = 0  # with random reverberation, noise and equalisation
    augmented_count: int = 0  # with FedEmoNet's augmentation, which depends on the label
    degraded_fraction: float = 1.0  # of the clips that get degraded copies

    def is_degraded(self, digest: str) -> bool:
        """Return whether the clip with `digest` is within `degraded_fraction`."""
        return hash_to_unit_interval("degraded", digest) < self.degraded_fraction


@dataclass(frozen=True, kw_only=True)
class MethodDefinition:
    """One `method` of a spec. Each callable below, apart from the first three, takes the `Spec`.

    Attributes:
        train: A generator function of a `TrainingContext`; see `sser_hpc.methods.interface`.
        load: Creates a `Predictor` from model.json's content, the model's tensors and a device.
        accepts_features: Whether it can train on a `FeatureExtractor`.
        config: The type of `method_options`, which `spec.method_config` gives validated.
        sections: The spec's sections that hold its settings, the primary one first.
        partial_sections: For a section that it shares with another method, the only keys that it reads.
        default_features: The default `features.set`.
        feature_defaults: For each subsection of `features`, the defaults that it changes.
        label_types: The names of the label types that it trains on.
        prefers_frames: Whether extractors store frames for it by default.
        explainable_features: The feature sets on which `explain` supports it.
        plugins: The keys of `plugins` that it takes.
        trains: False for a method that stops after the features.
        uses_gpu: Whether its jobs request `resources.train.gpus`.
        adapts: Whether it trains on the target's unlabelled audio.
        requires_target: Whether a spec without `data.target` is an error.
        has_clients: Whether it divides the training clips among `federated.clients`, and takes a `privacy` section.
        is_deterministic: Whether, without privacy, every seed gives the same model.
        is_stackable: Whether its runs can train as one batched model.
        is_data_parallel: Whether `resources.train.tasks` tasks divide the batches of one run.
        supports_inversion: Whether `audit.inversion` can attack its network.
        releases_once: Whether a private client's messages are one Gaussian release, whatever `federated.rounds` is.
        describe_validation_use: Given the settings of its primary section instead of the `Spec`, states for the report
            how its final model depends on the validation speakers.
        progress_unit: What `Progress.step` counts.
        check_spec: Raises a `ValueError` for a spec that it cannot run.
        has_target_loss: Whether an option makes it train on the target's unlabelled audio, although `adapts` is false.
        needs_frames: Whether it reads windows of frames.
        needs_public_corpus: Whether it fits anything to `data.public`.
        get_scaling: Whether it standardises features per `corpus`, per `speaker`, or over the entire `source`.
        get_feature_copies: The copies of the training clips to extract.
    """

    train: Callable[..., "TrainingGenerator"]
    load: Callable[..., "Predictor"]
    accepts_features: Callable[[FeatureExtractor], bool] = lambda extractor: True
    config: type[Section] | None = None
    sections: tuple[str, ...] = ("method_options",)
    partial_sections: Mapping[str, frozenset[str]] = field(default_factory=dict)
    default_features: str = "encoder"
    feature_defaults: Mapping[str, Mapping[str, object]] = field(default_factory=dict)
    label_types: tuple[str, ...] = ("classification",)
    prefers_frames: bool = False
    explainable_features: tuple[str, ...] = ()
    plugins: tuple[str, ...] = ()
    trains: bool = True
    uses_gpu: bool = False
    adapts: bool = False
    requires_target: bool = False
    has_clients: bool = False
    is_deterministic: bool = False
    is_stackable: bool = False
    is_data_parallel: bool = False
    supports_inversion: bool = False
    releases_once: bool = False
    describe_validation_use: Callable[[Mapping[str, Any]], str] = lambda settings: ""
    progress_unit: Literal["step", "round"] = "step"
    check_spec: Callable[["Spec"], None] = lambda spec: None
    has_target_loss: Callable[["Spec"], bool] = lambda spec: False
    needs_frames: Callable[["Spec"], bool] = lambda spec: False
    needs_public_corpus: Callable[["Spec"], bool] = lambda spec: False
    get_scaling: Callable[["Spec"], str] = lambda spec: "source"
    get_feature_copies: Callable[["Spec"], FeatureCopies] = lambda spec: FeatureCopies()


def get_configured_scaling(spec: "Spec") -> str:
    """Return the `scaling` option of the method of `spec`. `auto` is `corpus` if it adapts, and otherwise `source`."""
    scaling = spec.method_config.scaling
    if scaling != "auto":
        return scaling
    return "corpus" if spec.method_definition.adapts else "source"
