"""Guru: 92K problems in six domains, each with its own prompt and kind of answer (Cheng et al. 2025)."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, Literal, Self, get_args

from pydantic import Field, model_validator

from etude.core.errors import EtudeError
from etude.core.records import Prompt, Row, Split, Verdict
from etude.data.cells import is_blank
from etude.data.messages import messages_of
from etude.data.sources import Hub
from etude.sandbox.programs import Sandbox
from etude.tasks.dataset import DatasetTask
from etude.tasks.named.code import dedented
from etude.verifiers import code, maths, structures
from etude.verifiers.answers import find_answer, find_fenced
from etude.verifiers.judge import Judge
from etude.verifiers.notation import plain

Domain = Literal["math", "code", "logic", "simulation", "table", "science"]

# By the start of `data_source`. The ARC-AGI rows say "simulation", but Guru counts them as logic.
_DOMAINS: dict[str, Domain] = {
    "math": "math",
    "codegen": "code",
    "logic__zebra_puzzle": "logic",
    "logic__ordering_puzzle": "logic",
    "logic__graph": "logic",
    "simulation__arcagi": "logic",
    "simulation__barc": "logic",
    "simulation__codeio": "simulation",
    "table": "table",
    "stem_web": "science",
}


class Guru(DatasetTask):
    name: str = "guru"
    columns: ClassVar[tuple[str, ...]] = ("data_source", "prompt", "reward_model")
    partial_metric: ClassVar[str] = "partial"

    domains: tuple[Domain, ...] = Field(get_args(Domain), min_length=1)
    """The domains whose rows are used."""
    science_judge: Judge | None = None
    """A model that decides whether a science answer means the same as the gold."""
    approximate: bool = True
    """Whether to use rows on which a right answer can be missed: input prediction, and science without a judge."""
    sandbox: Sandbox = Sandbox()
    """The limits under which code runs."""

    def default_source(self, split: Split) -> Hub | None:
        return Hub("LLM360/guru-RL-92k", files="train/*.parquet") if split == "train" else None

    def domain(self, row: Row) -> str:
        return f"guru_{_DOMAINS[_kind(row)]}"

    def keep(self, row: Row, split: Split) -> bool:
        return _DOMAINS[_kind(row)] in self.domains and (self.approximate or not self._is_approximate(row))

    def check_row(self, row: Row) -> None:
        _gold(row)
        _asked(row)

    def question(self, row: Row) -> Prompt:
        return messages_of(row["prompt"])

    def grade(self, completion: str, row: Row) -> Verdict:
        verdict = self._assess(completion, row)
        verdict = verdict if isinstance(verdict, Verdict) else Verdict.of(verdict)
        return replace(verdict, metrics={**verdict.metrics, "approximate": float(self._is_approximate(row))})

    def check(self) -> None:
        super().check()
        if "code" in self.domains and (self.train is not False or self.test):
            self.sandbox.check()
        if self.science_judge:
            self.science_judge.check()

    @model_validator(mode="after")
    def _refuse_idle_domain_settings(self) -> Self:
        for key, domain in (("science_judge", "science"), ("sandbox", "code")):
            if domain not in self.domains and self.is_changed(key):
                raise ValueError(f"domains leaves out {domain}, so {key} would do nothing. Remove it.")
        return self

    def _is_approximate(self, row: Row) -> bool:
        if (kind := _kind(row)) == "simulation__codeio":
            return str(_gold(row)).lstrip("{ \n\"'").startswith("input")
        return kind == "stem_web" and self.science_judge is None

    def _assess(self, completion: str, row: Row) -> Verdict | bool:
        gold = _gold(row)
        match _kind(row):
            case "math":
                return maths.is_correct(completion, str(gold), _asked(row))
            case "codegen":
                return self._run(completion, gold, (row.get("extra_info") or {}).get("prefix") or "")
            case "logic__zebra_puzzle":
                return structures.judge_table(completion, gold)
            case "logic__ordering_puzzle":
                return structures.same_order(completion, gold)
            case "logic__graph":
                return structures.same_word(completion, gold)
            case "simulation__arcagi" | "simulation__barc":
                return structures.same_grid(completion, gold)
            case "simulation__codeio":
                return structures.same_prediction(completion, gold)
            case "table":
                return structures.same_values(completion, gold, _asked(row))
        return self._means_the_same(find_answer(completion), str(gold), _asked(row))

    def _run(self, completion: str, gold: Any, prefix: str) -> Verdict:
        tests = structures.read_gold(gold, Mapping)
        if (program := find_fenced(completion)) is None:
            return Verdict(False, 0.0, {"partial": 0.0})
        if tests.get("functional"):
            count = code.run_tests(self.sandbox, dedented(program), tests["functional"], prefix)
        else:
            inputs, outputs = (list(map(_as_stream, tests[key])) for key in ("inputs", "outputs"))
            # Guru's own verifier takes yes and no in any case, and its rows were filtered by that rule.
            count = code.run_cases(self.sandbox, f"{prefix}\n{dedented(program)}", inputs, outputs, ("yes", "no"))
        return Verdict(count.correct, float(count.correct), {"partial": count.share})

    def _means_the_same(self, answer: str | None, gold: str, question: str) -> bool:
        if answer is None:
            return False
        if plain(answer).casefold() == plain(gold).casefold():
            return True
        if self.science_judge:
            return self.science_judge.accepts(question, gold, answer)
        try:
            return _names_in(answer) <= _names_in(gold) and maths.equal(answer, gold, question)
        except EtudeError:  # The gold is prose, and has been compared as such.
            return False


def _kind(row: Row) -> str:
    source = str(row["data_source"])
    for prefix in _DOMAINS:
        if source.startswith(prefix):
            return prefix
    raise ValueError(f"the data_source {source!r:.80} has no verifier. It must start with: {', '.join(_DOMAINS)}.")


def _gold(row: Row) -> Any:
    match row["reward_model"]:
        case {"ground_truth": gold} if not is_blank(gold):
            return gold
    raise ValueError("'reward_model' must hold a 'ground_truth'.")


def _asked(row: Row) -> str:
    """The last user message."""
    for message in reversed(messages_of(row.get("prompt", ""))):
        match message:
            case {"role": "user", "content": str(content)}:
                return content
    raise ValueError("'prompt' must be text, or a list of messages with one from the user.")


def _names_in(answer: str) -> set[str]:
    """A value's units and variables. The maths rule ignores units, and alone would take 5 g for 5 kg."""
    return set(re.findall(r"(?<![\\\w])[^\W\d_]+|(?<=\d)[^\W\d_]+", plain(answer).rpartition("=")[2]))


def _as_stream(value: Any) -> str:
    """Some test cases are lists of lines."""
    return "\n".join(map(str, value)) + "\n" if isinstance(value, list) else str(value)
