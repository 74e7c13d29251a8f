"""Merges a saved peft adapter into a network's weights, so that they alone give the model that peft gives."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn

from etude.core.errors import EtudeError
from etude.core.views import View
from etude.models.causal.network import CausalNetwork, agree, probe_tokens
from etude.models.network import Network
from etude.models.source import SavedAdapter, reading

_UNREPEATABLE_INITS = ("pissa_niter", "corda", "astra", "lora_ga", "loftq")
"""These change the base by way of random numbers, data or a quantiser, none of which is saved with the adapter."""
_UNMERGEABLE = {
    "is_prompt_learning": "it learns a prompt",
    "alora_invocation_tokens": "it acts only after its alora_invocation_tokens",
    "arrow_config": "its arrow_config routes each token among several adapters",
    "layer_replication": "its layer_replication adds layers",
}


def merge(network: Network, saved: SavedAdapter) -> None:
    """Refuses, with the cause, an adapter that no weights of this architecture can reproduce."""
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
    """peft itself only warns of weights that find no place, and leaves those layers as they were."""
    first_new = _fit_vocabulary(network, saved)
    resized = _vocabulary_weights(network)
    with _peft_errors():
        adapter = PeftModel(network.module, saved.config).eval()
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
    tied = [part for part in layers[1].modules() if id(part._parameters.get("weight")) in shared] if layers else []
    for part in tied:
        part._parameters["weight"] = nn.Parameter(part._parameters["weight"].clone())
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
