"""Chooses the sequences that the next passes decode, and finds them pages."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Any, Generic, Protocol, TypeVar

from etude.inference.engine import QueuedRequest
from etude.inference.kv_cache import KVCache, PageTable
from etude.inference.paged_attention import Span

_LAST_PROMPT = "prompt"
"""Kept beside the episodes, because the rest of its group may be still to come."""


Past = tuple[Any, ...]
"""An entry for each position, such as its token. Sequences share the pages of the entries that they begin with."""


class Schedulable(Protocol):
    """A request while it is being decoded, from left to right or by denoising."""

    queued: QueuedRequest
    table: PageTable
    may_grow: bool
    """Whether its `reach` rises while it runs."""

    @property
    def past(self) -> Past:
        """What is computed before its next pass, and never changes."""

    @property
    def reach(self) -> int:
        """How many positions need pages during the next step."""

    @property
    def is_over(self) -> bool: ...


Sequence = TypeVar("Sequence", bound=Schedulable)


class Scheduler(Generic[Sequence]):
    """Admits requests in their order, while there are free rows and pages.

    When pages run out, idle episodes lose theirs first. Then the newest sequence is preempted, and is computed again
    when there is room. A sequence that runs alone may exceed the cache's limit, so every request ends.
    """

    def __init__(self, cache: KVCache, make_sequence: Callable[[QueuedRequest], Sequence], batch_size: int) -> None:
        self._cache = cache
        self._make_sequence = make_sequence
        self._batch_size = batch_size
        self.running: list[Sequence] = []
        self._preempted: deque[Sequence] = deque()
        self._kept: dict[Hashable, tuple[Past, PageTable]] = {}
        """By episode, the oldest first."""

    def reserve(self, before_preempting: Callable[[Sequence], None]) -> None:
        """Gives each running sequence pages for the next step."""
        while True:
            pages = sum(self._lacks(sequence, len(sequence.table.pages)) for sequence in self.running)
            if self._cache.make_room(pages, force=len(self.running) == 1 and not self._kept):
                break
            if not self._evict():
                before_preempting(sequence := self.running.pop())
                self._cache.free(sequence.table)
                self._preempted.appendleft(sequence)
        for sequence in self.running:
            self._cache.extend(sequence.table, sequence.reach)

    def admit(self, waiting: deque[QueuedRequest]) -> list[Span]:
        """Starts as many as fit. Returns what must be prefilled for them, before the cache's `finish_forks`."""
        spans: list[Span] = []
        prompts: dict[Past, PageTable] = {}
        while len(self.running) < self._batch_size and (self._preempted or waiting):
            sequence = self._preempted[0] if self._preempted else self._make_sequence(waiting[0])
            if not sequence.is_over:
                past = sequence.past
                if not (table := self._table_for(sequence, past, prompts)):
                    break
                self._cache.extend(table, sequence.reach)
                if table.length < len(past):
                    spans.append(Span(table, table.length, past[table.length :]))
                    self._cache.publish(table, past)
                sequence.table, table.length = table, len(past)
                self.running.append(sequence)
            (self._preempted or waiting).popleft()
        if prompts and self._cache.make_room(1, tables=1):
            past, table = prompts.popitem()
            self._keep(_LAST_PROMPT, past, self._cache.fork(table))
        return spans

    def retire(self) -> None:
        """Removes finished and cancelled sequences. An episode keeps its pages for its next turn."""
        running, self.running = self.running, []
        for sequence in running:
            if not sequence.is_over:
                self.running.append(sequence)
            elif sequence.queued.request.episode is None or sequence.queued.result.cancelled():
                self._cache.free(sequence.table)
            else:
                self._keep(sequence.queued.request.episode, sequence.past, sequence.table)

    def forget(self, episode: Hashable) -> None:
        if episode in self._kept:
            self._cache.free(self._kept.pop(episode)[1])

    def _table_for(self, sequence: Sequence, past: Past, prompts: dict[Past, PageTable]) -> PageTable | None:
        """A table with as much of `past` as is known: from an earlier turn, a sibling, or any with the same start.

        `prompts` has the tables that were begun in this round, and gains this one if it is new.
        """
        cache, episode = self._cache, sequence.queued.request.episode
        history, earlier = self._kept.get(episode, ((), None))
        if past[: len(history)] != history:
            earlier = None
        force, growing = False, sum(each.may_grow for each in self.running)
        while True:  # an eviction may take away what was to be shared
            last_prompt, last = self._kept.get(_LAST_PROMPT, ((), None))
            sibling = prompts.get(past, last if past == last_prompt else None)
            if earlier:
                shared = earlier.pages
            else:
                shared = sibling.pages[: len(past) // cache.page_size] if sibling else cache.find(past)
            # With a page to spare for each that grows, or this one would soon be preempted.
            if cache.make_room(self._lacks(sequence, len(shared)) + growing, 0 if earlier else 1, force):
                break
            if not self._evict(but=episode if earlier else None):
                if self.running:
                    return None
                force = True
        if earlier:
            return self._kept.pop(episode)[1]
        return cache.fork(sibling) if sibling else prompts.setdefault(past, cache.allocate(shared))

    def _keep(self, episode: Hashable, tokens: Past, table: PageTable) -> None:
        self.forget(episode)
        self._kept[episode] = tokens, table

    def _evict(self, but: Hashable = None) -> bool:
        """Frees the table that has been kept longest, if there is one."""
        oldest = next((episode for episode in self._kept if episode != but), None)
        self.forget(oldest)
        return oldest is not None

    def _lacks(self, sequence: Sequence, pages: int) -> int:
        return max(0, self._cache.pages_for(sequence.reach) - pages)
