"""Decides whether a domain has a pass rate, from the verdicts that it has been given."""

from collections.abc import Iterable, Mapping

from etude.core.errors import EtudeError
from etude.core.records import Success, Verdict

State = Mapping[str, Iterable[str]]
"""For each domain, the kinds of verdict seen so far: `correct`, `partial` and `unknown`."""


class Outcomes:
    """A domain has a pass rate unless its reward is on an unknown scale, or gives partial marks and never full ones.

    So a reward of 0 or 1 has one from the start, a rubric from 0 to 0.9 has none, and nor has a reward from 0 to 3.
    """

    def __init__(self, state: State | None = None, prior: State | None = None) -> None:
        """`prior` is the state from an earlier use of the reward. It counts only for rewards that are bare numbers."""
        self._seen = {domain: set(kinds) for domain, kinds in (state or {}).items()}
        self._prior = prior or {}

    def add(self, domain: str, verdict: Verdict) -> None:
        if verdict.error is not None:
            return
        seen = self._seen.setdefault(domain, set())
        if verdict.success is Success.INFERRED:
            seen.update(self._prior.get(domain, ()))
        if verdict.success is Success.UNKNOWN:
            seen.add("unknown")
        elif verdict.correct:
            seen.add("correct")
        elif verdict.success is Success.INFERRED and 0 < verdict.score < 1:
            seen.add("partial")

    def has_pass_rate(self, domain: str) -> bool:
        seen = self._seen.get(domain, set())
        return "unknown" not in seen and ("correct" in seen or "partial" not in seen)

    def without_pass_rate(self) -> list[str]:
        return [domain for domain in sorted(self._seen) if not self.has_pass_rate(domain)]

    def require(self, user: str, is_final: bool = False) -> None:
        """Raises if some domain can no longer get a pass rate. `user` names the feature that needs one."""
        for domain in self.without_pass_rate():
            if is_final or "unknown" in self._seen[domain]:
                raise EtudeError(self.explain(user, domain))

    def explain(self, user: str, domain: str) -> str:
        cause = "is not on a scale of 0 to 1" if "unknown" in self._seen[domain] else "has never reached 1"
        return (
            f"{user} needs to know which answers are right, and the reward of {domain} does not say: it {cause}. "
            "Set task.correct_at to the least reward that counts as right, or return a bool or a Verdict."
        )

    def state_dict(self) -> dict[str, list[str]]:
        return {domain: sorted(kinds) for domain, kinds in self._seen.items()}
