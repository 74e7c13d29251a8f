"""An evaluation's results as text."""

from collections.abc import Sequence

from etude.core.decoding import Decoding
from etude.core.settings import flatten
from etude.report.terminal import percent, printable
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
    return printable("\n".join([*lines, f"{tokens:,} tokens and {passes:,} passes in all."]))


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


def aligned(rows: Sequence[dict[str, str]], labels: int = 1) -> list[str]:
    """The first `labels` columns are set to the left, and figures to the right.

    Leaves out empty columns. Nothing is wrapped or cut to a terminal's width, so that scripts can read it.
    """
    titles = [title for title in rows[0] if any(row[title] for row in rows)]
    table = [titles, *([row[title] or "-" for title in titles] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    return [
        "  ".join([*map(str.ljust, line[:labels], widths), *map(str.rjust, line[labels:], widths[labels:])])
        for line in table
    ]


def _notes(row: Record) -> list[str]:
    cell = Cell(row["step"], row["max_tokens"], row["task"], row["block_size"])
    of_all = f"of {row['problems']} problems"
    notes = (
        (row["metrics"].get("approximate"), "{:.0%} of the verdicts are approximate (~): right answers can be missed."),
        (row["overlap"], f"{{}} {of_all} are also in the run's training rows."),
        (row["long_prompts"], f"{{}} {of_all} fill the model's context, and count as wrong."),
        (row["verifier_errors"], "the verifier broke on {} attempts, which are left out. --retry redoes them."),
    )
    return [f"{cell}: {note.format(value)}" for value, note in notes if value]
