import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings
from phantoms import make_brain, make_sphere, save_image

if "PYTEST_XDIST_WORKER" in os.environ:  # each worker has one core; this precedes torch's import
    os.environ["OMP_NUM_THREADS"] = "1"

settings.register_profile("repeatable", derandomize=True, deadline=None, max_examples=30)
settings.load_profile("repeatable")


@pytest.fixture(scope="session")
def real_data():
    """The directory of real scans, which are not ours to publish."""
    if not (directory := os.environ.get("CATCH_DATA")):
        pytest.skip("set CATCH_DATA to a directory of real scans")
    return Path(directory)


@pytest.fixture
def catch(capsys):
    """Run the command line in this process; the result has `code`, `out` and `err`."""
    from catch_mri.cli import main

    def run(*arguments):
        capsys.readouterr()
        with pytest.raises(SystemExit) as stop:
            main([str(argument) for argument in arguments])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=stop.value.code or 0, out=out, err=err)

    return run


@pytest.fixture
def pair(tmp_path):
    """The paths of a phantom scan and its mask."""
    return save_image(tmp_path / "t1.nii.gz", make_brain()), save_image(
        tmp_path / "mask.nii.gz", make_sphere()
    )


@pytest.fixture(scope="session")
def tiny_weights(tmp_path_factory):
    """An untrained network that fills in milliseconds, for tests of all that surrounds a fill."""
    import torch

    from catch_mri.core.config import load_config, override_settings
    from catch_mri.models.networks import build_network
    from catch_mri.models.weights import Model, save_model

    config = override_settings(
        load_config("paper").model,
        geometry={"window": "hole", "size": 16},
        network={"kind": "wavunet", "base": 4, "multipliers": [1], "groups": 2},
        fills={"anatomy": {"steps": 2, "members": 2}, "mean": {"steps": 1, "members": 1}},
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        network = build_network(config.network)
        for parameter in network.parameters():
            torch.nn.init.normal_(parameter, std=0.1)
    path = tmp_path_factory.mktemp("weights") / "tiny.safetensors"
    save_model(Model(network, config), path)
    return path
