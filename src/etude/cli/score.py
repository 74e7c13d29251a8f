"""`etude score`."""

import json
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import typer


def score(
    file: Annotated[Path, typer.Argument(help='Lines of {"task", "row", "completion"}, or - for standard input.')],
    jobs: Annotated[int | None, typer.Option(min=1, help="Verifiers at once.", show_default="one a core")] = None,
) -> None:
    """Judge completions: one line of {"correct", "score"} for each, in order."""
    from etude.core.rows import json_rows, read_rows
    from etude.core.text import decoded
    from etude.workflows.score import score as judge

    total, correct, errors = 0, 0, Counter[str]()
    with ExitStack() as stack:
        if str(file) == "-":
            cases = json_rows(stack.enter_context(decoded(sys.stdin.buffer, "standard input")), "standard input")
        else:
            cases = read_rows(file, default=".jsonl")
        for verdict in judge(cases, jobs):
            line: dict[str, Any] = {"correct": verdict.correct, "score": verdict.score}
            if verdict.metrics:
                line["metrics"] = dict(verdict.metrics)
            if verdict.error is not None:
                line["error"] = verdict.error
                errors[verdict.error] += 1
            total, correct = total + 1, correct + verdict.correct
            print(json.dumps(line), flush=True)

    print(f"{correct} of {total - errors.total()} correct.", file=sys.stderr)
    if errors:
        [(commonest, count)] = errors.most_common(1)
        print(f"The verifier broke on {errors.total()} more; {count} with {commonest!r}.", file=sys.stderr)
