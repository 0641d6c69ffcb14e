import pytest
import tiny
import torch
from torch.utils.flop_counter import FlopCounterMode

from catch_mri.core.config import GuidedUNetConfig, WavUNetConfig
from catch_mri.models import winograd
from catch_mri.models.base import Context
from catch_mri.models.networks import build_network


def count_parameters(*modules):
    return sum(weight.numel() for module in modules for weight in module.parameters())


def build_meta_network(**settings):
    with torch.device("meta"):
        return build_network(WavUNetConfig(**settings))


def test_every_part_of_the_wavunet_has_the_papers_size():
    net = build_meta_network()
    pyramids = [level.pyramid for level in net.encoder]
    assert [count_parameters(net.time), count_parameters(net.stem)] == [82_432, 29_440]
    assert (
        list(map(count_parameters, pyramids))
        == [235_072, 1_769_600, 3_539_072, 7_078_144] + [14_156_032] * 2
    )
    assert count_parameters(net.encoder) - count_parameters(*pyramids) == 38_454_784
    assert [count_parameters(net.middle), count_parameters(net.decoder)] == [7_344_128, 40_114_240]
    assert count_parameters(net.last, net.head) == 2 * 254_464 + 13_960
    assert count_parameters(build_meta_network(base=32, multipliers=(1, 2, 2))) == 5_306_824
    assert count_parameters(build_meta_network(base=32, multipliers=(1, 2))) == 2_993_544


@pytest.mark.parametrize(("repeat", "tera_macs"), [(True, 3.725), (False, 3.633)])
def test_a_full_size_pass_costs_what_the_references_does(repeat, tera_macs):
    noisy, condition = torch.empty(1, 17, 128, 128, 128, device="meta").split([8, 9], dim=1)
    with FlopCounterMode(display=False) as counter:
        clean, _ = build_meta_network(repeat_decoder_block=repeat)(
            noisy, condition, torch.ones(1, device="meta")
        )
    convolutions = counter.get_flop_counts()["Global"][torch.ops.aten.convolution]
    assert clean.shape == noisy.shape
    assert convolutions / 2e12 == pytest.approx(tera_macs, abs=5e-4)


def test_info_counts_the_papers_parameters(catch):
    assert "127,481,864" in catch("info", "paper").out


def test_activation_checkpointing_leaves_gradients_alone():
    network = tiny.build_model(tiny.PAPER).network.requires_grad_()
    inputs = *torch.randn(1, 17, 8, 8, 8).split([8, 9], dim=1), torch.tensor([40])
    gradients = []
    for network.activation_checkpointing in (False, True):
        loss = network(*inputs).clean.square().sum()
        gradients.append(torch.autograd.grad(loss, list(network.parameters())))
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    "shape", [(12, 10, 9), (13, 8, 11), (16, 9, 9), (35, 6, 5), (2, 30, 20), (1, 40, 30), (3, 3, 3)]
)
@pytest.mark.parametrize(("out_channels", "bias"), [(5, True), (7, False)])
@pytest.mark.parametrize("slab_size", [1, 3000, 10**6])
@torch.inference_mode()
def test_winograd_convolution_equals_the_direct_one_in_float64(
    shape, out_channels, bias, slab_size, monkeypatch
):
    monkeypatch.setattr(winograd, "SLAB_ELEMENT_COUNT", slab_size)
    torch.manual_seed(0)
    layer, x = winograd.WinogradConvolution(5, out_channels, bias), torch.randn(1, 5, *shape)
    operands = (operand.double() for operand in (x, *layer.parameters()))
    expected = torch.conv3d(*operands, padding=1).float()
    torch.testing.assert_close(layer(x), expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize("blocks", [(1,), (1, 1), (2, 1, 1)])
def test_decoding_only_near_the_holes_leaves_their_prediction_unchanged(blocks):
    torch.manual_seed(0)
    network = build_network(GuidedUNetConfig((4,) * len(blocks), blocks)).requires_grad_(False)
    for parameter in network.parameters():
        parameter.normal_(0, 0.1)
    unknown = torch.zeros(2, 1, 40, 40, 40, dtype=torch.bool)
    unknown[0, :, :6, 16:20, 16:22] = unknown[1, :, 8:12, 18:24, 18:20] = True
    context = Context(torch.rand(unknown.shape) * ~unknown, unknown, torch.rand(2, 5, 20, 20, 20))
    inputs = torch.randn(2, 8, 20, 20, 20), network.build_condition(context), torch.tensor([9, 99])
    whole, near = (network.train(is_training)(*inputs) for is_training in (True, False))
    torch.testing.assert_close(near.log_error[unknown], whole.log_error[unknown])
    cells = unknown[..., ::2, ::2, ::2].expand_as(whole.clean)
    torch.testing.assert_close(near.clean[cells], whole.clean[cells])
