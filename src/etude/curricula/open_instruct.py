"""The names and side files of a difficulty map in open-instruct's layout (PR 1694)."""

import re
from collections.abc import Sequence
from typing import Any

from etude.curricula.pass_counts import Columns
from etude.curricula.ranking import Ranked, Ranking

_PRIOR_TAGS = {"empirical_bayes": "eb", "jeffreys": "j", "jeffreys_fallback": "jf"}
_VALUE_TYPES: dict[frozenset[type], str] = {
    frozenset(): "null",
    frozenset({bool}): "bool",
    frozenset({int}): "int64",
    frozenset({float}): "float64",
    frozenset({int, float}): "float64",
    frozenset({str}): "string",
}


def tag(ranking: Ranking, ranked: Ranked) -> str:
    quantile = f"{100 * ranking.posterior_lower_quantile:.8g}".replace(".", "p").replace("-", "m")
    effective = f"e{ranked.bucket_count}" if ranked.bucket_count != ranking.difficulty_buckets else ""
    return f"bbq-{_PRIOR_TAGS[ranked.prior.source]}-q{quantile}-k{ranking.difficulty_buckets}{effective}"


def file_stem(task: str, model: str | None, tag: str) -> str:
    """A long name, such as a model's path, keeps its end."""
    names = (re.sub(r"[:/\\\s\x00-\x1f\ud800-\udfff]", "_", name) for name in (task, model or "unknown-model"))
    return "__".join([*(name.encode()[-96:].decode(errors="ignore") for name in names), tag])


def metadata(
    task: str, model: str | None, ranking: Ranking, ranked: Ranked, columns: Columns, source: dict[str, str | None]
) -> dict[str, Any]:
    """`source` has the input's `dataset_repo_id`, `config_name` and `split`."""
    rows = len(ranked.difficulty_of)
    return {
        "task_name": task,
        "model_name": model,
        "row_count": rows,
        "source_format": {
            **source,
            "kind": "hugging_face_dataset_passrate_rows",
            "instance_id_definition": (
                "dataset_repo_id::row_id_field when a stable row id is available; otherwise dataset_repo_id::row_index"
            ),
            "row_id_field": columns.id,
            "task_field": columns.task,
            "model_field": columns.model,
            "pass_count_field": columns.passes,
            "attempt_count_field": columns.attempts,
            "pass_rate_field": columns.pass_rate,
        },
        "score_processing": {
            "source_field": ",".join(filter(None, (columns.passes, columns.attempts, columns.pass_rate))),
            "output_field": "attempt_scores",
            "normalization": "identity_binary",
            "positive_reward_value": 1.0,
            "supports_binary_difficulty": True,
        },
        "difficulty_generation": {
            **({"rank": "exact"} if ranking.rank == "exact" else {}),
            "method": "beta_binomial_posterior_quantiles",
            "tag": tag(ranking, ranked),
            "beta_prior_requested": ranking.beta_prior,
            "beta_prior_used": ranked.prior._asdict(),
            "posterior_lower_quantile": ranking.posterior_lower_quantile,
            "bucket_count_requested": ranking.difficulty_buckets,
            "bucket_count_effective": ranked.bucket_count,
            "binary_instance_count": rows,
            "nonbinary_instance_count": 0,
            "difficulty_value_field": "difficulty.value",
            "difficulty_value_definition": "1 - difficulty.posterior_lower_bound",
            "bucket_field": "difficulty.bucket_index",
            "bucket_count_field": "difficulty.bucket_count",
            "bucket_ranking_field": "difficulty.expected_quantile",
        },
    }


def schema(values: Sequence[Any]) -> dict[str, Any]:
    """The type of some JSON values, as `datasets` writes its features."""
    present = [value for value in values if value is not None]
    kinds = frozenset(map(type, present))
    if kinds == {dict}:
        keys = dict.fromkeys(key for table in present for key in table)
        return {key: schema([table.get(key) for table in present]) for key in keys}
    if kinds == {list}:
        return {"feature": schema([item for items in present for item in items]), "_type": "List"}
    return {"dtype": _VALUE_TYPES[kinds], "_type": "Value"} if kinds in _VALUE_TYPES else {"_type": "Json"}
