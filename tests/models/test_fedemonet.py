import json
from dataclasses import asdict, replace

import pytest
import torch
from torch.nn import functional as F

from sser_hpc.models.fedemonet import PAPER, SMALL, Architecture, CausalConvolution, FedEmoNet


def generate_inputs(clip_count, frame_count=32):
    torch.manual_seed(0)
    phase = torch.randn(clip_count, 3, 4096).softmax(2).view(clip_count, 3, 16, 16, 16)
    return torch.randn(clip_count, frame_count, 96), phase, torch.randn(clip_count, 150)


@pytest.mark.parametrize(("clip_count", "frame_count"), [(0, 128), (1, 16), (3, 17), (2, 257)])
def test_any_batch_size_and_clip_length_gives_a_row_of_logits_for_each_clip(clip_count, frame_count):
    assert FedEmoNet(SMALL, 7)(*generate_inputs(clip_count, frame_count)).shape == (clip_count, 7)


@pytest.fixture(scope="module")
def paper_model():
    with torch.device("meta"):
        return FedEmoNet(PAPER, 8)


def test_the_paper_model_accepts_the_shortest_clip(paper_model):
    with torch.device("meta"):
        assert paper_model.embed(*generate_inputs(2, frame_count=16)).shape == (2, 3 * 512)


def test_the_paper_model_has_about_25_million_parameters(paper_model):
    assert 24e6 < sum(parameter.numel() for parameter in paper_model.parameters()) < 27e6


def test_the_paper_model_has_no_buffers(paper_model):
    assert not list(paper_model.buffers())


def test_a_clips_logits_do_not_depend_on_its_batch():
    model = FedEmoNet(SMALL, 7).eval()
    batch = generate_inputs(4)
    torch.testing.assert_close(model(*batch)[2:3], model(*(x[2:3] for x in batch)))


@pytest.mark.parametrize("switch", ["cnn", "tcn", "dense", "fusion", "transformer"])
def test_a_disabled_component_has_no_parameters(switch):
    all_names = set(FedEmoNet(SMALL, 7).state_dict())
    remaining_names = set(FedEmoNet(replace(SMALL, **{switch: False}), 7).state_dict())
    assert remaining_names == {name for name in all_names if not name.startswith(switch)} != all_names


def test_without_multi_pooling_the_embedding_is_the_mean():
    multi_pool = FedEmoNet(SMALL, 7).eval()
    mean_only = FedEmoNet(replace(SMALL, multi_pool=False), 7).eval()
    state = {name: tensor for name, tensor in multi_pool.state_dict().items() if not name.startswith("head")}
    mean_only.load_state_dict(state, strict=False)
    torch.testing.assert_close(
        mean_only.embed(*generate_inputs(2)), multi_pool.embed(*generate_inputs(2)).chunk(3, dim=1)[1]
    )


@pytest.mark.parametrize("dilation", [1, 2, 4])
def test_the_causal_convolution_equals_a_left_padded_conv1d(dilation):
    torch.manual_seed(0)
    layer = CausalConvolution(5, 6, dilation)
    x = torch.randn(2, 16, 5)
    kernel = layer.taps.weight.view(6, 3, 5).mT
    expected = F.conv1d(F.pad(x.mT, (2 * dilation, 0)), kernel, layer.taps.bias, dilation=dilation).mT
    torch.testing.assert_close(layer(x), expected)


def test_an_architecture_round_trips_through_json():
    assert Architecture(**json.loads(json.dumps(asdict(SMALL)))) == SMALL


def test_a_model_with_no_branch_is_rejected():
    with pytest.raises(ValueError, match="at least one"):
        replace(SMALL, cnn=False, tcn=False, dense=False)
