"""The key-value cache, in which the rows that continue one prompt share its keys and values."""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from etude.core.records import Tokens
from etude.core.replay import Experts
from etude.inference.sampling import to_device
from etude.models.causal.attention import Kernel
from etude.models.causal.network import CausalNetwork
from etude.models.causal.pack import Pack

PREFILL_TOKENS = 8192
"""The most tokens in one prefill pass, unless a single prompt has more."""
LENGTH_STEP = 32
"""Lengths grow in steps, which keeps copies rare and the shapes that kernels are compiled for few."""


def rounded(length: int) -> int:
    return -(-length // LENGTH_STEP) * LENGTH_STEP


def fill_gaps(stays: Sequence[bool]) -> list[int]:
    """The rows that stay, ordered so that as few as possible move: the last ones fill the gaps."""
    count = sum(stays)
    spare = (row for row in range(count, len(stays)) if stays[row])
    return [row if stays[row] else next(spare) for row in range(count)]


class KVBuffer:
    """Growing tensors of [rows, heads, length, dim], from which rows leave without the rest being copied.

    Places not yet written hold finite leftovers, which the reader must mask.
    """

    def __init__(self) -> None:
        self._tensors: dict[Hashable, Tensor] = {}

    def get(self, name: Hashable, like: Tensor, rows: int, length: int) -> Tensor:
        """A view of this size, with the heads and dim of `like`."""
        held = self._tensors.get(name)
        held_rows, held_length = (0, 0) if held is None else (held.shape[0], held.shape[2])
        if held is None or rows > held_rows or length > held_length:
            # Rows that return one at a time would otherwise each copy all the others.
            room = max(rows, held_rows * 5 // 4) if rows > held_rows else held_rows
            grown = like.new_zeros(room, like.shape[1], max(length, held_length), like.shape[3])
            if held is not None:
                grown[:held_rows, :, :held_length] = held
            held = self._tensors[name] = grown
        return held[:rows, :, :length]

    def copy(self, row: int, length: int) -> list[Tensor]:
        """The start of a row in each tensor, as [heads, length, dim]."""
        return [tensor[row, :, :length].clone() for tensor in self._tensors.values()]

    def put(self, row: int, parts: Sequence[Tensor]) -> None:
        """The inverse of `copy`, for tensors whose names count from 0."""
        for name, part in enumerate(parts):
            length = part.shape[1]
            self.get(name, part[None], row + 1, rounded(length))[row, :, :length] = part

    def keep(self, rows: Sequence[int]) -> None:
        """Keeps these rows, in this order."""
        moves = [(new, old) for new, old in enumerate(rows) if new != old]
        indices: dict[int, Tensor] = {}  # by the number of rows, so that the index goes to the device once
        for tensor in self._tensors.values() if moves else ():
            if len(tensor) not in indices:
                # A row that has not been written yet may lie beyond the end, and has nothing to move.
                written = [move for move in moves if move[1] < len(tensor)]
                indices[len(tensor)] = torch.tensor(written, dtype=torch.long, device=tensor.device).view(-1, 2).T
            new_rows, old_rows = indices[len(tensor)]
            tensor[new_rows] = tensor[old_rows]


class KVCache:
    """A `Cache` that computes, stores and reads each prompt once for all the rows that continue it."""

    admits = True

    def __init__(self, network: CausalNetwork) -> None:
        self.network = network
        self.device = network.module.device
        self.prompt_buffer = KVBuffer()
        self.prompts: list[_Prompt] = []
        """One per row of `prompt_buffer`."""
        self.own_buffer = KVBuffer()
        self.rows: list[tuple[_Prompt, int]] = []
        """One per row of `own_buffer`: its prompt, and how many tokens of its own it holds."""
        self._newest: _Prompt | None = None

    def add(self, prompts: Sequence[Tokens]) -> tuple[Tensor, list[Experts]]:
        known = {prompt.tokens: prompt for prompt in self.prompts}
        new = [tokens for tokens in dict.fromkeys(prompts) if tokens not in known]
        for batch in _within_budget(map(len, new)):
            known |= {prompt.tokens: prompt for prompt in self._prefill(new[batch])}
        self.rows += [(known[tokens], 0) for tokens in prompts]
        self._newest = known[prompts[-1]]
        return torch.stack([known[tokens].state for tokens in prompts]), [known[tokens].experts for tokens in prompts]

    def mark(self) -> None:
        """Does nothing, since keys and values can be cut at any token."""

    def save(self, row: int, length: int) -> tuple["_SavedRow", int]:
        prompt, _ = self.rows[row]
        own = length - len(prompt.tokens)
        if not prompt.saved:
            prompt.saved = self.prompt_buffer.copy(self.prompts.index(prompt), len(prompt.tokens))
        held = self.own_buffer.copy(row, own) if own else [part[:, :0] for part in prompt.saved]
        return _SavedRow(prompt, held), length

    def restore(self, saved: Sequence["_SavedRow"], additions: Sequence[Tokens]) -> tuple[Tensor, list[Experts]]:
        known, states, experts = {prompt.tokens: prompt for prompt in self.prompts}, [], []
        for batch in _within_budget(map(len, additions)):
            layout = _Extension(saved[batch], additions[batch], self.device)
            output = self.network.run_body(layout.tokens, position_ids=layout.positions, layout=layout)
            states.append(output.states[0, [places.stop - 1 for places in layout.places]])
            experts += [output.experts_at(0, places) for places in layout.places]
            for row, own in zip(saved[batch], layout.own, strict=True):
                if row.prompt.tokens not in known:
                    self.prompt_buffer.put(len(self.prompts), row.prompt.saved)
                    self.prompts.append(known.setdefault(row.prompt.tokens, row.prompt))
                self.own_buffer.put(len(self.rows), own)
                self.rows.append((known[row.prompt.tokens], own[0].shape[1]))
        return torch.cat(states), experts

    def keep(self, rows: Sequence[int]) -> None:
        self.own_buffer.keep(rows)
        self.rows = [self.rows[row] for row in rows]
        # The newest prompt stays, because the rest of its group may still be waiting.
        needed = {self._newest, *(prompt for prompt, _ in self.rows)}
        staying = fill_gaps([prompt in needed for prompt in self.prompts])
        self.prompt_buffer.keep(staying)
        self.prompts = [self.prompts[place] for place in staying]

    def advance(self, tokens: Tensor) -> tuple[Tensor, Tensor | None]:
        step = _Step(self)
        output = self.network.run_body(tokens[:, None], position_ids=step.positions[:, None], layout=step)
        self.rows = [(prompt, length + 1) for prompt, length in self.rows]
        return output.states.squeeze(1), output.experts

    def _prefill(self, prompts: Sequence[Tokens]) -> list["_Prompt"]:
        pack = _Prefill(prompts, self)
        output = self.network.run_body(pack.tokens, position_ids=pack.positions, layout=pack)
        last_states = output.states[0, [places[-1] for places in pack.places()]]
        added = list(map(_Prompt, prompts, last_states, (output.experts_at(0, places) for places in pack.places())))
        self.prompts += added
        return added


class _Prompt:
    def __init__(self, tokens: Tokens, state: Tensor, experts: Experts) -> None:
        self.tokens = tokens
        self.experts = experts
        self.state = state
        """Predicts the first token of every completion."""
        self.saved: list[Tensor] = []
        """Its keys and values, copied out of the buffer once for all the saved rows that continue it."""


@dataclass(frozen=True, slots=True)
class _SavedRow:
    prompt: _Prompt
    own: list[Tensor]
    """The keys and values of what follows the prompt, layer by layer: [heads, length, dim]."""


class _Extension:
    """The `Layout` of the tokens added to saved rows, laid end to end."""

    def __init__(self, rows: Sequence[_SavedRow], additions: Sequence[Tokens], device: torch.device) -> None:
        self._rows, self._sizes = rows, list(map(len, additions))
        starts = [len(row.prompt.tokens) + row.own[0].shape[1] for row in rows]
        positions = [start + place for start, size in zip(starts, self._sizes, strict=True) for place in range(size)]
        self.tokens = torch.tensor([list(itertools.chain(*additions))], device=device)
        self.positions = torch.tensor([positions], device=device)
        self.places = [slice(*ends) for ends in itertools.pairwise([0, *itertools.accumulate(self._sizes)])]
        self.own: list[list[Tensor]] = [[] for _ in rows]
        """Each row's `own` with its addition, filled in as the layers pass."""

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs = []
        split = (part[0].split(self._sizes, dim=1) for part in (query, key, value))
        for row, own, queries, *added in zip(self._rows, self.own, *split, strict=True):
            seen = []
            for name, part in enumerate(added, len(own)):
                seen.append(torch.cat([row.prompt.saved[name], row.own[name], part], dim=1)[None])
                own.append(torch.cat([row.own[name], part], dim=1))
            outputs.append(kernel.causal(queries[None], *seen))
        return torch.cat(outputs, dim=2).transpose(1, 2)


class _Prefill(Pack):
    """The `Layout` of new prompts. It stores their keys and values in the cache, layer by layer."""

    def __init__(self, prompts: Sequence[Tokens], cache: KVCache) -> None:
        super().__init__([(prompt, ()) for prompt in prompts], cache.device)
        self._buffer, self._first_row = cache.prompt_buffer, len(cache.prompts)
        self._names = itertools.count()
        length = rounded(max(map(len, prompts)))
        self._index = torch.tensor([row + [0] * (length - len(row)) for row in self.places()], device=cache.device)

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        count, length = self._index.shape
        for part in (key, value):
            stored = self._buffer.get(next(self._names), part, self._first_row + count, length)
            stored[self._first_row :] = part[0][:, self._index].transpose(0, 1)
        return super().attend(kernel, query, key, value)


class _Step:
    """The `Layout` of a decoding pass: one new token for each row.

    The rows of a prompt are gathered into adjacent slots, and read its keys in one product. The scores are then
    scattered back to the rows, for one softmax with the scores of their own keys. A softmax over the slots would waste
    work, since most are empty when a new group shares the batch with the last rows of old ones.
    """

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._names = itertools.count()
        places = {prompt: place for place, prompt in enumerate(cache.prompts)}
        taken: Counter[_Prompt] = Counter()
        table = []
        for row, (prompt, length) in enumerate(cache.rows):
            table.append((row, places[prompt], taken[prompt], length, len(prompt.tokens) + length))
            taken[prompt] += 1
        self._row, self._place, self._slot, self._length, self.positions = to_device(table, cache.device).T
        self._row_in_slot = self._row.new_zeros(len(cache.prompts), max(taken.values()))  # an empty slot repeats row 0
        self._row_in_slot[self._place, self._slot] = self._row
        self._prompt_lengths = to_device([len(prompt.tokens) for prompt in cache.prompts], cache.device)
        self._prompt_width = rounded(max(len(prompt.tokens) for prompt in cache.prompts))
        self._own_width = rounded(max(length for _, length in cache.rows) + 1)
        self._plans: dict[tuple[Kernel, int], tuple[Tensor, Tensor, Tensor]] = {}

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (rows, heads, _, dim), key_heads, prompts = query.shape, key.shape[1], len(self._cache.prompts)
        (shared_keys, own_keys), (shared_values, own_values) = self._store(key), self._store(value)
        if (kernel, key_heads) not in self._plans:
            self._plans[kernel, key_heads] = self._plan(kernel, key_heads, query.dtype)
        to_slots, to_rows, bias = self._plans[kernel, key_heads]

        def gathered(by_row: Tensor) -> Tensor:
            """[rows, key heads, heads of each, n] -> [prompts, key heads, slots * heads of each, n]"""
            return by_row.flatten(0, 1).index_select(0, to_slots).view(prompts, key_heads, -1, by_row.shape[-1])

        def scattered(by_slot: Tensor) -> Tensor:
            size = by_slot.shape[-1]
            return by_slot.view(len(to_slots), -1, size).index_select(0, to_rows).view(rows, key_heads, -1, size)

        query = query.reshape(rows, key_heads, -1, dim)
        scores = torch.cat([scattered(kernel.scores(gathered(query), shared_keys)), kernel.scores(query, own_keys)], -1)
        on_shared, on_own = scores.add_(bias).softmax(-1).split([self._prompt_width, self._own_width], dim=-1)
        mixed: Tensor = scattered(gathered(on_shared) @ shared_values) + on_own @ own_values
        return mixed.view(rows, 1, heads, -1)

    def _store(self, part: Tensor) -> tuple[Tensor, Tensor]:
        """Stores the new keys or values, and returns the prompts' and the rows' own."""
        cache, name = self._cache, next(self._names)
        own = cache.own_buffer.get(name, part, len(cache.rows), self._own_width)
        own[self._row, :, self._length] = part.squeeze(2)
        return cache.prompt_buffer.get(name, part, len(cache.prompts), self._prompt_width), own

    def _plan(self, kernel: Kernel, key_heads: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """What the layers share: the indices of `gathered` and `scattered`, and a bias of [rows, 1, 1, keys]."""
        head, shared, own = (
            torch.arange(size, device=self._cache.device) for size in (key_heads, self._prompt_width, self._own_width)
        )
        to_slots = self._row_in_slot[:, None] * key_heads + head[:, None]
        to_rows = (self._place[:, None] * key_heads + head) * self._row_in_slot.shape[1] + self._slot[:, None]
        is_present = shared < self._prompt_lengths[self._place, None]
        biases = (
            kernel.bias(self.positions[:, None] - shared, dtype, is_present),
            kernel.bias(self._length[:, None] - own, dtype),
        )
        return to_slots.flatten(), to_rows.flatten(), torch.cat(biases, dim=-1)[:, None, None]


def _within_budget(lengths: Iterable[int]) -> Iterator[slice]:
    """Splits sequences of these lengths into consecutive batches of at most `PREFILL_TOKENS`."""
    first = end = total = 0
    for length in lengths:
        if total and total + length > PREFILL_TOKENS:
            yield slice(first, end)
            first, total = end, 0
        end, total = end + 1, total + length
    if total:
        yield slice(first, end)
