import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sser_hpc.corpora.clips import Clip
from sser_hpc.errors import UserError
from sser_hpc.federated.partitioning import partition_clips
from sser_hpc.methods.fedemonet.config import FederatedConfig

CLIPS = [
    Clip(name, "", str(index % 7), "abcdef"[index % 6], digest=f"{name}{index}")
    for name in "xy"
    for index in range(600)
]


@given(st.sampled_from(["paper", "dirichlet", "speaker"]), st.integers(3, 9), st.integers(0, 999))
def test_each_clip_goes_to_exactly_one_client(scheme, client_count, seed):
    partitions = partition_clips(CLIPS, FederatedConfig(partition=scheme, clients=client_count, alpha=1), seed)
    assert len(partitions) == client_count
    assert sorted(clip.digest for clips in partitions for clip in clips) == sorted(clip.digest for clip in CLIPS)
    if scheme == "speaker":
        assert sum(len({(clip.corpus, clip.speaker) for clip in clips}) for clips in partitions) == 14


def test_the_paper_partition_has_two_clients_per_corpus_and_a_mixed_client():
    partitions = partition_clips(CLIPS, FederatedConfig(), 0)
    assert [{clip.corpus for clip in clips} for clips in partitions] == [{"x"}, {"x"}, {"y"}, {"y"}, {"x", "y"}]
    assert len(partitions[4]) == pytest.approx(240, abs=40)


@pytest.mark.parametrize("alpha", [0.5, 10])
def test_a_clients_fraction_of_a_class_has_the_variance_of_a_dirichlet_multinomial(alpha):
    settings = FederatedConfig(partition="dirichlet", clients=2, alpha=alpha)
    first_partitions = [partition_clips(CLIPS, settings, seed)[0] for seed in range(100)]
    fractions = [sum(clip.label == label for clip in clips) / 200 for clips in first_partitions for label in "abcdef"]
    assert np.var(fractions) == pytest.approx(0.25 / (2 * alpha + 1) * (1 + 2 * alpha / 200), rel=0.15)


@given(st.sampled_from(["paper", "dirichlet"]), st.sampled_from(CLIPS), st.integers(0, 999))
def test_removing_one_clip_moves_no_other(scheme, removed_clip, seed):
    settings = FederatedConfig(partition=scheme, alpha=2)
    expected = [
        [clip for clip in clips if clip is not removed_clip] for clips in partition_clips(CLIPS, settings, seed)
    ]
    assert partition_clips([clip for clip in CLIPS if clip is not removed_clip], settings, seed) == expected


def test_a_client_with_no_clips_is_refused():
    with pytest.raises(UserError, match="Client 14 would hold no clips"):
        partition_clips(CLIPS, FederatedConfig(partition="speaker", clients=15), 0)
