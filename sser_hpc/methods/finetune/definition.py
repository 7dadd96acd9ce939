"""The definition of `finetune`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from sser_hpc.methods.adaptation.registry import ADAPTATION_LOSSES
from sser_hpc.methods.base import FeatureCopies, MethodDefinition
from sser_hpc.methods.finetune.config import check_trainable_layers
from sser_hpc.registries import LazyFunction

if TYPE_CHECKING:
    from sser_hpc.spec.schema import Spec


def _has_target_loss(spec: "Spec") -> bool:
    return bool(spec.finetune.loss or (spec.plugins.loss and spec.plugins.loss_needs_target))


def _check_spec(spec: "Spec") -> None:
    loss = spec.finetune.loss
    encoder = spec.features.encoder
    if encoder.output != "states":
        raise ValueError("`method: finetune` needs `features.encoder.output: states`.")
    if encoder.layers:
        check_trainable_layers(encoder.frozen_layers or 1, max(encoder.layers))
    if loss and loss not in ADAPTATION_LOSSES:
        raise ValueError(f"finetune.loss is `{loss}`. Choose from: {', '.join(ADAPTATION_LOSSES)}.")
    if loss and spec.plugins.loss:
        raise ValueError("`method: finetune` takes `finetune.loss` or `plugins.loss`, not both.")
    if _has_target_loss(spec) and not spec.data.target:
        raise ValueError(f"the loss `{loss or spec.plugins.loss}` adapts to a `data.target`, and there is none.")
    if spec.resources.train.tasks > spec.finetune.batch_size:
        raise ValueError(
            f"resources.train.tasks ({spec.resources.train.tasks}) divide each batch, so they cannot exceed "
            f"finetune.batch_size ({spec.finetune.batch_size})."
        )


def _get_scaling(spec: "Spec") -> str:
    if spec.probe.scaling != "auto":
        return spec.probe.scaling
    return "corpus" if _has_target_loss(spec) else "source"


def _get_feature_copies(spec: "Spec") -> FeatureCopies:
    copy_counts = {spec.finetune.augmentation: spec.finetune.copies or 0}
    return FeatureCopies(
        degraded_count=max(spec.probe.copies, copy_counts.get("degradation", 0)),
        augmented_count=copy_counts.get("prosody", 0),
    )


def _describe_validation_use(settings: Mapping[str, Any]) -> str:
    sentences = []
    if settings["keep"] == "auto":
        sentences.append("Validation speakers chose the probe, the fine-tuned model or their average.")
    if settings["refit"]:
        sentences.append("The final classifiers were fitted to the validation speakers too.")
    return " ".join(sentences)


FINETUNE = MethodDefinition(
    train=LazyFunction(f"{__package__}.training", "train"),
    load=LazyFunction(f"{__package__}.predictor", "load"),
    accepts_features=lambda extractor: extractor.has_layer_states,
    sections=("finetune", "probe"),
    feature_defaults={"encoder": {"output": "states"}},
    label_types=("classification", "regression"),
    plugins=("loss",),
    uses_gpu=True,
    is_data_parallel=True,
    describe_validation_use=_describe_validation_use,
    check_spec=_check_spec,
    has_target_loss=_has_target_loss,
    get_scaling=_get_scaling,
    get_feature_copies=_get_feature_copies,
)
