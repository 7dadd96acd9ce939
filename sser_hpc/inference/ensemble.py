"""The predictor of a model that has several members."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from sser_hpc.corpora.clips import Clip
from sser_hpc.features.store import FeatureSource
from sser_hpc.label_types import LabelType
from sser_hpc.methods.interface import Predictor


@dataclass(frozen=True)
class EnsemblePredictor:
    """A predictor that averages `members`, which all have the same classes and kind of scaling."""

    members: Sequence[Predictor]
    label_type: LabelType

    @property
    def scales_by(self) -> str:
        return self.members[0].scales_by

    @property
    def scaled_corpora(self) -> list[str]:
        return self.members[0].scaled_corpora

    def predict_probabilities(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        """Return the members' mean probabilities for `clips` in `store`."""
        return predict_allowed_classes(self, self.label_type, clips, store, np.array(True))

    def compute_embeddings(self, clips: Sequence[Clip], store: FeatureSource) -> np.ndarray:
        """Concatenate the members' embeddings of `clips` in `store`."""
        return np.hstack([member.compute_embeddings(clips, store) for member in self.members])


def predict_allowed_classes(
    predictor: Predictor, label_type: LabelType, clips: Sequence[Clip], store: FeatureSource, class_mask: np.ndarray
) -> np.ndarray:
    """Return the probabilities of `predictor` for `clips` in `store`, restricted to `class_mask`.

    Each member of an ensemble is renormalised before averaging, as in predictions.csv.
    """
    members = predictor.members if isinstance(predictor, EnsemblePredictor) else [predictor]
    return np.mean(
        [
            label_type.mask_classes(member.predict_probabilities(clips, store).astype(float), class_mask)
            for member in members
        ],
        axis=0,
    )
