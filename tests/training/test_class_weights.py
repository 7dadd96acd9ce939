import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.utils.class_weight import compute_sample_weight

from sser_hpc.training.class_weights import compute_class_weights, compute_clip_weights


@given(st.lists(st.integers(0, 6), min_size=1, max_size=40))
def test_clip_weights_equal_scikit_learns_balanced_weights(labels):
    actual = compute_clip_weights(np.array(labels), total=len(labels))
    np.testing.assert_allclose(actual, compute_sample_weight("balanced", labels))


def test_a_class_without_clips_has_weight_one():
    assert compute_class_weights(np.array([2, 0, 8]), class_total=4).tolist() == [2, 1, 0.5]
