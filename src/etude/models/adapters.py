"""LoRA through peft: attaching an adapter to train, and merging a saved one into its base."""

import copy
import functools
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from peft import LoraConfig, PeftConfig, PeftModel, get_peft_model
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from etude.core.errors import EtudeError, suggest
from etude.core.views import View
from etude.models.causal.experts import apply_unmerged, fused_experts, stacks_of
from etude.models.causal.network import CausalNetwork
from etude.models.diffusion.feed_forward import adapt_each_expert, single_experts, stack_name
from etude.models.network import Network, agree, probe_tokens
from etude.models.settings import Lora
from etude.models.source import SavedAdapter, reading

_PLAIN_OPTIONS = {
    *("r", "lora_alpha", "target_modules", "init_lora_weights"),
    *("target_parameters", "rank_pattern", "alpha_pattern"),  # if they are as `_config` sets them for experts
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
    config, left_out = _config(network, settings), _experts_left_out(network, settings)
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it itself, for GPT-2's transposed layers
        torch.default_generator.manual_seed(seed)
        try:
            adapter = get_peft_model(network.module, config)
            adapt_each_expert(network.module, left_out)
        except ValueError as error:
            raise EtudeError(
                f"peft cannot adapt this model: {error} Set model.lora.targets, or model.lora=false."
            ) from error
    assert isinstance(adapter, PeftModel)
    if left_out:  # or it would be saved as one of whole stacks
        config.target_modules = list(settings.targets)
    for layer in adapter.modules():
        if type(layer) is lora.Linear:
            layer.__class__ = _AccumulatingLinear
    apply_unmerged(network.module)
    return adapter.eval()


def form_of(saved: PeftConfig) -> Lora | None:
    """The settings that make an adapter like this one, unless it uses more of peft than they can say."""
    if type(saved) is not LoraConfig or not isinstance(saved.target_modules, set) or saved.lora_alpha % 1:
        return None
    options = saved.to_dict()
    changed = {key for key, default in LoraConfig().to_dict().items() if options[key] not in (default, [], {})}
    if changed - _PLAIN_OPTIONS or saved.init_lora_weights not in _PLAIN_INITS:
        return None
    experts = {name.rpartition(".")[0] for name in saved.target_parameters or ()}
    return Lora(rank=saved.r, alpha=saved.lora_alpha, targets=tuple(sorted(saved.target_modules | experts)))


def continues(network: Network, settings: Lora, saved: SavedAdapter) -> bool:
    """Whether a saved adapter has the very form that `settings` asks for, so that its training can go on."""
    form = form_of(saved.config)
    if form is None or (form.rank, form.alpha) != (settings.rank, settings.alpha):
        return False
    adaptable = _adaptable(network)
    if not all(_ending_in(adaptable, (target,)) for target in settings.targets):  # such as the head
        return False
    every_layer = [name for name, _ in network.module.named_modules()]
    names, experts = _targets(network, settings), fused_experts(network.module)
    wanted = _config(network, settings)
    if any((getattr(saved.config, key) or {}) != getattr(wanted, key) for key in ("rank_pattern", "alpha_pattern")):
        return False
    # Its file can hold more than its options say, such as resized embeddings. peft wraps experts once for each stack.
    wrappers = [*names, *(f"{name}.base_layer" for name in names if name in experts)]
    keys = {f"base_model.model.{name}.lora_{matrix}.weight" for name in wrappers for matrix in "AB"}
    if _experts_left_out(network, form) != _experts_left_out(network, settings):
        return False
    adapted = _ending_in([*every_layer, *single_experts(network.module)], form.targets)
    return {*map(stack_name, adapted)} == {*names} and {*map(stack_name, saved.shapes())} == keys


def expert_rank(network: Network, settings: Lora) -> int:
    """Each fused expert's, so that the adapters on a token's way add up to the rank, as in "LoRA Without Regret"."""
    assert isinstance(network, CausalNetwork)
    return max(1, settings.rank // (getattr(network.config, "num_experts_per_tok", None) or 1))


def _config(network: Network, settings: Lora) -> LoraConfig:
    names, experts = _targets(network, settings), fused_experts(network.module)
    stacks = [f"{name}.{stack}" for name in names if name in experts for stack in stacks_of(experts[name])]
    ranks = {".".join(stack.split(".")[-2:]): expert_rank(network, settings) for stack in stacks}
    return LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=settings.alpha,
        target_modules=[name for name in names if name not in experts],
        target_parameters=stacks or None,
        rank_pattern=ranks,
        alpha_pattern={ending: settings.alpha * rank / settings.rank for ending, rank in ranks.items()},
    )


def _adaptable(network: Network) -> list[str]:
    return [*network.projections(), *fused_experts(network.module), *single_experts(network.module)]


def _targets(network: Network, settings: Lora) -> list[str]:
    names = _adaptable(network)
    for target in settings.targets:
        if not _ending_in(names, (target,)):
            endings = {name.rpartition(".")[2] for name in names}
            raise EtudeError(
                f"model.lora.targets: the model has no linear layer '{target}'. {suggest(target, endings)}"
            )
    return list(dict.fromkeys(map(stack_name, _ending_in(names, settings.targets) if settings.targets else names)))


def _experts_left_out(network: Network, settings: Lora) -> set[str]:
    """Those that the targets do not name, in the stacks of which they name others."""
    singles = single_experts(network.module)
    named = {*_ending_in(singles, settings.targets)}
    stacks = {*map(stack_name, named)}
    stacks -= {*_ending_in(stacks, settings.targets)}
    return {name for name in singles if stack_name(name) in stacks} - named


def _ending_in(names: Iterable[str], endings: Iterable[str]) -> list[str]:
    dotted = tuple(f".{ending}" for ending in endings)
    return [name for name in names if f".{name}".endswith(dotted)]


_UNREPEATABLE_INITS = ("pissa_niter", "corda", "astra", "lora_ga", "loftq")
"""These change the base by way of random numbers, data or a quantiser, none of which is saved with the adapter."""
_UNMERGEABLE = {
    "is_prompt_learning": "it learns a prompt",
    "alora_invocation_tokens": "it acts only after its alora_invocation_tokens",
    "arrow_config": "its arrow_config routes each token among several adapters",
    "layer_replication": "its layer_replication adds layers",
}


def merge(network: Network, saved: SavedAdapter) -> None:
    """Merges a saved adapter into the network's weights. One that they cannot reproduce is refused, with the cause."""
    with reading(saved.name), torch.no_grad():
        _refuse_by_options(saved.config)
        adapter = _apply(network, saved)
        expected = _probe(network)
        with _untied(network):
            with _peft_errors():
                adapter.merge_and_unload()
            # peft takes off one wrapper a layer, and a tied head with LoRA and trainable tokens has two.
            if left := [name for name, layer in network.module.named_modules() if isinstance(layer, BaseTunerLayer)]:
                raise EtudeError(f"it adapts {left[0]} in two ways at once, which peft cannot merge.")
        vars(network.module).pop("peft_config", None)
        if not all(weight.isfinite().all() for weight in _vocabulary_weights(network)):
            raise EtudeError("it adds tokens, but lacks their embeddings. Save it with save_embedding_layers=True.")
        if not agree(_probe(network), expected, next(network.module.parameters()).dtype):
            raise EtudeError("merged into its base, it gives other logits than it does in peft.")


def _refuse_by_options(config: PeftConfig) -> None:
    for option, reason in _UNMERGEABLE.items():
        if getattr(config, option, None):
            raise EtudeError(f"{reason}, so it cannot be merged into its base.")
    init = str(getattr(config, "init_lora_weights", ""))
    if init.startswith(_UNREPEATABLE_INITS):
        raise EtudeError(
            f"init_lora_weights='{init}' changed its base in a way that cannot be repeated. Save it with "
            "path_initial_model_for_weight_conversion; or, if it names the changed base, set init_lora_weights to true."
        )


def _apply(network: Network, saved: SavedAdapter) -> PeftModel:
    """Loads the adapter and refuses weights that do not fit, of which peft itself only warns."""
    first_new = _fit_vocabulary(network, saved)
    resized = _vocabulary_weights(network)
    config: Any = copy.copy(saved.config)
    if isinstance(targets := getattr(config, "target_modules", None), set):
        config.target_modules = {*targets, *map(stack_name, _ending_in(single_experts(network.module), targets))}
    with _peft_errors():
        adapter = PeftModel(network.module, config)
        adapt_each_expert(adapter)
        adapter.eval()
        for weight in resized:
            weight[first_new:] = torch.nan  # so that any which the adapter does not fill show
        folder = str(Path(saved.weights).parent)
        report = adapter.load_adapter(folder, "default", torch_device="cpu", strict_adapter_check="ignore")
    # When peft saves the embeddings whole, it writes what these wrappers hold again, under names that it never reads.
    unexpected = [key for key in report.unexpected_keys if not {"modules_to_save", "token_adapter"} & {*key.split(".")}]
    if faulty := [*unexpected, *report.missing_keys]:
        raise EtudeError(f"it does not fit its base model, at {faulty[0]}.")
    return adapter


@contextmanager
def _peft_errors() -> Iterator[None]:
    """peft has no error type of its own for an adapter that does not fit. Its warnings of ties are handled here."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r"(?s).*(tie_word_embeddings|fan_in_fan_out)")
            yield
    except (RuntimeError, ValueError, LookupError, TypeError, AttributeError, ImportError) as error:
        raise EtudeError(f"peft cannot apply it to its base: {' '.join(str(error).split()):.400}") from error


def _fit_vocabulary(network: Network, saved: SavedAdapter) -> int:
    """Resizes the embeddings as they were when the adapter was trained, and returns their former size."""
    module: Any = network.module
    layers = _embedding_and_head(network) or [module.model.embed_tokens]
    names = [name for name, child in module.named_modules() if child in layers]
    own = {key: shape for key, shape in saved.shapes().items() if any(f".{name}." in key for name in names)}
    size: int = layers[0].num_embeddings
    tokens = getattr(saved.config, "trainable_token_indices", None) or []
    tokens = [token for each in tokens.values() for token in each] if isinstance(tokens, dict) else tokens
    row_per_token = tuple(f"{name}.weight" for name in (*names, "base_layer", "lora_B"))
    saved_sizes = (shape[0] for key, shape in own.items() if key.endswith(row_per_token))
    wanted = next(saved_sizes, max(size, max(tokens, default=0) + 1))
    if not isinstance(network, CausalNetwork):
        if wanted != size or (own and module.lm_head is None):
            raise EtudeError("it resizes a diffusion model's embeddings or changes tied ones, which is not supported.")
    elif wanted != size:
        module.resize_token_embeddings(wanted, mean_resizing=False)
        network.vocabulary = wanted
    return size


def _vocabulary_weights(network: Network) -> list[Tensor]:
    return [weight for layer in _embedding_and_head(network) for weight in layer.parameters()]


def _embedding_and_head(network: Network) -> list[Any]:
    if not isinstance(network, CausalNetwork):
        return []
    return [network.module.get_input_embeddings(), network.module.get_output_embeddings()]


@contextmanager
def _untied(network: Network) -> Iterator[None]:
    """Gives a tied head its own weights for a merge, and ties it again if it comes out equal to the embeddings.

    In peft an adapter on one of the two leaves the other alone, which a merge into their shared weights would not.
    """
    layers = _embedding_and_head(network)
    shared = {id(weight) for weight in layers[0].parameters()} if layers else set()
    tied = [
        (part, weight)
        for part in (layers[1].modules() if layers else ())
        for name, weight in part.named_parameters(recurse=False)
        if name == "weight" and id(weight) in shared
    ]
    for part, weight in tied:
        part.register_parameter("weight", nn.Parameter(weight.clone()))
    yield
    if tied:
        assert isinstance(network, CausalNetwork)
        embedding, head = _embedding_and_head(network)
        stays_tied = torch.equal(embedding.weight, head.weight)
        if stays_tied:
            head.weight = embedding.weight
        network.config.tie_word_embeddings = network.module.config.tie_word_embeddings = stays_tied


def _probe(network: Network) -> Tensor:
    tokens = probe_tokens(network.vocabulary)
    view = View(tokens[:4], tokens[4:], tuple(range(len(tokens) - 4)), tokens[4:])
    return network.logits(network.read([view]))
