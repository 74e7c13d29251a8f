"""Builds a Block-R1 data set: each problem gets the block size at which a teacher most outdoes a student."""

import bisect
import itertools
import json
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from etude.core.errors import EtudeError
from etude.core.wording import aligned, counted, percent, printable
from etude.report.measures import mean
from etude.runs import atomic
from etude.runs.evaluation import EvaluationFolder
from etude.runs.logs import Log, Record

Filter = Literal["lenient", "strict", "none"]
"""Which rows are kept: those whose teacher is no worse at the best size (Block-R1's rule), better there, or all."""

_COUNTS = (
    *("seen_manifest", "kept", "ties", "no_gap"),
    *("skipped_no_orig_idx", "skipped_missing_reward", "skipped_not_a_gt_b", "skipped_duplicate"),
)
_IDENTITY = ("model_a", "model_b", "block_sizes", "filter")


def build(
    teacher: Path, student: Path, out: Path, sizes: Sequence[int] = (), keep: Filter = "lenient", dedup: bool = False
) -> Record:
    """Writes `train.jsonl` and `META.json` from two evaluations' folders, and returns the latter's content.

    Ties go to the first of `sizes`, which by default are all that both evaluations have, smallest first.
    """
    a, b = _Evaluation(teacher), _Evaluation(student)
    sizes = _common_sizes(a, b, sizes)
    if a.max_tokens != b.max_tokens:
        raise EtudeError(f"The teacher had {a.max_tokens} tokens and the student {b.max_tokens}. Give both the same.")
    meta: Record = {"model_a": a.model, "model_b": b.model, "block_sizes": sizes, "filter": keep}
    _refuse_other_content(out, meta)

    domains: dict[str, _Domain] = {}
    for task in a.tasks:
        for name, domain in _label(a, b, task, sizes, keep).items():
            if domains.setdefault(name, domain) is not domain:
                raise EtudeError(f"Two of the tasks in {teacher} have a domain named {name}. Rename one.")
    removed = _drop_duplicates(domains.values()) if dedup else 0
    per_domain = {name: domain.figures(sizes) for name, domain in domains.items()}
    totals = {key: sum(own[key] for own in per_domain.values()) for key in _COUNTS}
    if not totals["kept"]:
        raise EtudeError(
            f"No row is left of {totals['seen_manifest']}: {totals['skipped_not_a_gt_b']} fail the filter, and the "
            "rest lack a row or an attempt. Name the teacher first, and finish both evaluations on the same problems."
        )

    counts = {name: own["best_sizes"] for name, own in per_domain.items()}
    meta |= {
        "datasets": list(domains),
        "datasets_requested": list(domains),
        "require_a_gt_b": keep != "none",
        "samples_a": a.config["samples"],
        "samples_b": b.config["samples"],
        "per_domain": per_domain,
        "total_kept": totals["kept"],
        "total_seen": totals["seen_manifest"],
        "distances": {one: {other: distance(counts[one], counts[other]) for other in counts} for one in counts},
        **({"dedup": {"strategy": "substring_remove_shorter", "total_removed": removed}} if dedup else {}),
    }
    with atomic.replacing(out / "train.jsonl") as draft:
        Log(draft).append(_rows(a, domains))
        atomic.write_text(out / "META.json", json.dumps(meta, indent=2) + "\n")
    return meta


class _Evaluation:
    """One model's evaluation."""

    def __init__(self, path: Path) -> None:
        self.folder = EvaluationFolder(path)
        self.config = self.folder.config()
        self.cells = {(cell.task, cell.block_size): cell for cell in self.folder.cells() if cell.block_size}
        if self.config.get("split") != "train" or not self.cells:
            raise EtudeError(
                f"{path} has no attempts at training rows by block size. Make them with "
                "`etude eval MODEL split=train block_sizes=4,8,16,32,64,128 --out DIR`."
            )
        variants = {(cell.step, cell.max_tokens) for cell in self.folder.cells() if cell.block_size}
        if len(variants) > 1:
            raise EtudeError(f"{path} holds several checkpoints or lengths. Evaluate one in a folder of its own.")
        [(step, self.max_tokens)] = variants
        self.model = self.config["model"]["name"] + ("" if step is None else f" at step {step}")
        self.tasks = list(self.config["tasks"])
        self.sizes = {size for _, size in self.cells}

    def scores(self, task: str, size: int) -> dict[str, dict[int, float]]:
        """The scores by problem and sample. A broken verifier's attempts are no result."""
        scores = defaultdict[str, dict[int, float]](dict)
        if cell := self.cells.get((task, size)):
            for attempt in self.folder.attempts(cell):
                if attempt["error"] is None:
                    scores[attempt["problem"]][attempt["sample"]] = attempt["score"]
        return scores


@dataclass(frozen=True, slots=True)
class _Label:
    """A problem's mean rewards at each block size, and the teacher's lead over the student."""

    problem: str
    text: str | None
    """What deduplication compares."""
    position: int
    index: int
    teacher: dict[int, float]
    student: dict[int, float]
    gaps: dict[int, float]

    @property
    def size(self) -> int:
        return max(self.gaps, key=self.gaps.__getitem__)

    @property
    def gap(self) -> float:
        return max(self.gaps.values())

    def columns(self, domain: str) -> Record:
        return {
            "br1_domain": domain,
            "br1_example_id": f"{domain}:{self.index:06d}",
            "br1_pos": self.position,
            "br1_orig_idx": self.index,
            "br1_best_block_size": self.size,
            "br1_reward_norm_a": self.teacher[self.size],
            "br1_reward_norm_b": self.student[self.size],
            "br1_delta_a_minus_b": self.gap,
            "br1_per_block_reward_a": self.teacher,
            "br1_per_block_reward_b": self.student,
        }


@dataclass
class _Domain:
    task: str
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_COUNTS, 0))
    measured: list[_Label] = field(default_factory=list)
    kept: list[_Label] = field(default_factory=list)

    def figures(self, sizes: Sequence[int]) -> Record:
        return self.counts | {
            "kept": len(self.kept),
            "ties": sum(list(label.gaps.values()).count(label.gap) > 1 for label in self.kept),
            "no_gap": sum(label.gap == 0 for label in self.kept),
            "best_sizes": {str(size): sum(label.size == size for label in self.kept) for size in sizes},
            "mean_reward_a": {str(size): mean(label.teacher[size] for label in self.measured) for size in sizes},
            "mean_reward_b": {str(size): mean(label.student[size] for label in self.measured) for size in sizes},
        }


def _common_sizes(a: _Evaluation, b: _Evaluation, wanted: Sequence[int]) -> list[int]:
    common = sorted(size for size in a.sizes & b.sizes if size)
    sizes = list(dict.fromkeys(wanted)) or common
    if len(sizes) < 2 or not set(sizes) <= set(common):
        raise EtudeError(
            f"Two or more block sizes are needed, all tried by both models. They share {common or 'none'}. "
            "Add others with block_sizes and the same --out."
        )
    return sizes


def _refuse_other_content(out: Path, meta: Record) -> None:
    if not (out / "train.jsonl").exists() and not (out / "META.json").exists():
        return
    with suppress(OSError, ValueError, LookupError, TypeError):
        before = json.loads((out / "META.json").read_bytes())
        if all(before[key] == meta[key] for key in _IDENTITY):
            return
    raise EtudeError(f"{out} holds a data set of other models, sizes or filter. Choose another --out.")


def _label(a: _Evaluation, b: _Evaluation, task: str, sizes: Sequence[int], keep: Filter) -> dict[str, _Domain]:
    domains = defaultdict[str, _Domain](lambda: _Domain(task))
    scores = [{size: side.scores(task, size) for size in sizes} for side in (a, b)]
    for entry in a.folder.manifest(task):
        domain = domains[entry["domain"]]
        position = domain.counts["seen_manifest"]
        domain.counts["seen_manifest"] += 1
        teacher, student = ({size: _rewards(side[size], entry) for size in sizes} for side in scores)
        if "row" not in entry:
            domain.counts["skipped_no_orig_idx"] += 1
        elif not all([*teacher.values(), *student.values()]):
            domain.counts["skipped_missing_reward"] += 1
        else:
            means = ({size: math.fsum(own) / len(own) for size, own in side.items()} for side in (teacher, student))
            gaps = {size: _gap(teacher[size], student[size]) for size in sizes}
            label = _Label(entry["problem"], _text(entry), position, entry["index"], next(means), next(means), gaps)
            domain.measured.append(label)
            if keep == "none" or label.gap > 0 or (label.gap == 0 and keep == "lenient"):
                domain.kept.append(label)
            else:
                domain.counts["skipped_not_a_gt_b"] += 1
    return domains


def _rewards(scores: dict[str, dict[int, float]], entry: Record) -> list[float]:
    return [min(1.0, max(0.0, score / entry["best_score"])) for score in scores.get(entry["problem"], {}).values()]


def _gap(teacher: Sequence[float], student: Sequence[float]) -> float:
    """The difference of the means, with one division, so that 3/3 - 2/3 ties with 1/3 - 0/3."""
    return (math.fsum(teacher) * len(student) - math.fsum(student) * len(teacher)) / (len(teacher) * len(student))


def _text(entry: Record) -> str | None:
    values = (*map(entry["row"].get, ("prompt", "question", "problem", "input")), entry["prompt"])
    return next((value.strip() for value in values if isinstance(value, str) and value.strip()), None)


def _drop_duplicates(domains: Iterable[_Domain]) -> int:
    """Drops each row whose text lies inside another's, or equals an earlier one's. Returns how many."""
    domains = list(domains)
    unwanted = contained(label.text for domain in domains for label in domain.kept if label.text)
    for domain in domains:
        labels, domain.kept = domain.kept, []
        for label in labels:
            if label.text in unwanted:
                domain.counts["skipped_duplicate"] += 1
            else:
                domain.kept.append(label)
                unwanted.update(filter(None, [label.text]))
    return sum(domain.counts["skipped_duplicate"] for domain in domains)


def _rows(teacher: _Evaluation, domains: dict[str, _Domain]) -> Iterator[Record]:
    for task in teacher.tasks:
        labels = {label.problem: label for domain in domains.values() if domain.task == task for label in domain.kept}
        for entry in teacher.folder.manifest(task):
            if label := labels.get(entry["problem"]):
                yield {"prompt": entry["prompt"], **entry["row"], **label.columns(entry["domain"])}


def contained(texts: Iterable[str]) -> set[str]:
    """The texts that lie inside a longer one, found without comparing every pair."""
    ordered = sorted(set(texts))
    inner = {text for text, following in itertools.pairwise(ordered) if following.startswith(text)}
    # None of the rest begins another, so the only one that can begin a suffix is the last that sorts before it.
    outer = [text for text in ordered if text not in inner]
    width = min([32, *map(len, outer)])
    heads = {text[:width] for text in outer}
    for text in outer:
        for start in range(1, len(text) - width + 1):
            if text[start : start + width] in heads:
                candidate = outer[bisect.bisect_right(outer, text[start:]) - 1]
                if text.startswith(candidate, start):
                    inner.add(candidate)
    return inner


# What a Block-R1 data set says about its domains: the sizes that each prefers, and how far apart they are.


def distance(one: Mapping[str, int], other: Mapping[str, int]) -> float | None:
    """The Wasserstein distance between two counts of sizes, with the sizes in order at even steps from 0 to 1."""
    sizes = sorted(one, key=int)
    totals = sum(one.values()), sum(other.values())
    if not all(totals):
        return None
    surplus = itertools.accumulate(one[size] / totals[0] - other[size] / totals[1] for size in sizes[:-1])
    return sum(map(abs, surplus)) / (len(sizes) - 1)


def describe_block_sizes(meta: Record) -> str:
    domains = meta["per_domain"]
    counts = [
        {
            "domain": name,
            "problems": str(own["seen_manifest"]),
            "kept": str(own["kept"]),
            "ties": _share(own["ties"], own["kept"]),
            "no gap": _share(own["no_gap"], own["kept"]),
            "filtered": str(own["skipped_not_a_gt_b"]),
            "incomplete": str(own["skipped_missing_reward"] + own["skipped_no_orig_idx"] or ""),
            "duplicates": str(own["skipped_duplicate"] or ""),
        }
        for name, own in domains.items()
    ]
    sizes = [
        {"block size": f"{name}: {title}", **figures}
        for name, own in domains.items()
        for title, figures in (
            ("teacher's reward", {size: percent(reward) for size, reward in own["mean_reward_a"].items()}),
            ("student's reward", {size: percent(reward) for size, reward in own["mean_reward_b"].items()}),
            ("rows labelled", {size: _share(count, own["kept"]) for size, count in own["best_sizes"].items()}),
        )
    ]
    apart = [
        {"distance": name, **{other: "-" if far is None else f"{far:.3f}" for other, far in row.items()}}
        for name, row in meta["distances"].items()
    ]
    tables = [counts, sizes, *[apart] * (len(domains) > 1)]
    ties = _share(sum(own["ties"] for own in domains.values()), meta["total_kept"])
    total = f"{meta['total_kept']:,} of {counted(meta['total_seen'], 'row')} kept."
    total += f" In {ties} of them sizes tie, and the first in the order above is taken."
    models = f"teacher: {meta['model_a']}\nstudent: {meta['model_b']}"
    return printable("\n\n".join([models, *("\n".join(aligned(table)) for table in tables), total]))


def _share(part: int, whole: int) -> str:
    return percent(part / whole if whole else None)
