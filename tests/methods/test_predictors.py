from dataclasses import replace

import numpy as np
import pytest
import torch

from tests.helpers import TINY_FEDERATION, TINY_HDA


@pytest.mark.parametrize("scaling", ["source", "corpus", "speaker"])
def test_a_saved_hda_model_reproduces_its_predictions(run_spec, scaling):
    finished = run_spec("jobs/hda.yaml", *TINY_HDA, f"hda.scaling={scaling}", "hda.dropout=0.2", "data.test=0.25")
    finished.assert_saved_model_matches_predictions()
    assert finished.predictor.scales_by == scaling


def test_a_stored_scaling_is_used_and_a_missing_one_is_fitted(run_spec):
    finished = run_spec("jobs/hda.yaml", *TINY_HDA)
    predictor = finished.predictor
    store = finished.context.store
    target = finished.context.task.target
    assert target[0].corpus in predictor.scaled_corpora
    expected = predictor.predict_probabilities(target, store)
    new_corpus_clips = [replace(clip, corpus="new") for clip in target]
    np.testing.assert_allclose(predictor.predict_probabilities(target[:3], store), expected[:3], atol=1e-5)
    np.testing.assert_allclose(predictor.predict_probabilities(new_corpus_clips, store), expected, atol=1e-5)
    assert not np.allclose(predictor.predict_probabilities(new_corpus_clips[:3], store), expected[:3], atol=1e-5)


def test_a_saved_federated_model_reproduces_its_predictions_from_clips_and_from_built_inputs(run_spec):
    finished = run_spec("jobs/federated.yaml", *TINY_FEDERATION, "federated.pso.fit=none")
    finished.assert_saved_model_matches_predictions()
    predictor = finished.predictor
    store = finished.context.store
    clips = finished.context.task.test[:2]
    arguments, clip_indices = predictor.build_inputs(clips, store)
    with torch.no_grad():
        actual = predictor.network(*arguments)[clip_indices == 1].mean(dim=0).softmax(dim=0)
    np.testing.assert_allclose(actual, predictor.predict_probabilities(clips, store)[1], atol=1e-5)
