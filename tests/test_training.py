import csv
import shutil
import subprocess
import sys

import msgspec
import numpy as np
import phantoms
import pytest
import tiny
import torch
from safetensors.torch import load_file
from scipy import ndimage

from catch_mri.core.config import Training, override_settings
from catch_mri.core.errors import ConfigError
from catch_mri.evaluation.metrics import compute_ssim_map
from catch_mri.io.brats import find_cases
from catch_mri.models.base import Prediction
from catch_mri.models.encoding import encode_wavelet
from catch_mri.models.weights import load_model
from catch_mri.training import loop
from catch_mri.training.batch import TrainingBatch
from catch_mri.training.cases import find_training_cases
from catch_mri.training.loop import train_model
from catch_mri.training.loss import (
    LOSSES,
    _compute_ssim_loss,
    compute_image_loss,
    compute_wavelet_loss,
)
from catch_mri.training.optimisers import compute_learning_rate_factor, orthogonalise_matrices
from catch_mri.training.policy_examples import PolicyExamples

T = torch.tensor([1000])
SHAPE = (56, 64, 48)
CROPS = {"crops": {"size": 16, "shapes": 1}, "loss": "image", "muon_rate": 0.01, "batch": 2}
RECIPES = {
    "paper": (tiny.PAPER, {}),
    "guided": (tiny.GUIDED, CROPS),
    "pyramid": (tiny.PYRAMID, CROPS | {"loss": "hybrid", "timestep_distribution": "lognormal"}),
}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root = tmp_path_factory.mktemp("cases")
    for seed, name in enumerate("ab"):
        phantoms.save_image(root / name / f"{name}-t1n.nii.gz", phantoms.make_brain(SHAPE, seed))
        phantoms.save_image(
            root / name / f"{name}-seg.nii.gz", phantoms.make_sphere((40, 40, 24), 6, SHAPE)
        )
    return root


def make_batch(healthy=True, unhealthy=False):
    target = torch.rand(1, 1, 16, 16, 16, generator=torch.Generator().manual_seed(0))
    m_h, m_u = torch.zeros(2, *target.shape)
    m_h[..., 3:9, 5:12, 4:10], m_u[..., 9:13, 5:12, 4:10] = healthy, unhealthy
    return TrainingBatch(None, target, m_h, m_u > 0)


@pytest.mark.parametrize(("healthy", "expected"), [(True, 11), (False, 1)])
def test_the_papers_loss_for_an_error_of_one(healthy, expected):
    batch = make_batch(healthy)
    value = compute_wavelet_loss(Prediction(encode_wavelet(batch.target) + 1), batch, T)
    assert value.item() == pytest.approx(expected)


def test_the_papers_loss_matches_its_equations():
    batch = make_batch(unhealthy=True)
    error = torch.randn(1, 8, 8, 8, 8, generator=torch.Generator().manual_seed(1))
    cover, tumour = (m.reshape(8, 2, 8, 2, 8, 2).numpy().any((1, 3, 5)) for m in batch[2:])
    weight, squared = ~tumour * ndimage.gaussian_filter(cover * 1.0, 2), error[0].numpy() ** 2
    expected = (~tumour * squared).mean() + 10 * (weight * squared).sum() / (8 * weight.sum())
    value = compute_wavelet_loss(Prediction(encode_wavelet(batch.target) + error), batch, T)
    assert value.item() == pytest.approx(expected, rel=1e-5)


def test_the_image_loss_for_an_even_error():
    target = torch.full((1, 1, 16, 16, 16), 0.5)
    batch = TrainingBatch(None, target, torch.ones_like(target), target < 0)
    luminance = (2 * 0.5 * 0.6 + 1e-4) / (0.5**2 + 0.6**2 + 1e-4)
    value = compute_image_loss(Prediction(encode_wavelet(target + 0.1)), batch, T)
    assert value.item() == pytest.approx(0.1 + 12 * 0.1**2 + 1 - luminance, abs=1e-3)


def test_the_ssim_term_is_the_scores():
    truth = make_batch().target
    fill = (truth + truth.flip(2)) / 2
    fill[..., 0, 0, :2] = torch.tensor([0, 1])
    inner = np.s_[:, 5:-5, 5:-5]
    ours = 1 - _compute_ssim_loss(fill, truth)[0, 0].numpy()
    expected = compute_ssim_map(fill[0, 0].numpy(), truth[0, 0].numpy())
    np.testing.assert_allclose(ours[inner], expected[inner], atol=1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_tumour_voxels_give_no_gradient(name):
    batch = make_batch(unhealthy=True)
    batch.target.requires_grad_()
    LOSSES[name](Prediction(torch.zeros(1, 8, 8, 8, 8)), batch, T).backward()
    assert not batch.target.grad[batch.unhealthy].any()
    assert batch.target.grad[..., 3:8, 5:12, 4:10].all()


def test_the_papers_rate_falls_linearly():
    assert compute_learning_rate_factor(75_000, 0.25, Training()) == 0.75


@pytest.mark.parametrize("shape", [(16, 200), (64, 8)])
def test_muon_updates_are_nearly_orthogonal(shape):
    gradient = 1e-4 * torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(gradient, full_matrices=False)
    spectrum = left.T @ orthogonalise_matrices(gradient[None])[0] @ right.T
    torch.testing.assert_close(spectrum, torch.eye(min(shape)) * 0.9, atol=0.25, rtol=0)


def test_symmetries_transform_a_scan_and_its_masks_alike(data):
    plain, rotated = (
        PolicyExamples(
            find_cases(data), tiny.build_config(tiny.PAPER).model, Training(symmetries=choice)
        )
        for choice in (False, True)
    )
    for number in range(3):
        before, after = plain[number], rotated[number]
        assert not torch.equal(before.target, after.target)
        torch.testing.assert_close(after.context.voided, after.target * ~after.context.unknown)
        scored = (each.target[each.healthy > 0].sort().values for each in (before, after))
        assert torch.equal(*scored)


@pytest.mark.parametrize("recipe", RECIPES)
def test_a_killed_run_resumes_exactly(recipe, data, tmp_path, monkeypatch):
    model, extra = RECIPES[recipe]
    config = tiny.build_config(model, steps=6, save_every=2, learning_rate=1e-3, ema=0.5, **extra)
    whole = train_model(config, find_cases(data), tmp_path / "whole", tiny.CPU)

    def interrupt_step(state, step=loop.apply_optimiser_step):
        if state.steps_done == 4:
            raise KeyboardInterrupt
        return step(state)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop, "apply_optimiser_step", interrupt_step)
        train_model(config, find_cases(data), tmp_path / "cut", tiny.CPU)
    resumed = train_model(config, find_cases(data), tmp_path / "cut", tiny.CPU)
    assert list(resumed.list_snapshots()) == [2, 4, 5]
    torch.testing.assert_close(
        *map(load_file, (whole.checkpoint, resumed.checkpoint)), rtol=0, atol=0
    )
    with (resumed.path / "metrics.csv").open() as file:
        assert [row["step"] for row in csv.DictReader(file)] == ["0", "2", "4", "5"]

    other = override_settings(
        config, training=msgspec.to_builtins(override_settings(config.training, seed=1))
    )
    with pytest.raises(ConfigError, match="other settings"):
        train_model(other, find_cases(data), resumed.path, tiny.CPU)


def test_a_time_budget_ends_a_run_that_starts_from_given_weights(data, tmp_path):
    config = tiny.build_config(tiny.GUIDED, steps=2, ema=0.0, **CROPS)
    first = train_model(config, find_cases(data), tmp_path / "a", tiny.CPU).weights
    config = tiny.build_config(tiny.GUIDED, minutes=1e-9, ema=1.0, seed=5, **CROPS)
    second = train_model(config, find_cases(data), tmp_path / "b", tiny.CPU, init=first).weights
    assert [run["steps"] for run in load_model(second, tiny.CPU).history] == [2, 1]
    torch.testing.assert_close(load_file(first), load_file(second))


def test_two_processes_get_the_gradients_of_one(data, tmp_path, catch):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        '[model]\ngeometry = {size = 16, window = "hole"}\n'
        'network = {kind = "wavunet", base = 8, multipliers = [1], groups = 2}\n'
        "[training]\nsteps = 2\nbatch = 4\n"
    )
    command = ["train", recipe, "--data", data, "--device", "cpu", "--out"]
    assert catch(*command, tmp_path / "one").code == 0
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    subprocess.run([*torchrun, "-m", "catch_mri", *command, tmp_path / "two"], check=True)
    one, two = (load_file(tmp_path / run / "checkpoint.safetensors") for run in ("one", "two"))
    # Adam's first moment is a running mean of the gradients.
    moments = [key for key in one if key.endswith("exp_avg")]
    assert max(one[key].abs().max() for key in moments) > 0.1
    for key in moments:
        torch.testing.assert_close(one[key], two[key], atol=1e-5, rtol=1e-3)


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("[training]\nstep = 3", "`step`"),
        ("[training]\nsteps = 0", "training.steps"),
        ('preset = "fast"\n[training.crops]\nsize = 70', "training.crops.size"),
        ('preset = "fast"\ntraining.symmetries = true', "training.symmetries"),
        ('preset = "quick"', "`preset`"),
        ("[training", "TOML"),
    ],
)
def test_a_bad_config_names_the_key(text, named, data, tmp_path, catch):
    (tmp_path / "bad.toml").write_text(text)
    result = catch("train", tmp_path / "bad.toml", "--data", data, "--out", tmp_path / "run")
    assert result.code == 2 and named in result.err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("seg", "other scan or mask files"),
        ("init", "other initial weights"),
        ("steps", "training.steps"),
    ],
)
def test_a_changed_run_is_not_reported_as_finished(change, cause, data, tmp_path, catch):
    copy = shutil.copytree(data, tmp_path / "data")
    config = tiny.build_config(tiny.GUIDED, steps=1, **CROPS)
    run = train_model(config, find_cases(copy), tmp_path / "run", tiny.CPU)
    command = ["train", "--data", copy, "--out", run.path]
    assert catch(*command).code == 0
    if change == "seg":
        (copy / "a" / "a-seg.nii.gz").unlink()
    flags = {"seg": [], "init": ["--init", run.weights], "steps": ["--steps", 4]}[change]
    result = catch(*command, *flags)
    assert result.code == 2 and cause in result.err


def test_a_held_out_id_that_matches_no_case_is_refused(data, tmp_path):
    config = tiny.build_config(tiny.GUIDED, steps=1, hold_out=["A"], **CROPS)
    with pytest.raises(ConfigError, match=r"names no case in the data: A\."):
        train_model(config, find_cases(data), tmp_path, tiny.CPU)


def test_a_training_process_prints_no_leak_report_at_exit(data, tmp_path):
    arguments = "train", "smoke", "--data", data, "--out", tmp_path / "run", "--steps", "1"
    run = subprocess.run(
        [sys.executable, "-m", "catch_mri", *arguments], capture_output=True, text=True, check=True
    )
    assert "Wrote" in run.stdout and "leaked" not in run.stderr


def test_packed_subjects_train_like_their_scans(data, tmp_path, catch):
    assert catch("pack", "--data", data, "--out", tmp_path / "packed").code == 0
    run = catch("train", "smoke", "--data", tmp_path / "packed", "--out", tmp_path / "smoke")
    assert run.code == 2 and "Packed files need settings with `training.crops`" in run.err
    config = tiny.build_config(tiny.PYRAMID, steps=2, **CROPS)
    runs = [
        train_model(config, find_training_cases(source), tmp_path / name, tiny.CPU)
        for name, source in (("from-scans", data), ("from-packed", tmp_path / "packed"))
    ]
    torch.testing.assert_close(*(load_file(run.checkpoint) for run in runs), rtol=0, atol=0)
