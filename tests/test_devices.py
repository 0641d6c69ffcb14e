"""Device selection, ranks, and the CUDA paths where there is a GPU."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import phantoms
import pytest
import tiny
import torch

from catch_mri.core.config import override_settings
from catch_mri.core.devices import choose_device, has_fast_bf16, run_inference_tasks
from catch_mri.core.distributed import get_rank_shard
from catch_mri.core.errors import ConfigError
from catch_mri.core.volume import Volume
from catch_mri.inference.engine import inpaint_volume
from catch_mri.io.brats import find_cases
from catch_mri.models.weights import Model, load_model, move_to_device
from catch_mri.training.loop import train_model

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


@pytest.mark.parametrize(
    ("capability", "usable"), [((6, 1), False), ((7, 0), False), ((8, 9), True), ((13, 0), True)]
)
def test_auto_skips_a_gpu_without_kernels(capability, usable, monkeypatch):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": capability,
        "get_arch_list": ["sm_75", "sm_86", "sm_90a", "sm_120", "compute_120"],
        "get_device_name": "old card",
        "set_device": None,
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)
    assert choose_device().type == ("cuda" if usable else "cpu")
    if not usable:
        with pytest.raises(ConfigError, match="no kernels for the old card"):
            choose_device("cuda")


def test_an_isa_cap_turns_bf16_off(monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.delenv("ONEDNN_MAX_CPU_ISA", raising=False)
    assert has_fast_bf16(tiny.CPU)
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "avx2")
    assert not has_fast_bf16(tiny.CPU)


@pytest.mark.parametrize("world_size", ["2", ""])
def test_a_stray_world_size_skips_no_job(world_size, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", world_size)
    assert get_rank_shard([1, 2, 3]) == [1, 2, 3]


@requires_cuda
@pytest.mark.parametrize("name", ["PAPER", "GUIDED", "PYRAMID"])
def test_a_cuda_fill_matches_the_cpu(name):
    model, mask = tiny.build_model(getattr(tiny, name)), phantoms.make_sphere()
    scan = Volume(phantoms.make_brain(), phantoms.make_affine((1, 1, 2)))
    sampling = override_settings(model.config.fills["anatomy"], match_noise=False)
    expected = inpaint_volume(scan, mask, model, sampling, guide=scan).voxels
    model = Model(move_to_device(model.network, choose_device("cuda")), model.config)
    actual = inpaint_volume(scan, mask, model, sampling, guide=scan).voxels
    np.testing.assert_allclose(actual, expected, atol=1)  # of about 100; convolutions use TF32


@requires_cuda
@pytest.mark.parametrize("name", ["PAPER", "GUIDED", "PYRAMID"])
def test_training_on_cuda_matches_the_cpu_in_its_first_loss(name, tmp_path):
    shape = (56, 64, 48)
    phantoms.save_image(tmp_path / "a" / "a-t1n.nii.gz", phantoms.make_brain(shape))
    phantoms.save_image(
        tmp_path / "a" / "a-seg.nii.gz", phantoms.make_sphere((40, 40, 24), 6, shape)
    )
    crops = {} if name == "PAPER" else {"crops": {"size": 32, "shapes": 1}, "loss": "hybrid"}
    config = tiny.build_config(
        getattr(tiny, name), steps=3, batch=4, pure_noise_share=1, muon_rate=0.01, **crops
    )
    losses = []
    for device in (tiny.CPU, choose_device("cuda")):
        run = train_model(config, find_cases(tmp_path / "a"), tmp_path / device.type, device)
        losses.append(np.loadtxt(run.path / "metrics.csv", delimiter=",", skiprows=1)[0, 2])
        assert load_model(run.weights, tiny.CPU).history[-1]["steps"] == 3
    assert losses[1] == pytest.approx(losses[0], rel=0.1)  # each device draws its own noise


@pytest.mark.parametrize(("thread_count", "expected"), [(1, 1), (2, 1), (3, 3), (4, 2)])
def test_two_tasks_share_the_threads_evenly_or_run_in_turn(thread_count, expected, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(thread_count)

    def describe_task(name):
        return name, torch.get_num_threads(), torch.is_inference_mode_enabled()

    with torch.inference_mode():
        actual = run_inference_tasks([partial(describe_task, name) for name in "ab"], tiny.CPU)
    assert actual == [("a", expected, True), ("b", expected, True)]
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == thread_count
