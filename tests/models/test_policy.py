import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode

from tests import tiny


def test_a_recomputed_layer_keeps_no_narrow_copy_of_its_weights(model):
    policy = tiny.policy(model(), lora=False, dtype="bfloat16", activation_checkpointing=True)
    first, *_, last = policy.network.layers()
    weights, casts, held = {weight.data_ptr() for weight in first.parameters()}, [], []

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), options=None):
            result = operation(*arguments, **options or {})
            if operation is torch.ops.aten._to_copy.default and arguments[0].data_ptr() in weights:
                casts.append(StorageWeakRef(result.untyped_storage()))
            return result

    last.register_forward_hook(lambda *_: held.append(sum(not cast.expired() for cast in casts)))
    with Casts():
        [scores] = policy.score([tiny.view((4, 5), (6, 7, 8))])
    assert casts
    assert held == [0]
    scores.logprobs.sum().backward()
    assert all(weight.grad.any() for weight in first.mlp.parameters())
