import numpy as np
import pytest
import torch

from sser_hpc.analysis.explanation import signals
from sser_hpc.analysis.explanation.clips import MAX_WINDOW_COUNT, attribute_named_features, explain_clips, sample_clips
from sser_hpc.features.fedemonet_layout import HANDCRAFTED_NAMES
from sser_hpc.inference.model import Model
from sser_hpc.models.blocks import SelfAttention
from sser_hpc.models.fedemonet import SMALL, FedEmoNet
from sser_hpc.training.windows import Windows


def test_shap_and_lime_both_rank_the_label_feature_first(train_on_noise):
    overrides = "federated={rounds: 2, local_epochs: 5, batch_size: 32}"
    context = train_on_noise(
        overrides, label_feature_index=HANDCRAFTED_NAMES.index("syllable_rate"), classes=["anger", "sadness"]
    )
    explanation = explain_clips(
        Model(context.directory), sample_clips(context.task.test, 2), context.task.test, context.store, 600
    )
    assert [record["explained"] for record in explanation["clips"]] == ["anger", "anger", "sadness", "sadness"]
    for record in explanation["clips"]:
        assert [explanation["features"][np.argmax(record[method])] for method in ("shap", "lime")] == [
            "syllable_rate"
        ] * 2


def test_shap_values_sum_to_the_network_score_and_are_deterministic():
    torch.manual_seed(0)
    network = FedEmoNet(SMALL, 3).eval()
    handcrafted = torch.randn(1, 150).repeat(2, 1)
    handcrafted[:, 20:] = 0  # as PSO's mask leaves them
    spectral = torch.randn(2, 16, 96)
    phase = torch.rand(1, 3, 16, 16, 16).repeat(2, 1, 1, 1, 1)

    def compute_log_odds(features):
        return network(spectral, phase, features).mean(dim=0).softmax(dim=0)[1].logit().item()

    explanation = attribute_named_features(network, (spectral, phase, handcrafted), 1, 400)
    assert sum(explanation["shap"]) == pytest.approx(
        compute_log_odds(handcrafted) - compute_log_odds(0 * handcrafted), abs=1e-3
    )
    assert not any(explanation["shap"][20:] + explanation["lime"][20:])
    assert explanation == attribute_named_features(network, (spectral, phase, handcrafted), 1, 400)


def test_a_long_clips_shap_values_are_close_to_those_of_all_its_windows():
    torch.manual_seed(0)
    network = FedEmoNet(SMALL, 3).eval()
    window_count = 5 * MAX_WINDOW_COUNT
    # The amplitude grows, so the first windows are not representative.
    spectral = torch.randn(window_count, 16, 96) * torch.linspace(0, 30, window_count)[:, None, None]
    phase = torch.rand(1, 3, 16, 16, 16).expand(window_count, -1, -1, -1, -1)
    handcrafted = 3 * torch.randn(1, 150).expand(window_count, -1)
    log_odds = [
        network(spectral, phase, x).mean(dim=0).softmax(dim=0)[1].logit().item() for x in (handcrafted, 0 * handcrafted)
    ]
    explanation = attribute_named_features(network, (spectral, phase, handcrafted), 1, 400)
    assert sum(explanation["shap"]) == pytest.approx(log_odds[0] - log_odds[1], rel=0.1)


def test_converged_attributions_sum_to_the_network_score(train_on_noise, monkeypatch):
    context = train_on_noise("federated={rounds: 1, local_epochs: 1, model.cnn: true}")
    model = Model(context.directory)
    clips = context.task.test[:1]
    [default_record] = explain_clips(model, clips, clips, context.store, 400)["clips"]
    monkeypatch.setattr(signals, "_MIN_STEP_COUNT", 400)
    [record] = explain_clips(model, clips, clips, context.store, 400)["clips"]
    spectral, *other_inputs = model.predictor.build_inputs(clips, context.store)[0]
    class_index = model.classes.index(record["explained"])
    logits = (
        model.predictor.network(x, *other_inputs).mean(dim=0)
        for x in (spectral, *signals.draw_noise_baselines(spectral))
    )
    clip_score, *baseline_scores = (row.softmax(dim=0)[class_index].logit().item() for row in logits)
    converged = np.array(record["over_time"])
    # The sum is a small difference of large terms, so errors are relative to their total magnitude.
    magnitude = np.abs(converged).sum()
    assert converged.sum() == pytest.approx(clip_score - np.mean(baseline_scores), abs=0.005 * magnitude)
    assert np.abs(default_record["over_time"] - converged).sum() < 0.2 * magnitude


@pytest.mark.parametrize("frame_count", [5, 16, 43])
def test_only_the_frame_and_band_that_affect_the_score_get_attribution(frame_count):
    clip = np.ones((frame_count, 4), np.float32)
    clip[frame_count - 2, 3] = 5
    windows, _ = Windows(lambda _: clip, [frame_count], torch.device("cpu"), 1e6).cover_clips(np.arange(1), 16)

    def compute_score(x):
        return (x - 2).relu().square().sum(dim=(-3, -2, -1))

    attributions = signals.map_windows_to_frames(
        signals.compute_integrated_gradients(compute_score, windows, 0 * windows[None]), frame_count, sum_overlaps=True
    )
    assert np.argwhere(attributions).tolist() == [[frame_count - 2, 3]]
    assert attributions.sum() == pytest.approx(compute_score(windows).item(), rel=0.01)


def test_attention_weights_equal_those_of_torch_multihead_attention():
    layer = SelfAttention(8, 2)
    reference_layer = torch.nn.MultiheadAttention(8, 2, batch_first=True)
    x = 3 * torch.randn(2, 5, 8)
    reference_layer.in_proj_weight, reference_layer.in_proj_bias = layer.qkv.weight, layer.qkv.bias
    torch.testing.assert_close(
        signals.compute_attention_received(layer, lambda: layer(x)), reference_layer(x, x, x)[1].mean(dim=1)
    )
