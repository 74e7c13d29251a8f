"""Output from an open sandbox, and the marks at which one script's output ends."""

import os
import secrets
from contextlib import suppress


class Stream:
    """What has been read from a pipe and not yet taken. Past `limit` bytes, only the start and the end are kept."""

    _END = 1 << 17

    def __init__(self, limit: int) -> None:
        self.near, self.far = os.pipe()
        os.set_blocking(self.near, False)
        os.fchmod(self.far, 0o666)  # For a program that opens /dev/stdout under a throwaway id.
        self.data, self.limit = bytearray(), limit
        self.is_closed = False

    @property
    def is_flooded(self) -> bool:
        return len(self.data) > self.limit

    def read(self) -> None:
        with suppress(BlockingIOError):
            self.data += (chunk := os.read(self.near, 1 << 16))
            self.is_closed = not chunk
            del self.data[self.limit : -self._END]

    def has(self, mark: str) -> bool:
        return 0 <= self.data.find(f"\0{mark} ".encode()) < self.data.rfind(0)

    def take(self, mark: str = "") -> tuple[str, str]:
        """The output before `mark` and the note that came with it; or all the output, if it has not come."""
        if mark and self.has(mark):
            before, _, rest = self.data.partition(f"\0{mark} ".encode())
            note, _, self.data = rest.partition(b"\0")
        else:
            before, note, self.data = self.data, bytearray(), bytearray()
        return before.decode(errors="surrogateescape"), note.decode(errors="replace")


def new_mark() -> str:
    return secrets.token_hex(8)


def print_mark(mark: str, note: str = "") -> str:
    """Bash that ends some output with `mark` and the expansion of `note`. No listing of it looks like the mark."""
    return f"printf '\\0%s %s\\0' {mark} \"{note}\""
