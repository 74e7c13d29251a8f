import functools
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    """The folder of others' data sets beside the checkout. Their licences keep them out of the repository."""
    folder = Path(__file__).parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("needs the third-party rows in ../shared, which are not part of the repository")
    return folder


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """The folder of a tiny model of the given kind, made once."""
    from tests import tiny

    return functools.cache(lambda kind="llama": tiny.save_model(tmp_path_factory.mktemp(kind), kind))
