"""A key-value cache that computes, stores and reads each prompt once for all the rows that continue it."""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from etude.core.records import Tokens
from etude.models.causal.attention import Kernel
from etude.models.causal.network import CausalNetwork
from etude.models.causal.pack import Pack
from etude.sampling.shelf import Shelf, fill_gaps, rounded

PREFILL_TOKENS = 8192


class SharedCache:
    admits = True

    def __init__(self, network: CausalNetwork) -> None:
        self.network = network
        self.device = network.module.device
        self.prompt_shelf = Shelf()
        self.prompts: list[_Prompt] = []
        """One per row of `prompt_shelf`."""
        self.own_shelf = Shelf()
        self.rows: list[tuple[_Prompt, int]] = []
        """One per row of `own_shelf`: its prompt, and how many tokens of its own it holds."""
        self._newest: _Prompt | None = None

    def add(self, prompts: Sequence[Tokens]) -> Tensor:
        known = {prompt.tokens: prompt for prompt in self.prompts}
        for batch in _within_budget([tokens for tokens in dict.fromkeys(prompts) if tokens not in known]):
            known |= {prompt.tokens: prompt for prompt in self._prefill(batch)}
        self.rows += [(known[tokens], 0) for tokens in prompts]
        self._newest = known[prompts[-1]]
        return torch.stack([known[tokens].state for tokens in prompts])

    def keep(self, rows: Sequence[int]) -> None:
        self.own_shelf.keep(rows)
        self.rows = [self.rows[row] for row in rows]
        # The newest prompt stays, because the rest of its group may still be waiting.
        needed = {self._newest, *(prompt for prompt, _ in self.rows)}
        staying = fill_gaps([prompt in needed for prompt in self.prompts])
        self.prompt_shelf.keep(staying)
        self.prompts = [self.prompts[place] for place in staying]

    def advance(self, tokens: Tensor) -> Tensor:
        step = _Step(self)
        output = self.network.run_body(tokens[:, None], position_ids=step.positions[:, None], layout=step)
        self.rows = [(prompt, length + 1) for prompt, length in self.rows]
        states: Tensor = output.last_hidden_state
        return states.squeeze(1)

    def _prefill(self, prompts: Sequence[Tokens]) -> list["_Prompt"]:
        pack = _Prefill(prompts, self)
        states = self.network.run_body(pack.tokens, position_ids=pack.positions, layout=pack).last_hidden_state
        last_states = states[0, [places[-1] for places in pack.places()]]
        added = [_Prompt(tokens, state) for tokens, state in zip(prompts, last_states, strict=True)]
        self.prompts += added
        return added


class _Prompt:
    def __init__(self, tokens: Tokens, state: Tensor) -> None:
        self.tokens = tokens
        self.state = state
        """Predicts the first token of every completion."""


class _Prefill(Pack):
    """Puts the keys and values of new prompts on the shelf as they pass."""

    def __init__(self, prompts: Sequence[Tokens], cache: SharedCache) -> None:
        super().__init__([(prompt, ()) for prompt in prompts], cache.device)
        self._shelf, self._first_row = cache.prompt_shelf, len(cache.prompts)
        self._names = itertools.count()
        length = rounded(max(map(len, prompts)))
        self._index = torch.tensor([row + [0] * (length - len(row)) for row in self.places()], device=cache.device)

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        count, length = self._index.shape
        for part in (key, value):
            stored = self._shelf.get(next(self._names), part, self._first_row + count, length)
            stored[self._first_row :] = part[0][:, self._index].transpose(0, 1)
        return super().attend(kernel, query, key, value)


class _Step:
    """The `Layout` of one new token a row.

    The rows of a prompt take seats side by side and read its keys in one product. Each row then reads its own keys,
    and the two results are merged by their softmax denominators.
    """

    def __init__(self, cache: SharedCache) -> None:
        self._cache = cache
        self._names = itertools.count()
        self._biases: dict[int | None, tuple[Tensor, Tensor]] = {}
        places = {prompt: place for place, prompt in enumerate(cache.prompts)}
        taken: Counter[_Prompt] = Counter()
        table = []
        for row, (prompt, length) in enumerate(cache.rows):
            table.append((row, places[prompt], taken[prompt], length, len(prompt.tokens) + length))
            taken[prompt] += 1
        self._row, self._place, self._seat, self._length, self.positions = torch.tensor(table, device=cache.device).T
        self._prompt_lengths = torch.tensor([len(prompt.tokens) for prompt in cache.prompts], device=cache.device)
        self._seats = max(taken.values())
        self._prompt_width = rounded(max(len(prompt.tokens) for prompt in cache.prompts))
        self._own_width = rounded(max(length for _, length in cache.rows) + 1)

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, heads, _, dim = query.shape
        key_heads, prompts = key.shape[1], len(self._cache.prompts)
        shared, own = [], []
        for part in (key, value):
            name = next(self._names)
            shared.append(self._cache.prompt_shelf.get(name, part, prompts, self._prompt_width))
            own.append(self._cache.own_shelf.get(name, part, rows, self._own_width))
            own[-1][self._row, :, self._length] = part.squeeze(2)
        prompt_bias, own_bias = self._bias(kernel)

        query = query.reshape(rows, key_heads, -1, dim)
        seated = query.new_zeros(prompts, key_heads, self._seats, *query.shape[2:])
        seated[self._place, :, self._seat] = query
        from_prompt, prompt_mass = (
            result[self._place, :, self._seat] for result in _attend(kernel, seated, *shared, bias=prompt_bias)
        )
        from_own, own_mass = _attend(kernel, query, *own, bias=own_bias)
        merged = torch.lerp(from_own.float(), from_prompt.float(), torch.sigmoid(prompt_mass - own_mass))
        return merged.to(value.dtype).view(rows, 1, heads, -1)

    def _bias(self, kernel: Kernel) -> tuple[Tensor, Tensor]:
        """[prompts, 1, seats, 1, prompt keys] and [rows, 1, 1, own keys]"""
        if kernel.window not in self._biases:
            prompt_keys = torch.arange(self._prompt_width, device=self._cache.device)
            own_keys = torch.arange(self._own_width, device=self._cache.device)
            positions = self.positions.new_zeros(len(self._prompt_lengths), self._seats)
            positions[self._place, self._seat] = self.positions
            present = prompt_keys < self._prompt_lengths[:, None, None]
            self._biases[kernel.window] = (
                kernel.bias(positions[..., None] - prompt_keys, torch.float32, present)[:, None, :, None],
                kernel.bias(self._length[:, None] - own_keys, torch.float32)[:, None, None],
            )
        return self._biases[kernel.window]


def _attend(kernel: Kernel, query: Tensor, key: Tensor, value: Tensor, *, bias: Tensor) -> tuple[Tensor, Tensor]:
    """Attention over part of the keys, and the log of its softmax denominator."""
    queries = query.shape[2:-1]
    scores = kernel.scores(query.flatten(2, -2), key).unflatten(2, queries) + bias
    weights = scores.softmax(-1)
    log_mass = scores.amax(-1, keepdim=True) - weights.amax(-1, keepdim=True).log()
    return (weights.to(value.dtype).flatten(2, -2) @ value).unflatten(2, queries), log_mass


def _within_budget(prompts: Sequence[Tokens]) -> Iterator[list[Tokens]]:
    batch: list[Tokens] = []
    for prompt in prompts:
        if batch and sum(map(len, batch)) + len(prompt) > PREFILL_TOKENS:
            yield batch
            batch = []
        batch.append(prompt)
    if batch:
        yield batch
