import numpy as np
import pytest
from scipy.special import softmax
from sklearn.calibration import calibration_curve

from sser_hpc.corpora.clips import Clip
from sser_hpc.label_types import calibration
from tests.label_types.experiments import CLASSES, ScoredExperiment, make_task


def sample_exact_predictions(clip_count, seed=0):
    """Return logits, and labels drawn from their softmax by the Gumbel-max method."""
    rng = np.random.default_rng(seed)
    logits = 2 * rng.normal(size=(clip_count, 3))
    return logits, (logits + rng.gumbel(size=logits.shape)).argmax(axis=1)


def compute_reference_error(probabilities, labels):
    confidences = probabilities.max(axis=1)
    accuracies, means = calibration_curve(probabilities.argmax(axis=1) == labels, confidences, n_bins=10)
    counts = np.histogram(confidences, 10, (0, 1))[0]
    return np.average(np.abs(accuracies - means), weights=counts[counts > 0])


@pytest.mark.parametrize("temperature", [0.1, 0.7, 10])
def test_a_temperature_divides_the_logits_and_keeps_masked_classes_at_zero(temperature):
    logits = 5 * sample_exact_predictions(200)[0]
    logits[::2, 0] = -np.inf
    actual = calibration.apply_temperature(softmax(logits, axis=1), temperature)
    np.testing.assert_allclose(actual, softmax(logits / temperature, axis=1), atol=1e-12)
    assert not actual[::2, 0].any()
    assert actual.argmax(axis=1).tolist() == logits.argmax(axis=1).tolist()


@pytest.mark.parametrize("temperature", [0.3, 1, 4])
def test_the_fit_recovers_a_known_temperature(temperature):
    logits, labels = sample_exact_predictions(5000)
    fitted = calibration.fit_temperature(softmax(logits * temperature, axis=1), labels)
    assert fitted == pytest.approx(temperature, rel=0.05)


@pytest.mark.parametrize("clip_count", [1, 10, 100])
def test_confidence_without_errors_stays_near_the_rule_of_succession(clip_count):
    probabilities = np.tile([0.7, 0.3], (clip_count, 1))
    temperature = calibration.fit_temperature(probabilities, np.zeros(clip_count, int))
    error_probability = calibration.apply_temperature(probabilities, temperature)[0, 1]
    assert 0.25 < error_probability * (clip_count + 2) < 2


def test_a_clip_of_an_untrained_class_counts_as_any_other_error():
    logits, labels = sample_exact_predictions(100)
    probabilities = np.column_stack([softmax(logits, axis=1), np.full(100, 1e-30)])
    expected = calibration.fit_temperature(probabilities, np.append(logits[0].argmin(), labels[1:]))
    assert calibration.fit_temperature(probabilities, np.append(3, labels[1:])) == pytest.approx(expected)


@pytest.mark.parametrize("temperature", [0, -1, "nan", "inf"])
def test_an_invalid_stored_temperature_is_refused(temperature):
    with pytest.raises(ValueError, match="positive and finite"):
        calibration.read_temperature({"calibration": {"temperature": temperature}})


def test_the_noise_floor_is_the_mean_error_of_exact_probabilities():
    bin_sums = []
    for seed in range(200):
        logits, labels = sample_exact_predictions(300, seed)
        bin_sums.append(calibration.compute_bin_sums(softmax(logits, axis=1).max(axis=1), logits.argmax(1) == labels))
    mean_error = np.mean(list(map(calibration.compute_calibration_error, bin_sums)))
    assert calibration.compute_noise_floor(bin_sums[0]) == pytest.approx(mean_error, rel=0.1)


def test_results_have_each_folds_error_and_the_report_pools_folds(tmp_path):
    logits, labels = sample_exact_predictions(400)
    probabilities = softmax(logits * np.repeat([2, 0.5], 200)[:, None], axis=1)
    clips = [Clip("talks", f"{index}.wav", f"s{index // 50}", CLASSES[label]) for index, label in enumerate(labels)]
    experiment = ScoredExperiment(tmp_path)
    folds = slice(200), slice(200, None)
    for index, fold in enumerate(folds):
        experiment.add_run(None, make_task(CLASSES, clips[fold]), probabilities[fold], **{"data.fold": index})
    expected = [compute_reference_error(probabilities[fold], labels[fold]) for fold in folds]
    assert experiment.results.to_dataframe().ece.tolist() == pytest.approx(expected)
    experiment.write_report()
    [row] = experiment.read_table("calibration-error")
    assert float(row["ECE"]) == pytest.approx(compute_reference_error(probabilities, labels), abs=1e-3)
    assert row["temperature"] == "not calibrated"
