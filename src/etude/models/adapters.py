"""LoRA, through peft."""

import functools
import warnings
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners import lora
from torch import Tensor, nn

from etude.core.errors import EtudeError, suggest
from etude.models.network import Network
from etude.models.settings import Lora
from etude.models.source import SavedAdapter

_PLAIN_OPTIONS = {
    *("r", "lora_alpha", "target_modules", "init_lora_weights"),
    *("lora_dropout", "fan_in_fan_out", "eva_config", "inference_mode", "task_type"),
    *("base_model_name_or_path", "revision", "auto_mapping", "peft_version"),
}
"""Those that `Lora` can say, or that do not change a trained adapter. Any other, a future one too, leads to a merge."""
_PLAIN_INITS = (True, False, "gaussian", "eva", "orthogonal", "nora")
"""Those that leave the base as it is."""


class _AccumulatingLinear(lora.Linear):
    """peft's layer, with the adapter's product added straight into the base's output and no float32 activations."""

    @functools.cached_property
    def _parts(self) -> tuple[nn.Module, Tensor, Tensor, float]:
        """Looked up once: at one token a row, going through `nn.Module` costs as much as the products."""
        down, up = (matrix.get_parameter("default.weight") for matrix in (self.lora_A, self.lora_B))
        return self.base_layer, down, up, self.scaling["default"]

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        base, down, up, scaling = self._parts
        rows = x.flatten(0, -2)
        output: Tensor = base(rows)
        if down.dtype is not rows.dtype:
            down, up = down.to(rows.dtype), up.to(rows.dtype)
        return output.addmm_(F.linear(rows, down), up.T, alpha=scaling).view(*x.shape[:-1], -1)


def attach(network: Network, settings: Lora, seed: int) -> PeftModel:
    """Adds a new adapter, which changes nothing until it is trained, and freezes everything else."""
    config = LoraConfig(
        task_type="CAUSAL_LM", r=settings.rank, lora_alpha=settings.alpha, target_modules=_targets(network, settings)
    )
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it itself, for GPT-2's transposed layers
        torch.default_generator.manual_seed(seed)
        try:
            adapter = get_peft_model(network.module, config)
        except ValueError as error:
            raise EtudeError(
                f"peft cannot adapt this model: {error} Set model.lora.targets, or model.lora=false."
            ) from error
    assert isinstance(adapter, PeftModel)
    for layer in adapter.modules():
        if type(layer) is lora.Linear:
            layer.__class__ = _AccumulatingLinear
    return adapter.eval()


def form_of(saved: PeftConfig) -> Lora | None:
    """The settings that make an adapter like this one, unless it uses more of peft than they can say."""
    if type(saved) is not LoraConfig or not isinstance(saved.target_modules, set) or saved.lora_alpha % 1:
        return None
    options = saved.to_dict()
    changed = {key for key, default in LoraConfig().to_dict().items() if options[key] not in (default, [], {})}
    if changed - _PLAIN_OPTIONS or saved.init_lora_weights not in _PLAIN_INITS:
        return None
    return Lora(rank=saved.r, alpha=saved.lora_alpha, targets=tuple(sorted(saved.target_modules)))


def continues(network: Network, settings: Lora, saved: SavedAdapter) -> bool:
    """Whether a saved adapter has the very form that `settings` asks for, so that its training can go on."""
    form = form_of(saved.config)
    if form is None or (form.rank, form.alpha) != (settings.rank, settings.alpha):
        return False
    every_layer = [name for name, _ in network.module.named_modules()]
    names = _ending_in(network.projections(), settings.targets) if settings.targets else network.projections()
    # Its file can hold more than its options say, such as resized embeddings.
    keys = {f"base_model.model.{name}.lora_{matrix}.weight" for name in names for matrix in "AB"}
    return _ending_in(every_layer, form.targets) == names and saved.shapes().keys() == keys


def _targets(network: Network, settings: Lora) -> list[str]:
    names = network.projections()
    for target in settings.targets:
        if not _ending_in(names, (target,)):
            endings = {name.rpartition(".")[2] for name in names}
            raise EtudeError(
                f"model.lora.targets: the model has no linear layer '{target}'. {suggest(target, endings)}"
            )
    return _ending_in(names, settings.targets) if settings.targets else names


def _ending_in(names: list[str], endings: tuple[str, ...]) -> list[str]:
    return [name for name in names if f".{name}".endswith(tuple(f".{ending}" for ending in endings))]
