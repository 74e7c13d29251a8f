"""Runs a causal model over the paged cache: prefills as they come, and decoding passes as static graphs."""

import functools
import itertools
from collections import abc
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from etude.core.decoding import Decoding
from etude.core.errors import EtudeError
from etude.core.views import View
from etude.inference.graphs import Graphs, can_capture
from etude.inference.kv_cache import SPARE, KVCache, PageTable
from etude.inference.paged_attention import PagedAttention, Prefill, Span, page_numbers
from etude.inference.recurrent import RecurrentStates
from etude.inference.sampling import sample_rows, to_device
from etude.inference.sequence import Sequence, append_samples, rules_of
from etude.models import compat
from etude.models.causal.attention import IMPLEMENTATION, UnsupportedAttentionError
from etude.models.causal.network import CausalNetwork
from etude.models.causal.routers import as_bytes
from etude.models.experts import reads_ends_on_device
from etude.models.network import agree

PREFILL_TOKENS = 8192
"""The most tokens in one prefill pass. A longer prompt takes several."""
_RECURRENT_LAYERS = {"linear_attention", "conv", "hybrid"}


class ModelRunner:
    """Lives as long as its sampler. A decoding pass feeds each row one token and draws the next, all on the device."""

    def __init__(self, network: CausalNetwork, cache_bytes: int | None = None) -> None:
        self._network = network
        self._head = network.head()
        self.device = network.module.device
        self.cache = KVCache(self.device, cache_bytes)
        self.cache.is_recurrent = not network.shares_prompts
        self.graphs = Graphs(self.cache)

    def prefill(self, spans: abc.Sequence[Span]) -> None:
        for batch in _prefill_batches(spans, self.cache.is_recurrent):
            layout = Prefill(self.cache, batch, rows=len(batch) if self.cache.is_recurrent else 1)
            slots = to_device([span.table.slot for span in batch], self.device)
            self._run_body(layout.tokens, layout.positions, layout, slots)
        self.cache.finish_forks()

    def decode(self, sequences: abc.Sequence[Sequence], passes: int, stop_tokens: abc.Collection[int]) -> None:
        """Appends up to `passes` tokens to each sequence, and waits for the device once."""
        count, tables = len(sequences), [sequence.table for sequence in sequences]
        rows = self.graphs.bucket(count)
        width = self.graphs.bucket(self.cache.pages_for(max(table.length for table in tables) + passes), per_doubling=1)
        rules, rule_of_row, records = rules_of(sequences)
        state = np.tile([[0], [-1], [SPARE], [0]], rows)
        state[:3, :count] = np.array([(each.tokens[-1], each.table.length, each.table.slot) for each in sequences]).T
        state[3, :count] = rule_of_row
        uniforms = np.zeros((passes, rows), np.float32)
        uniforms[:, :count] = np.array([sequence.random.random(passes) for sequence in sequences]).T

        on_device = functools.partial(to_device, device=self.device)
        fed, numbers, stops = map(on_device, (state, page_numbers(tables, rows, width), [-1, *stop_tokens]))
        run, samples = functools.partial(self.decoding_pass, rules, records), []
        for drawn in on_device(uniforms):
            fed, *sample = self.graphs.run((rules, records), run, fed, numbers, drawn, stops)
            samples.append(tuple(sample))
        append_samples(sequences, samples)

    def decoding_pass(
        self, rules: tuple[Decoding, ...], records: bool, fed: Tensor, tables: Tensor, uniforms: Tensor, stops: Tensor
    ) -> tuple[Tensor, ...]:
        """`fed` is [4, rows]: tokens, positions, slots and rules. Returns the next pass's, and `sample_rows`.

        A row that draws a stop token becomes padding, so that its recurrent states stay as its episode needs them.
        """
        tokens, positions, slots, rule_of_row = fed
        layout = PagedAttention(self.cache, tables, positions[:, None])
        states = self._run_body(tokens[:, None], positions[:, None].clamp(min=0), layout, slots)
        sample = sample_rows(self._head(states.squeeze(1)), uniforms, rules, rule_of_row, records)
        goes_on = (positions >= 0) & (sample[0] != stops).all(-1)
        following = sample[0].squeeze(1), (positions + 1).where(goes_on, -1), slots.where(goes_on, SPARE), rule_of_row
        return torch.stack(following), *sample

    def read_experts(self, sequence: Sequence) -> None:
        """Gives a sequence the experts of its tokens, if routing is replayed. Those that it has already stay."""
        if (stored := self.cache.pages.get("experts")) is not None:
            own = stored[to_device(sequence.table.pages, self.device)].flatten(0, 1)
            sequence.experts += as_bytes(own[len(sequence.experts) : sequence.table.length])

    def release(self) -> None:
        self.graphs.clear()
        self.cache.release()

    def _run_body(self, tokens: Tensor, positions: Tensor, layout: Prefill | PagedAttention, slots: Tensor) -> Tensor:
        states = self._recurrent_states(slots) if self.cache.is_recurrent else None
        recurrent: dict[str, Any] = {} if states is None else {"cache": states, "use_cache": True}
        output = self._network.run_body(tokens, position_ids=positions, layout=layout, **recurrent)
        if states is not None:
            states.save()
        if output.experts is not None:
            layout.store("experts", output.experts)
        return output.states

    def _recurrent_states(self, slots: Tensor) -> RecurrentStates:
        return RecurrentStates(self.cache.slots, slots, len(self._network.config.layer_types))

    @torch.inference_mode()
    def start(self) -> bool:
        """Tries the model on pages, which makes the cache's tensors. False if it needs transformers' own cache."""
        network, dtype = self._network, self._network.module.dtype
        if network.shares_prompts:
            expected = self._expected()
            if not agree(self._probe(), expected, dtype) and expected.isfinite().all():
                name = type(network.module).__name__
                raise EtudeError(f"{name} gives other results from etude's cache. Set model.share_prompts=false.")
            return True
        kinds = set(getattr(network.config, "layer_types", None) or ())
        has_window = getattr(network.config, "sliding_window", None)  # which may be only in a mask, and pages have none
        is_hybrid = kinds & _RECURRENT_LAYERS and kinds <= {*_RECURRENT_LAYERS, "full_attention", "mlp", "moe"}
        if has_window or not is_hybrid or network.keeps_own_attention:
            return False
        own = compat.attention_implementation(network.config)
        network.module.set_attn_implementation("eager")
        expected = self._expected()
        network.module.set_attn_implementation(IMPLEMENTATION)
        with suppress(UnsupportedAttentionError, AttributeError, TypeError, LookupError, ValueError, RuntimeError):
            if agree(self._probe(), expected, dtype) and self._prefill_reads_states():
                return True
        network.module.set_attn_implementation(own)
        return False

    def _prefill_reads_states(self) -> bool:
        """Some layers start anew when given several tokens, and in bfloat16 the probe may take that for rounding."""
        layout = Prefill(self.cache, [Span(PageTable([SPARE]), 0, self._network.probe[:2])])
        slots = to_device([SPARE], self.device)
        has_states = self._recurrent_states(slots).spoil()
        shows = bool(self._run_body(layout.tokens, layout.positions, layout, slots).isnan().any())
        self.cache.release()
        return shows or not has_states

    def _expected(self) -> Tensor:
        probe = self._network.probe
        return self._network.read([View(probe[:length], probe[length:], (0,), ()) for length in (9, 4)])

    def _probe(self) -> Tensor:
        """The `_expected` states by way of the cache. One row is prefilled in two parts, and forked."""
        cache, probe, module = self.cache, self._network.probe, self._network.module
        width = cache.pages_for(len(probe))
        cache.make_room(3 * width, tables=3, force=True)
        long, short = cache.allocate(), cache.allocate()
        for table in (long, short):
            cache.extend(table, len(probe))
        self.prefill([Span(long, 0, probe[:5]), Span(short, 0, probe[:3])])
        long.length = 7
        tables = [cache.fork(long), short]
        self.prefill([Span(long, 5, probe[5:7])])
        cache.extend(tables[0], len(probe))
        numbers = to_device(page_numbers(tables, 2, width), self.device)
        tokens, slots = to_device(probe, self.device), to_device([table.slot for table in tables], self.device)

        def feed(*places: int) -> Tensor:
            positions, rows = to_device(places, self.device)[:, None], len(places)
            layout = PagedAttention(cache, numbers[:rows], positions)
            return self._run_body(tokens[positions], positions, layout, slots[:rows]).squeeze(1)

        feed(7)
        states = feed(8, 3)
        # On other devices, transformers would capture experts by copying their weights for each token.
        has_experts = any(hasattr(block, "experts") for block in module.modules())
        if not has_experts or reads_ends_on_device(self.device, module.dtype):
            self.graphs.enabled = can_capture(self.device, lambda: self._head(feed(9, 4)))
        cache.release()
        return states


def _prefill_batches(spans: abc.Sequence[Span], are_rectangles: bool) -> abc.Iterator[list[Span]]:
    """Passes of at most `PREFILL_TOKENS`. A recurrence would run on into the next span, so there each has a row."""
    pieces = [
        Span(table, start + offset, tokens[offset : offset + PREFILL_TOKENS])
        for table, start, tokens in spans
        for offset in range(0, len(tokens), PREFILL_TOKENS)
    ]
    # A span reads only pages whose writers start before it does.
    pieces.sort(key=lambda span: span.extent)
    for _, alike in itertools.groupby(pieces, lambda span: span.extent if are_rectangles else None):
        batch: list[Span] = []
        total = 0
        for span in alike:
            if total + len(span.tokens) > PREFILL_TOKENS:
                yield batch
                batch, total = [], 0
            batch.append(span)
            total += len(span.tokens)
        yield batch
