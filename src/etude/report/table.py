"""An evaluation's results as text."""

from collections.abc import Iterator, Sequence

from etude.core.decoding import Decoding
from etude.core.settings import flatten
from etude.core.wording import aligned, counted, percent, printable
from etude.runs.evaluation import Cell
from etude.runs.logs import Record

BENCHMARK_METRICS = {"per_cell": "per cell", "per_person": "per person"}


def describe(settings: Record, rows: Sequence[Record], skipped: Sequence[str]) -> str:
    """The model and how its decoding departs from the defaults, a line for each row, and notes on the figures."""
    model, sampling, usual = settings["model"], flatten(settings["sampling"]), flatten(Decoding().to_table())
    decoding = {key: value for key, value in sampling.items() if key == "temperature" or value != usual.get(key)}
    decoding |= {f"blocks.{key}": value for key, value in settings["blocks"].items() if value != "fixed"}
    decoding |= {key: settings[key] for key in ("samples", "seed")}
    kind = "training" if settings["split"] == "train" else "held-out"
    lines = [
        f"model: {model['name']} ({model.get('dtype') or settings['endpoint']['model']})",
        f"decoding: {' '.join(f'{key}={value}' for key, value in decoding.items())}",
        *["split: train"] * (settings["split"] == "train"),
        "",
        *aligned([_columns(row) for row in rows]),
        "",
        *(note for row in rows for note in _notes(row)),
        *(f"{task} was left out: it has no {kind} rows." for task in skipped),
    ]
    tokens, passes = (sum(row[key] for row in rows) for key in ("total_tokens", "total_passes"))
    totals = f"{counted(tokens, 'token')} and {counted(passes, 'pass', 'passes')} in all."
    return printable("\n".join([*lines, totals]))


def _columns(row: Record) -> dict[str, str]:
    samples, metrics = row["samples"], row["metrics"]
    return {
        "task": row["task"],
        "step": "" if row["step"] is None else str(row["step"]),
        "max tokens": str(row["max_tokens"]),
        "block size": str(row["block_size"] or ""),
        "problems": str(row["problems"]),
        "pass@1": ("~" if metrics.get("approximate") else "") + percent(row["pass@1"]),
        "95% interval": "-".join(map(percent, row["interval"] or [None])),
        **{key: percent(row[key]) for key in (f"pass@{samples}", f"pass^{samples}") if samples > 1},
        **{title: percent(metrics[key]) if key in metrics else "" for key, title in BENCHMARK_METRICS.items()},
        "turns": f"{metrics['turns']:.1f}" if "turns" in metrics else "",
        "tokens": f"{row['length']:.1f}",
        "passes": f"{row['passes']:.1f}",
        "truncated": percent(row["truncated"]),
        "errors": str(row["verifier_errors"]),
    }


def _notes(row: Record) -> Iterator[str]:
    cell, problems = Cell(row["step"], row["max_tokens"], row["task"], row["block_size"]), row["problems"]
    if share := row["metrics"].get("approximate"):
        yield f"{cell}: {share:.0%} of the verdicts are approximate (~): right answers can be missed."
    if count := row["overlap"]:
        yield f"{cell}: the run's training rows hold {count} of {counted(problems, 'problem')}."
    if count := row["long_prompts"]:
        yield f"{cell}: {count} of {counted(problems, 'problem')} filled the model's context, which counts as wrong."
    if count := row["verifier_errors"]:
        yield f"{cell}: the verifier broke on {counted(count, 'attempt')}. These are left out, and --retry redoes them."
