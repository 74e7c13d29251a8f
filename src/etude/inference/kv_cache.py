"""The paged cache: keys and values in pages that sequences share, and a slot for each one's recurrent states."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import psutil
import torch
from torch import Tensor

from etude.core.records import Tokens
from etude.inference.sampling import to_device

CPU_PAGE, ACCELERATOR_PAGE = 32, 256
"""Tokens in a page. FlashAttention's pages are multiples of 256."""
SPARE = 0
"""The page, and the slot, that nobody owns. Padding reads and writes there."""


class Pool:
    """Numbered places with counts of their users, and tensors that have an entry for each place."""

    def __init__(self) -> None:
        self._tensors: dict[Hashable, Tensor] = {}
        self.place_bytes = 0
        self.users = [1]
        self.free: list[int] = []

    def __len__(self) -> int:
        return len(self.users)

    @property
    def nbytes(self) -> int:
        return len(self) * self.place_bytes

    def tensor(self, name: Hashable, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """[places, *shape], made on first use. Unwritten entries hold finite leftovers, which a reader must mask."""
        if name not in self._tensors:
            self._tensors[name] = torch.zeros(len(self), *shape, dtype=dtype, device=device)
            self.place_bytes += self._tensors[name][0].nbytes
        return self._tensors[name]

    def get(self, name: Hashable) -> Tensor | None:
        return self._tensors.get(name)

    def take(self) -> int:
        place = self.free.pop()
        self.users[place] = 1
        return place

    def share(self, place: int) -> int:
        self.users[place] += 1
        return place

    def give_back(self, place: int) -> bool:
        """Returns whether that was its last user."""
        self.users[place] -= 1
        if not self.users[place]:
            self.free.append(place)
        return not self.users[place]

    def zero(self, place: int) -> None:
        for tensor in self._tensors.values():
            tensor[place].zero_()

    def copy(self, sources: Tensor, targets: Tensor) -> None:
        for tensor in self._tensors.values():
            tensor.index_copy_(0, targets, tensor.index_select(0, sources))

    def grow(self, places: int) -> None:
        self.free[:0] = reversed(range(len(self), len(self) + places))
        self.users += [0] * places
        for name, old in self._tensors.items():  # one at a time, so that only one is ever held twice
            self._tensors[name] = new = old.new_empty(len(self), *old.shape[1:])
            new[: len(old)] = old
            new[len(old) :].zero_()

    def clear(self) -> None:
        self.users, self.free = [1], []
        self._tensors = {name: torch.zeros_like(tensor[:1]) for name, tensor in self._tensors.items()}


@dataclass(eq=False, slots=True)
class PageTable:
    """One sequence's part of the cache."""

    pages: list[int] = field(default_factory=list)
    length: int = 0
    """How many of its tokens have been computed, or will be by the next prefill."""
    slot: int = SPARE
    """Where its recurrent states are, if the model has any."""


class KVCache:
    """Grows with the tokens that it holds, up to `limit` bytes. By default, that is a share of the device's memory."""

    def __init__(self, device: torch.device, limit: int | None = None) -> None:
        self.device = device
        self.page_size = CPU_PAGE if device.type == "cpu" else ACCELERATOR_PAGE
        self.pages, self.slots = Pool(), Pool()
        self.is_recurrent = False
        self.epoch = 0
        """Counts the times that the tensors have moved."""
        self._limit = limit
        self._page_after: dict[tuple[int, Tokens], int] = {}
        """Full pages, by the page before and their own tokens."""
        self._key_of: dict[int, tuple[int, Tokens]] = {}
        self._copies: dict[Pool, list[tuple[int, int]]] = {self.pages: [], self.slots: []}

    @property
    def nbytes(self) -> int:
        return self.pages.nbytes + self.slots.nbytes

    def pages_for(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def make_room(self, pages: int, tables: int = 0, force: bool = False) -> bool:
        """Whether there is room for so many more pages and tables, after growing. With `force` it ignores the limit."""
        for pool, wanted in ((self.slots, tables * self.is_recurrent), (self.pages, pages)):
            if (short := wanted - len(pool.free)) <= 0:
                continue
            limit = self._limit or _default_limit(self.device, self.nbytes)
            room = limit - self.nbytes
            if pool is self.slots and self.pages.place_bytes:  # or rows would be admitted that cannot grow
                room = min(room, limit // 2 - pool.nbytes)
            affordable = room // max(1, pool.place_bytes)
            if affordable < short and not force:
                return False
            pool.grow(max(short, min(len(pool) // 2, affordable)))
            self.epoch += 1
        return True

    def allocate(self, shared: Sequence[int] = ()) -> PageTable:
        """A table that begins with these full pages."""
        table = PageTable([self.pages.share(page) for page in shared], len(shared) * self.page_size)
        if self.is_recurrent:
            table.slot = self.slots.take()
            self.slots.zero(table.slot)
        return table

    def extend(self, table: PageTable, tokens: int) -> None:
        """Gives a table pages for this many tokens in all."""
        table.pages += [self.pages.take() for _ in range(self.pages_for(tokens) - len(table.pages))]

    def fork(self, source: PageTable) -> PageTable:
        """A table that shares the source's full pages. `finish_forks` copies the rest, once it has been computed."""
        full, rest = divmod(source.length, self.page_size)
        table = PageTable([self.pages.share(page) for page in source.pages[:full]], source.length)
        if rest:
            table.pages.append(self._copy_later(self.pages, source.pages[full]))
        if self.is_recurrent:
            table.slot = self._copy_later(self.slots, source.slot)
        return table

    def finish_forks(self) -> None:
        for pool, copies in self._copies.items():
            if copies:
                pool.copy(*to_device(copies, self.device).T)
            while copies:
                for place in copies.pop():
                    pool.give_back(place)

    def free(self, table: PageTable) -> None:
        for page in reversed(table.pages):
            if self.pages.give_back(page) and page in self._key_of:
                del self._page_after[self._key_of.pop(page)]
        if table.slot != SPARE:
            self.slots.give_back(table.slot)

    def find(self, tokens: Tokens) -> list[int]:
        """The published pages that these tokens begin with."""
        found = [SPARE]
        for start in range(0, len(tokens), self.page_size):
            if not (page := self._page_after.get((found[-1], tokens[start : start + self.page_size]))):
                break
            found.append(page)
        return found[1:]

    def publish(self, table: PageTable, tokens: Tokens) -> None:
        """Lets others `find` the full pages of these tokens. Without its recurrent states, a prefix is of no use."""
        size, pages = self.page_size, [SPARE, *table.pages]
        for index in range(0 if self.is_recurrent else len(tokens) // size):
            key = pages[index], tokens[index * size : (index + 1) * size]
            if self._page_after.setdefault(key, table.pages[index]) == table.pages[index]:
                self._key_of[table.pages[index]] = key

    def release(self) -> None:
        """Gives the memory back. No table is valid afterwards."""
        self.pages.clear()
        self.slots.clear()
        self._page_after, self._key_of, self._copies = {}, {}, {self.pages: [], self.slots: []}
        self.epoch += 1

    def _copy_later(self, pool: Pool, source: int) -> int:
        target = pool.take()
        self._copies[pool].append((pool.share(source), pool.share(target)))  # neither may be reused until then
        return target


def _default_limit(device: torch.device, held: int) -> int:
    if device.type != "cuda":  # not what is free now, which would make the batches differ from run to run
        return int(psutil.virtual_memory().total) // 4
    unused = torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    return int(0.7 * (unused - torch.cuda.memory_allocated(device) + held))
