"""A transformers causal LM as a `Network`."""

import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.pytorch_utils import Conv1D

from etude.core.errors import EtudeError
from etude.core.records import Tokens
from etude.core.replay import Experts
from etude.core.views import Parameters, View
from etude.models import compat
from etude.models.causal import saving
from etude.models.causal.attention import IMPLEMENTATION, Kernel, UnsupportedAttentionError
from etude.models.causal.linear_attention import choose_kernels
from etude.models.causal.pack import Pack
from etude.models.causal.routers import ROUTERS, Choices, RoutedTokens, as_bytes, hook_routers
from etude.models.elementwise import fuse_elementwise
from etude.models.network import Network, agree, declared_stops, probe_tokens

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
"""What a model calls its cache, in newer and older releases of transformers."""


class _Passthrough:
    """Takes the place of a body's `forward`: its output is its input."""

    def __init__(self, *args: Any, inputs_embeds: Tensor, **kwargs: Any) -> None:
        self.last_hidden_state = inputs_embeds

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None  # caches, attentions, router logits


def without_body(module: nn.Module, body_name: str) -> nn.Module:
    """A shallow copy of `module` whose body returns its `inputs_embeds`, so that calling it runs only the head.

    Architectures scale, cap, normalise or trim their logits inside `forward`, each in its own way. Calling that
    `forward` with the body left out gets all of them right without a table of cases.
    """
    if not body_name:
        return copy.copy(module)
    name, _, rest = body_name.partition(".")
    child = without_body(module.get_submodule(name), rest)
    child.forward = _Passthrough
    return compat.with_child(module, name, child)


def _body_of(module: PreTrainedModel) -> Any:
    body = module.get_decoder()
    return getattr(module, "model", module) if body is module else body


def projections(module: PreTrainedModel) -> list[str]:
    """The names of the linear layers that may be adapted or quantised."""
    body = _body_of(module)
    layers = (layer for layer in body.modules() if isinstance(layer, GradientCheckpointingLayer))
    inside = {child for layer in layers for child in layer.modules()} or set(body.modules())
    mixers = (child for child in inside if "Mamba" in type(child).__name__)
    inside -= {getattr(mixer, "out_proj", None) for mixer in mixers}  # its kernel reads the weight directly
    return [
        name
        for name, child in module.named_modules()
        if isinstance(child, nn.Linear | Conv1D) and child in inside and name.rpartition(".")[2] not in ROUTERS
    ]


class BodyOutput(NamedTuple):
    states: Tensor
    """[rows, tokens, width]"""
    cache: Any
    experts: Tensor | None
    """[rows, tokens, routers * chosen], if routing is replayed."""

    def experts_at(self, row: int, places: slice | Sequence[int]) -> Experts:
        return () if self.experts is None else as_bytes(self.experts[row, places])


class CausalNetwork(Network):
    module: PreTrainedModel
    _replayed_routers = 0

    def __init__(self, module: PreTrainedModel, share_prompts: bool) -> None:
        self.module = module.eval()
        self.config = module.config.get_text_config(decoder=True)
        self.context = getattr(self.config, "max_position_embeddings", None)
        rope = getattr(self.config, "rope_parameters", None) or {}
        if rope.get("rope_type") == "longrope":  # one longer row would change the frequencies of its whole batch
            self.context = rope["original_max_position_embeddings"]
        self.stop_tokens = declared_stops(
            module.generation_config.eos_token_id, getattr(self.config, "eos_token_id", None)
        )
        if getattr(self.config, "attn_logit_softcapping", None):  # which transformers 5.17's default leaves out
            module.set_attn_implementation("eager")
        choose_kernels(module)
        fuse_elementwise(module)
        self._body = _body_of(module)
        takes = inspect.signature(self._body.forward).parameters
        self._cache_name = next((name for name in _CACHE_NAMES if name in takes), _CACHE_NAMES[0])
        self.keeps_own_attention = not share_prompts
        self._body_name = next((name for name, child in module.named_modules() if child is self._body), "")
        if module.device.type == "meta":  # it has no weights to probe
            self.vocabulary, self.shares_prompts = self.config.vocab_size, False
            return
        self.probe = probe_tokens(self.config.vocab_size)
        self.vocabulary = self._check_body_and_head()
        self.shares_prompts = share_prompts and self._try_sharing()

    def replay_routing(self) -> None:
        """From now on a pass reports the experts that it chose, and a view's `experts` are chosen again."""
        self._replayed_routers = hook_routers(self.layers())
        if not self._replayed_routers:
            raise EtudeError(
                f"model.replay_routing would do nothing: etude finds no router in {type(self.module).__name__}."
            )

    def run_body(self, tokens: Tensor, routed: RoutedTokens | None = None, /, **arguments: Any) -> BodyOutput:
        """One forward pass without the head. With `routed`, `tokens` holds its numbers in place of token ids."""
        tokens, given = routed.resolve(tokens) if routed else (tokens, None)
        if self._replayed_routers:
            arguments["choices"] = Choices(self._replayed_routers, given)
        if "cache" in arguments:
            arguments[self._cache_name] = arguments.pop("cache")
        output = self._body(input_ids=tokens, **{"use_cache": False, **arguments})
        experts = arguments["choices"].made().view(*tokens.shape, -1) if self._replayed_routers else None
        return BodyOutput(output.last_hidden_state, getattr(output, self._cache_name, None), experts)

    def read(self, views: Sequence[View]) -> Tensor:
        sequences = [(view.prompt, view.tokens[: view.positions[-1]]) for view in views]
        if routed := RoutedTokens() if self._replayed_routers else None:
            # The reference is another policy, which chooses for itself.
            recorded = (() if view.parameters is Parameters.REFERENCE else view.experts for view in views)
            sequences = [routed.number(*each, experts) for each, experts in zip(sequences, recorded, strict=True)]
        run = self._run_packed if self.shares_prompts else self._run_padded
        states, places = run(sequences, routed)
        wanted = [
            row[len(view.prompt) - 1 + position]
            for view, row in zip(views, places, strict=True)
            for position in view.positions
        ]
        return states.index_select(0, torch.tensor(wanted, device=states.device))

    def logits(self, states: Tensor) -> Tensor:
        return self.head()(states)

    def head(self) -> Callable[[Tensor], Tensor]:
        """`logits` for the layers that the model has now, to call again and again."""
        bodiless = without_body(self.module, self._body_name)
        return lambda states: bodiless(inputs_embeds=states.unsqueeze(0)).logits.squeeze(0)

    def layers(self) -> Iterable[nn.Module]:
        return (layer for layer in self._body.modules() if isinstance(layer, GradientCheckpointingLayer))

    def projections(self) -> list[str]:
        return projections(self.module)

    def save(self, folder: Path) -> None:
        saving.mend_generation_config(self.module)
        self.module.save_pretrained(folder)

    def save_config(self, folder: Path, dtype: torch.dtype, for_shards: bool = False) -> None:
        saving.save_config(self.module, folder, dtype, for_shards)

    def saved_weights(self, read: Callable[[str], Tensor]) -> Iterator[tuple[str, Tensor]]:
        return saving.saved_weights(self.module, read)

    def _run_packed(
        self, sequences: Sequence[tuple[Tokens, Tokens]], routed: RoutedTokens | None = None, kind: type[Pack] = Pack
    ) -> tuple[Tensor, Sequence[Sequence[int]]]:
        """All states as [tokens, width], and for each sequence where its own lie."""
        pack = kind(sequences, self.module.device)
        states = self.run_body(pack.tokens, routed, position_ids=pack.positions, layout=pack).states
        return states.squeeze(0), pack.places()

    def _run_padded(
        self, sequences: Sequence[tuple[Tokens, Tokens]], routed: RoutedTokens | None = None
    ) -> tuple[Tensor, Sequence[Sequence[int]]]:
        """The same from separate rows. In a causal model, padding on the right is seen by nothing and needs no mask."""
        rows = [prompt + rest for prompt, rest in sequences]
        width = max(map(len, rows))
        tokens = torch.tensor([row + row[-1:] * (width - len(row)) for row in rows], device=self.module.device)
        states = self.run_body(tokens, routed, attention_mask=torch.ones_like(tokens)).states
        return states.flatten(0, 1), [range(index * width, index * width + len(row)) for index, row in enumerate(rows)]

    @torch.no_grad()
    def _check_body_and_head(self) -> int:
        """Refuses a model that its body and head, run apart, do not reproduce. Returns the vocabulary's size."""
        prompt, rest = self.probe[:5], self.probe[5:]
        whole = self.module(torch.tensor([prompt + rest], device=self.module.device), use_cache=False).logits[0]
        refusal = f"etude cannot train {type(self.module).__name__}"
        try:
            apart = self.logits(self._run_padded([(prompt, rest)])[0])
            first_alone = self.logits(self._run_padded([(prompt, ())])[0])
        except (AttributeError, TypeError, ValueError) as error:
            raise EtudeError(f"{refusal}: its head does not run apart from its body ({error}).") from error
        if not agree(apart, whole, self.module.dtype):
            raise EtudeError(f"{refusal}: its body and head give other logits when run apart.")
        if not agree(first_alone, whole[: len(prompt)], self.module.dtype):
            raise EtudeError(f"{refusal}: it is not causal, since later tokens change earlier logits.")
        return int(whole.shape[-1])

    @torch.no_grad()
    def _try_sharing(self) -> bool:
        """Switches to etude's attention, if attention alone mixes tokens and the probe's results stay the same."""
        layer_types = set(getattr(self.config, "layer_types", None) or ())
        is_recurrent = layer_types - {"full_attention", "sliding_attention"}
        if is_recurrent or not self.module.is_backend_compatible():
            return False
        windows = []

        class Watched(Pack):
            def attend(self, kernel: Kernel, *arguments: Tensor) -> Tensor:
                windows.append(kernel.window)
                return super().attend(kernel, *arguments)

        def in_order(states: Tensor, places: Sequence[Sequence[int]]) -> Tensor:
            return states[[place for row in places for place in row]]

        probe = self.probe
        sequences = [(probe[:1], probe[1:6]), (probe[:1], probe[6:10]), (probe[:1], probe[10:13]), (probe[13:], ())]
        plain = in_order(*self._run_padded(sequences))
        own_implementation = compat.attention_implementation(self._body.config)
        self._body.set_attn_implementation(IMPLEMENTATION)
        try:
            is_exact = agree(in_order(*self._run_packed(sequences, kind=Watched)), plain, self.module.dtype)
        except UnsupportedAttentionError:
            is_exact = False
        # The probe is too short to feel a window, which some models put only in the mask that etude does without.
        has_window = "sliding_attention" in layer_types if layer_types else getattr(self.config, "sliding_window", None)
        if is_exact and windows and (any(windows) or not has_window):
            return True
        self._body.set_attn_implementation(own_implementation)
        return False
