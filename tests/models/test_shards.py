import pytest
import torch
from safetensors.torch import load_file

from etude.core.distributed import SINGLE_PROCESS
from etude.models.shards import holds_shards, write_shards
from etude.models.weight_files import stored_tensors, write_weights
from tests import tiny
from tests.inference.remote.test_vllm import save_multimodal


@pytest.mark.parametrize("kind", ["multimodal", "qwen3_moe", "gemma2"])
def test_a_model_that_is_read_from_shards_still_saves_and_refits_under_the_names_that_it_came_with(
    model, tmp_path, kind
):
    policy = tiny.policy(save_multimodal(tmp_path / "base") if kind == "multimodal" else model(kind), lora=False)
    tiny.nudge(policy).save(tmp_path / "whole")
    policy.renderer.save(shards := tmp_path / "shards")
    policy.network.save_config(shards, torch.float32, for_shards=True)
    write_shards(stored_tensors(policy.network.module), shards, SINGLE_PROCESS)
    assert holds_shards(shards)
    again = dict(tiny.policy(str(shards), lora=False).saved_weights())
    torch.testing.assert_close(again, load_file(tmp_path / "whole/model.safetensors"), rtol=0, atol=0)


def test_weights_are_written_as_they_come(model, tmp_path):
    policy = tiny.policy(model(), lora=False, dtype="bfloat16")
    policy.renderer.save(tmp_path)
    policy.network.save_config(tmp_path, torch.bfloat16)
    files_so_far = []

    def weights():
        for pair in policy.saved_weights():
            files_so_far.append(len(list(tmp_path.glob("*.safetensors"))))
            yield pair

    write_weights(weights(), tmp_path, file_bytes=8000)
    assert files_so_far[-1] >= len(list(tmp_path.glob("*.safetensors"))) - 2 > 1
    again = tiny.policy(str(tmp_path), lora=False, dtype="bfloat16")
    torch.testing.assert_close(dict(again.whole_weights()), dict(policy.whole_weights()), rtol=0, atol=0)
