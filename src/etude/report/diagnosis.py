"""Why a run is not learning, from its recent metrics."""

from collections.abc import Iterator, Sequence

from etude.report.measures import mean
from etude.runs.logs import Record

WINDOW = 5
"""Steps to look back over. One step without signal is ordinary."""


def diagnose(steps: Sequence[Record]) -> Iterator[tuple[str, str]]:
    """The name of each fault that these steps show, and a warning with the setting to try."""

    def average(key: str) -> float:
        return mean(step[key] for step in steps if step.get(key) is not None) or 0.0

    def total(key: str) -> int:
        return sum(step[key] for step in steps)

    # A model that starts out wordy may still learn from the few answers that fit.
    if average("truncated") == 1 or (average("truncated") > 0.5 and not average("grad_norm")):
        yield (
            "truncation",
            (
                f"{average('truncated'):.0%} of completions were cut off before they ended, so the verifier sees "
                "unfinished answers. Raise sampling.max_tokens, or ask for shorter answers."
            ),
        )
    if average("no_signal") == 1 and not total("long_prompts"):
        if average("pass_rate") == 1:
            cause = "every answer is right. Use harder problems."
        elif average("pass_rate") == 0:
            cause = (
                "no answer is right. Read the rollouts to see that the verifier accepts the model's format; then try "
                "easier problems, a larger group_size, or SFT first."
            )
        else:
            cause = "each problem is always or never solved. Raise sampling.temperature or group_size."
        yield "no_signal", f"Nothing is being learnt: the rewards in every group are equal, because {cause}"
    elif all(step["grad_norm"] == 0 and not step["nonfinite_updates"] for step in steps):
        yield (
            "empty",
            (
                "Nothing is being learnt: every update was skipped, because no rollout with an advantage was left in "
                "the loss. They were too long, or masked by objective.mask_truncated, max_mismatch or correction."
            ),
        )
    if average("is_oob_ratio") > 0.5:
        yield (
            "mismatch",
            (
                f"{average('is_oob_ratio'):.0%} of the importance weights fell outside their band. Short rollouts in "
                "bfloat16 need a wider one: set objective.correction.low and objective.correction.high."
            ),
        )
    if total("long_prompts"):
        yield "long_prompts", f"{total('long_prompts')} prompts filled the model's context and were left out."
    if total("verifier_errors"):
        yield (
            "verifier_errors",
            (
                f"The verifier broke on {total('verifier_errors')} rollouts, which were left out. "
                "The cause is under `error` in the run's rollouts."
            ),
        )
    if total("nonfinite_updates"):
        yield "nonfinite", f"{total('nonfinite_updates')} updates had no finite gradient. Lower optimizer.lr."
