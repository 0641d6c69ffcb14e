"""Fixtures for the tests of `catch batch`, which load them through `pytest_plugins`."""

import pytest
from cohorts import write_case


@pytest.fixture
def cases(tmp_path):
    for seed, name in enumerate("ab"):
        write_case(tmp_path / "cases", name, seed)
    return tmp_path / "cases"


@pytest.fixture
def results(tmp_path):
    return tmp_path / "results"


@pytest.fixture
def run_batch(catch, tiny_weights, results):
    def run(source, *flags, output_directory=results):
        return catch("batch", source, output_directory, "--weights", tiny_weights, *flags)

    return run
