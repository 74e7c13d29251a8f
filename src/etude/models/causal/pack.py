"""Sequences laid end to end without padding, with what they have in common stored once.

The sequences form a tree: a preamble (a system prompt, few-shot examples), the prompts, then each prompt's completions.
Everything but attention runs on the flat tokens. Attention runs on siblings of similar length together, each seeing its
ancestors and itself, so its cost follows the real lengths.
"""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from etude.core.records import Tokens
from etude.models.causal.attention import Kernel, Masks
from etude.models.kernels import is_compute_bound

Branch = tuple[Tokens, ...]
"""A node of the tree: the runs of tokens from the root down to it."""

SHORTEST_PREAMBLE = 8
FREE_PADDING = 32
"""Siblings are padded to one length if that adds at most this many tokens to each or, on an accelerator, doubles it."""


@dataclass(frozen=True, slots=True)
class _Siblings:
    parent: Branch
    branches: list[Branch]
    start: int
    """The position of their first token."""
    size: int
    """Their tokens in all."""
    padded: Tensor | None
    """[siblings, longest], indices into their flat tokens. None if their lengths are equal."""
    real: Tensor | None
    """The inverse: which of the padded places hold a token."""

    def pad(self, flat: Tensor) -> Tensor:
        """[tokens, heads, dim] -> [siblings, heads, longest, dim]. Padding comes last, where no token sees it."""
        padded = flat if self.padded is None else flat.index_select(0, self.padded)
        return padded.view(len(self.branches), -1, *flat.shape[1:]).transpose(1, 2)

    def unpad(self, padded: Tensor) -> Tensor:
        flat = padded.transpose(1, 2).flatten(0, 1)
        return flat if self.real is None else flat.index_select(0, self.real)


class Pack:
    """A `Layout` for whole sequences, each given as a prompt and what follows it."""

    def __init__(self, sequences: Sequence[tuple[Tokens, Tokens]], device: torch.device) -> None:
        self._leaves = _branches(sequences)
        children: dict[Branch, dict[Branch, None]] = defaultdict(dict)  # parents come before their children
        for leaf in self._leaves:
            for depth in range(len(leaf)):
                children[leaf[:depth]][leaf[: depth + 1]] = None
        self._siblings = [
            _gather(parent, similar, device)
            for parent, branches in children.items()
            for similar in _by_length(branches, may_double=not is_compute_bound(device))
        ]
        tokens: list[int] = []
        positions: list[int] = []
        self._places: dict[Branch, list[int]] = {(): []}
        for siblings in self._siblings:
            for branch in siblings.branches:
                run = branch[-1]
                self._places[branch] = [*self._places[siblings.parent], *range(len(tokens), len(tokens) + len(run))]
                tokens += run
                positions += range(siblings.start, siblings.start + len(run))
        self.tokens = torch.tensor([tokens], device=device)
        self.positions = torch.tensor([positions], device=device)
        self._masks: Masks = {}

    def places(self) -> list[list[int]]:
        """For each sequence, where in the pack its tokens lie."""
        return [self._places[leaf] for leaf in self._leaves]

    def attend(self, kernel: Kernel, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        sizes = [siblings.size for siblings in self._siblings]
        flat_parts = zip(*(part.squeeze(0).transpose(0, 1).split(sizes) for part in (query, key, value)), strict=True)
        seen: dict[Branch, tuple[Tensor, ...]] = {}  # keys and values from the root down to a branch
        outputs = []
        for siblings, flat in zip(self._siblings, flat_parts, strict=True):
            queries, keys, values = map(siblings.pad, flat)
            if siblings.parent:
                keys, values = (
                    torch.cat([inherited[:, : siblings.start].expand(len(own), -1, -1, -1), own], dim=2)
                    for inherited, own in zip(seen[siblings.parent], (keys, values), strict=True)
                )
            elif len(sizes) > 1:  # as views, they would keep the whole pack's tensors until the backward pass
                queries, keys, values = queries.clone(), keys.clone(), values.clone()
            seen |= zip(siblings.branches, zip(keys, values, strict=True), strict=True)
            outputs.append(siblings.unpad(kernel.causal(queries, keys, values, self._masks)))
        return torch.cat(outputs).unsqueeze(0)


def _branches(sequences: Sequence[tuple[Tokens, Tokens]]) -> list[Branch]:
    uses = Counter(prompt for prompt, _ in sequences)
    preamble = tuple(os.path.commonprefix(list(uses)))  # noqa: RUF071 (it takes any sequences)
    if len(preamble) < SHORTEST_PREAMBLE or len(uses) == 1:
        preamble = ()
    branches = []
    for prompt, rest in sequences:
        own = prompt[len(preamble) :]
        runs = (preamble, own, rest) if uses[prompt] > 1 else (preamble, own + rest)
        branches.append(tuple(run for run in runs if run))
    return branches


def _by_length(branches: dict[Branch, None], may_double: bool) -> Iterator[list[Branch]]:
    similar: list[Branch] = []
    for branch in sorted(branches, key=lambda branch: -len(branch[-1])):
        length = len(branch[-1])
        if similar and len(similar[0][-1]) - length > max(FREE_PADDING, length * may_double):
            yield similar
            similar = []
        similar.append(branch)
    yield similar


def _gather(parent: Branch, branches: list[Branch], device: torch.device) -> _Siblings:
    lengths = [len(branch[-1]) for branch in branches]
    padded = real = None
    if lengths[0] != lengths[-1]:
        steps = torch.arange(lengths[0])
        is_real = steps < torch.tensor(lengths)[:, None]
        firsts = torch.tensor([0, *itertools.accumulate(lengths[:-1])])[:, None]
        padded = (firsts + steps * is_real).flatten().to(device)
        real = is_real.flatten().nonzero().squeeze(1).to(device)
    return _Siblings(parent, branches, sum(map(len, parent)), sum(lengths), padded, real)
