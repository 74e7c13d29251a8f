"""Writes that a crash leaves either whole or absent."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from etude.core.errors import EtudeError, error_number

UNFINISHED = ".unfinished-"
_REFUSALS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EPERM)


def unwritable(target: Path, cause: object) -> EtudeError:
    return EtudeError(
        f"{target} cannot be written: {cause}. What was saved before is intact. Make room or allow writing there, "
        "and run the same command again."
    )


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Turns a refused write into an error with the path and the remedy, since a full disk's error names neither."""
    try:
        yield
    except Exception as error:
        if isinstance(error, EtudeError) or (number := error_number(error)) not in _REFUSALS:
            raise
        raise unwritable(target, os.strerror(number)) from error


@contextmanager
def replacing(target: Path) -> Iterator[Path]:
    """A path at which to build a file or a folder. On success it is flushed to disk and takes `target`'s name."""
    draft = target.with_name(UNFINISHED + target.name)
    with writing(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        _delete(draft)
        try:
            yield draft
            for weights in draft.rglob("*.safetensors"):
                with suppress(OSError):  # safetensors ignores the umask, and some file systems have no modes
                    weights.chmod(weights.parent.stat().st_mode & 0o666)
            for path in (*draft.rglob("*"), draft):
                flush(path)
            draft.replace(target)
            flush(target.parent)
        finally:
            _delete(draft)


def write_text(target: Path, text: str) -> None:
    with replacing(target) as draft:
        draft.write_text(text, encoding="utf-8")


def remove(target: Path) -> None:
    """Deletes a file or folder. It renames it first, so that a half-deleted folder is never taken for a whole one."""
    renamed = target.with_name(UNFINISHED + target.name)
    with writing(target):
        _delete(renamed)
        _delete(target.replace(renamed))


def delete_leftovers(folder: Path) -> None:
    """Deletes what interrupted writes and removals left in `folder`."""
    for leftover in folder.glob(f"{UNFINISHED}*"):
        with writing(folder):
            _delete(leftover)


def flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
