"""Where a task's rows come from: a file, a folder, the hub or a Python collection."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from pydantic import PlainValidator

from etude.core.errors import EtudeError, nearest
from etude.core.records import Row, Split
from etude.data.paths import anchor_source, nameable
from etude.data.rows import SUFFIXES, PlacedRow, arrow_rows, numbered, read_rows, suffix_of

_HUB_ID = re.compile(r"(?P<id>[\w.-]+/[\w.-]+)(:(?P<config>[^:]*)(:(?P<split>.+))?)?")
_SPLIT_NAMES = ("train", "test", "validation", "val", "dev")
_HUB_SECONDS = 10


@dataclass(frozen=True)
class Hub:
    """One split of a data set on the Hugging Face hub."""

    id: str
    config: str | None = None
    split: str = "train"
    """As `datasets` writes it, so `a+b` joins two splits."""
    files: str | None = None
    """A pattern of files to read one by one instead, for a data set whose files differ in their columns."""


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows given from Python. The wrapper keeps them out of the stored recipe."""

    rows: Iterable[Row]


def _as_source(value: Any) -> str | Rows | bool | None:
    if value is None or value is False or isinstance(value, Rows):
        return value
    if isinstance(value, str | Path):
        return nameable(str(anchor_source(value)))
    if hasattr(value, "iterrows"):  # A pandas frame iterates over its column names.
        narrow = value.select_dtypes("float32").columns  # Widened through text, 0.1 stays 0.1.
        widened = value.astype(dict.fromkeys(narrow, str)).astype(dict.fromkeys(narrow, float))
        return Rows(widened.to_dict("records"))
    if isinstance(value, Iterable) and not isinstance(value, Mapping | bytes):
        return Rows(list(value) if isinstance(value, Iterator) else value)
    raise ValueError(f"should be a file, a folder, a hub id, a list of rows or false, not {type(value).__name__}.")


RowSource = Annotated[str | Rows | bool | None, PlainValidator(_as_source)]
"""A file, a folder, `owner/name[:config[:split]]` on the hub, rows from Python, or false for no rows."""


def locate(source: str, layout: Hub, split: Split, setting: str) -> Hub | list[Path]:
    """What a setting's text stands for, found without a download. `layout` says how the task's data is laid out."""
    path = Path(source)
    if path.is_dir():
        return replace(layout, id=source) if _has_card(path) and not layout.files else _files_in(path, layout, split)
    if path.exists():
        return [path]
    if (match := _HUB_ID.fullmatch(source)) and suffix_of(path) not in SUFFIXES and not source.startswith("."):
        config = layout.config if match["config"] is None else match["config"] or None
        return replace(layout, id=match["id"], config=config, split=match["split"] or layout.split)
    if source.startswith("<Python object"):
        raise EtudeError(f"{setting} was given as rows from Python, which a recipe does not store. Set it again.")
    match_name = nearest(path.name, (other.name for other in path.parent.glob("*")))
    hint = f"Did you mean '{match_name}'?" if match_name else "Give a file, a folder or a hub id (owner/name)."
    raise EtudeError(f"{setting}: {source} does not exist. {hint}")


def read(source: Hub | list[Path] | Rows, columns: Collection[str], setting: str) -> Iterator[PlacedRow]:
    match source:
        case Rows(rows) if getattr(rows, "format", {}).get("type", "") is None:  # A `Dataset` without a transform.
            yield from _dataset_rows(rows, setting)
        case Rows():
            yield from numbered(source.rows, setting)
        case Hub():
            yield from _hub_rows(source, columns, setting)
        case _:
            for path in source:
                yield from read_rows(path, columns)


def is_training_split(source: Hub | list[Path], given: str) -> bool:
    """Whether the folder or hub id `given` led to rows named as training rows. A single file's name says nothing."""
    if isinstance(source, Hub):
        return source.split == "train"
    names = [file.relative_to(given).as_posix() for file in source]
    return all(_mentions(name, "train") and not _mentions(name, "test") for name in names)


def _has_card(folder: Path) -> bool:
    """Whether the folder is a copy from the hub whose README says which files make which split."""
    card = folder / "README.md"
    return card.is_file() and b"\nconfigs:" in card.read_bytes()


def _files_in(folder: Path, layout: Hub, split: Split) -> list[Path]:
    """The files named after the split, or else after the hub's name for it, or all if none is named after any."""
    if layout.config and (folder / layout.config).is_dir():
        folder /= layout.config
    found = (layout.files and list(folder.glob(layout.files))) or folder.rglob("*")
    names = {file: file.relative_to(folder).as_posix() for file in sorted(found) if suffix_of(file) in SUFFIXES}
    names = {file: name for file, name in names.items() if not re.search(r"(^|/)(\.|~\$)", name)}
    if not names:
        raise EtudeError(f"The folder {folder} has no file of rows ({', '.join(SUFFIXES)}).")

    def named(*words: str) -> list[Path]:
        return [file for file, name in names.items() if _mentions(name, *words)]

    # A task is evaluated on a validation split because its test split has no labels.
    labelled = named("validation", "val") if layout.split == "validation" else []
    files = labelled or named(split) or named(*layout.split.split("+"))
    if not files and (others := named(*_SPLIT_NAMES)):
        raise EtudeError(f"The folder {folder} has no file for the {split} split. Name one, such as {others[0]}.")
    files = files or list(names)
    # Configurations can lie side by side, as gpqa_main.csv and gpqa_diamond.csv do.
    return [file for file in files if layout.config and _mentions(names[file], layout.config)] or files


def _mentions(name: str, *words: str) -> bool:
    return any(re.search(rf"(?<![a-z]){re.escape(word)}(?![a-z])", name, re.IGNORECASE) for word in words)


def _hub_rows(hub: Hub, columns: Collection[str], setting: str) -> Iterator[PlacedRow]:
    # The hub's libraries retry for half a minute before they look in the cache, so ask once and then tell them.
    unreachable = None if Path(hub.id).is_dir() else _why_unreachable(hub.id)
    try:
        rows = _hub_files(hub, columns, setting, bool(unreachable)) if hub.files else _hub_split(hub, bool(unreachable))
    except Exception as error:  # These libraries and their HTTP client share no class of errors.
        cause = str(unreachable or error).strip().partition("\n")[0]
        raise EtudeError(
            f"Cannot load the data set {hub.id}: {cause}\n"
            f"Check the name, the connection and, if it is gated, `hf auth login`; or set {setting} to a local copy."
        ) from error
    yield from rows


def _why_unreachable(repository: str) -> Exception | None:
    import huggingface_hub

    try:
        huggingface_hub.HfApi().dataset_info(repository, timeout=_HUB_SECONDS, expand=["sha"])
    except Exception as error:
        return error
    return None


def _hub_files(hub: Hub, columns: Collection[str], setting: str, offline: bool) -> Iterator[PlacedRow]:
    from huggingface_hub import snapshot_download

    assert hub.files
    folder = snapshot_download(hub.id, repo_type="dataset", allow_patterns=hub.files, local_files_only=offline)
    return read(sorted(Path(folder).glob(hub.files)), columns, setting)


def _hub_split(hub: Hub, offline: bool) -> Iterator[PlacedRow]:
    import datasets

    was_offline = datasets.config.HF_HUB_OFFLINE
    datasets.config.HF_HUB_OFFLINE = was_offline or offline
    try:
        table = datasets.load_dataset(hub.id, hub.config, split=hub.split)
    finally:
        datasets.config.HF_HUB_OFFLINE = was_offline
    return _dataset_rows(table, f"{hub.id} ({hub.split})")


def _dataset_rows(dataset: Any, name: str) -> Iterator[PlacedRow]:
    return arrow_rows(dataset.with_format("arrow").iter(256), name)
