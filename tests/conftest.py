import functools
import gc
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all of torch and transformers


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


@pytest.fixture
def recipe(model, tmp_path):
    """A recipe beside its rows and its reward, which a tiny model learns in a few steps: write more a's."""
    (tmp_path / "rows.jsonl").write_text("".join(f'{{"prompt": "say {number}"}}\n' for number in range(6)))
    (tmp_path / "test.jsonl").write_text("".join(f'{{"prompt": "tell {number}"}}\n' for number in range(7)))
    (tmp_path / "reward.py").write_text("def vowels(completion, row):\n    return completion.count('a') / 2\n")
    (tmp_path / "recipe.toml").write_text(f"""
        steps = 6
        prompts_per_step = 2
        group_size = 8
        checkpoint_every = 1
        sampler_batch = 4
        model = {{ name = {model()!r}, device = "cpu", dtype = "float32" }}
        task = {{ name = "custom", train = "rows.jsonl", test = "test.jsonl", verifier = "reward.py:vowels" }}
        sampling = {{ max_tokens = 8, temperature = 0.8 }}
        optimizer.lr = 0.01
        eval.every = 3
    """)
    return tmp_path / "recipe.toml"
