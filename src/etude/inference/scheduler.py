"""Chooses the sequences that the next passes decode, and finds them pages."""

from collections import deque
from collections.abc import Callable, Hashable

from etude.core.records import Tokens
from etude.inference.engine import QueuedRequest
from etude.inference.kv_cache import KVCache, PageTable
from etude.inference.paged_attention import Span
from etude.inference.sequence import Sequence
from etude.models.renderer import TokenizerRenderer

_LAST_PROMPT = "prompt"
"""Kept beside the episodes, because the rest of its group may be still to come."""


class Scheduler:
    """Admits requests in their order, while there are free rows and pages.

    When pages run out, idle episodes lose theirs first. Then the newest sequence is preempted, and is computed again
    when there is room. A sequence that runs alone may exceed the cache's limit, so every request ends.
    """

    def __init__(self, cache: KVCache, renderer: TokenizerRenderer, batch_size: int, stride: int) -> None:
        self._cache = cache
        self._renderer = renderer
        self._batch_size = batch_size
        self._stride = stride
        self.running: list[Sequence] = []
        self._preempted: deque[Sequence] = deque()
        self._kept: dict[Hashable, tuple[Tokens, PageTable]] = {}
        """By episode, the oldest first."""

    def reserve(self, before_preempting: Callable[[Sequence], None]) -> None:
        """Gives each running sequence pages for the next `stride` passes."""
        while True:
            pages = sum(self._lacks(sequence, len(sequence.table.pages)) for sequence in self.running)
            if self._cache.make_room(pages, force=len(self.running) == 1 and not self._kept):
                break
            if not self._evict():
                before_preempting(sequence := self.running.pop())
                self._cache.free(sequence.table)
                self._preempted.appendleft(sequence)
        for sequence in self.running:
            self._cache.extend(sequence.table, self._reach(sequence))

    def admit(self, waiting: deque[QueuedRequest]) -> list[Span]:
        """Starts as many as fit. Returns what must be prefilled for them, before the cache's `finish_forks`."""
        spans: list[Span] = []
        prompts: dict[Tokens, PageTable] = {}
        while len(self.running) < self._batch_size and (self._preempted or waiting):
            sequence = self._preempted[0] if self._preempted else Sequence(waiting[0], self._renderer)
            if not sequence.is_over:
                past = tuple(sequence.tokens[:-1])
                if not (table := self._table_for(sequence, past, prompts)):
                    break
                self._cache.extend(table, self._reach(sequence))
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
            elif sequence.request.episode is None or sequence.queued.result.cancelled():
                self._cache.free(sequence.table)
            else:
                self._keep(sequence.request.episode, tuple(sequence.tokens[:-1]), sequence.table)

    def forget(self, episode: Hashable) -> None:
        if episode in self._kept:
            self._cache.free(self._kept.pop(episode)[1])

    def _table_for(self, sequence: Sequence, past: Tokens, prompts: dict[Tokens, PageTable]) -> PageTable | None:
        """A table with as much of `past` as is known: from an earlier turn, a sibling, or any with the same start.

        `prompts` has the tables that were begun in this round, and gains this one if it is new.
        """
        cache, episode = self._cache, sequence.request.episode
        history, earlier = self._kept.get(episode, ((), None))
        if past[: len(history)] != history:
            earlier = None
        force = False
        while True:  # an eviction may take away what was to be shared
            last_prompt, last = self._kept.get(_LAST_PROMPT, ((), None))
            sibling = prompts.get(past, last if past == last_prompt else None)
            if earlier:
                shared = earlier.pages
            else:
                shared = sibling.pages[: len(past) // cache.page_size] if sibling else cache.find(past)
            # With a page to spare for each running sequence, or this one would soon be preempted.
            if cache.make_room(self._lacks(sequence, len(shared)) + len(self.running), 0 if earlier else 1, force):
                break
            if not self._evict(but=episode if earlier else None):
                if self.running:
                    return None
                force = True
        if earlier:
            return self._kept.pop(episode)[1]
        return cache.fork(sibling) if sibling else prompts.setdefault(past, cache.allocate(shared))

    def _keep(self, episode: Hashable, tokens: Tokens, table: PageTable) -> None:
        self.forget(episode)
        self._kept[episode] = tokens, table

    def _evict(self, but: Hashable = None) -> bool:
        """Frees the table that has been kept longest, if there is one."""
        oldest = next((episode for episode in self._kept if episode != but), None)
        self.forget(oldest)
        return oldest is not None

    def _reach(self, sequence: Sequence) -> int:
        """How many tokens it may have fed by the end of the next passes."""
        return max(len(sequence.tokens), min(len(sequence.tokens) + self._stride, sequence.limit) - 1)

    def _lacks(self, sequence: Sequence, pages: int) -> int:
        return max(0, self._cache.pages_for(self._reach(sequence)) - pages)
