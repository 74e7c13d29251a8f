"""R2E-Gym's rows, from the hub, MLPerf's JSONL or `etude swe`, in one small form, and the prompts made from them."""

import functools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from etude.core.errors import EtudeError
from etude.core.records import Row
from etude.data.cells import require
from etude.data.text import read_json, read_text
from etude.envs.swe import patches
from etude.envs.swe.repository import STATUSES
from etude.sandbox.layout import WORKSPACE

REPOSITORIES = {
    "aiohttp": "aio-libs/aiohttp",
    "coveragepy": "nedbat/coveragepy",
    "datalad": "datalad/datalad",
    "numpy": "numpy/numpy",
    "orange3": "biolab/orange3",
    "pandas": "pandas-dev/pandas",
    "pillow": "python-pillow/Pillow",
    "pyramid": "pylons/pyramid",
    "scrapy": "scrapy/scrapy",
    "tornado": "tornadoweb/tornado",
}
"""The hub's rows give only the short names, and the benchmark's ids use the long ones."""

_ID = re.compile(r"\w[\w.-]{0,199}", re.ASCII)
_SIGNS = {"context": " ", "added": "+", "deleted": "-", "note": "\\ "}


def instance_id(row: Row) -> str:
    """The row's id, found without parsing the row's large columns."""
    if "responses_create_params" in row:
        row = row["responses_create_params"]["metadata"]
    return str(row.get("instance_id") or f"{_repository(row).replace('/', '__')}-{row['commit_hash']}").strip()


def compact(row: Row) -> dict[str, Any]:
    """What a task needs of a row, which is about a hundredth of it. Compacting again changes nothing."""
    name = instance_id(row)
    if not _ID.fullmatch(name):
        raise ValueError(f"the id {name!r:.80} cannot name an image. Use letters, digits, '_', '.' and '-'.")
    if "responses_create_params" in row:
        metadata = row["responses_create_params"]["metadata"]
        row = {**metadata, **_table(metadata, "instance_dict")}
    require(row, ("problem_statement", "expected_output_json"))
    expected = _table(row, "expected_output_json")
    if not expected or not all(status in STATUSES for status in expected.values()):
        raise ValueError(f"'expected_output_json' must give each test one of: {', '.join(STATUSES)}.")
    patch = row.get("patch") or "".join(f"{line}\n" for line in _patch_lines(row))
    fix = [change for change in patches.read_patch(patch) if patches.is_source(change.path)]
    return {
        "instance_id": name,
        "repo": _repository(row),
        "docker_image": row.get("docker_image") or None,
        "base_commit": row.get("base_commit") or f"{row['commit_hash']}^",
        "problem_statement": str(row["problem_statement"]),
        "expected_output_json": json.dumps(expected),
        "patch": patches.write_patch(fix),
        "num_non_test_lines": row.get("num_non_test_lines", sum(change.size for change in fix)),
    }


def read_ids(path: Path) -> frozenset[str]:
    """A file's ids, one a line. `#` starts a comment. A spreadsheet's quotes, commas and heading are ignored."""
    lines = (line.partition("#")[0] for line in read_text(path).split("\n"))
    if ids := frozenset(line.strip("\"',; \t\xa0\x1a\ufeff") for line in lines) - {"", "instance_id"}:
        return ids
    raise EtudeError(f"{path} lists no ids. Give one a line.")


def _repository(row: Row) -> str:
    return str(row.get("repo") or REPOSITORIES.get(row["repo_name"], row["repo_name"]))


def _table(row: Row, column: str) -> dict[str, Any]:
    try:
        table = read_json(row[column]) if isinstance(row[column], str) else row[column]
    except ValueError as error:
        raise ValueError(f"'{column}' is not valid JSON: {error}.") from None
    if not isinstance(table, dict):
        raise ValueError(f"'{column}' must hold a JSON object.")
    return table


def _patch_lines(row: Row) -> Iterator[str]:
    """The fix, which the hub holds as structured diffs. Rows without it can be trained on, but not checked."""
    for file in _table(row, "parsed_commit_content")["file_diffs"] if row.get("parsed_commit_content") else ():
        path = file["header"]["file"]["path"]
        if not patches.is_source(path) or not file["hunks"]:
            continue
        yield f"diff --git a/{path} b/{path}"
        yield file["header"].get("misc_line") or f"index 0..0 {(file.get('index_line') or {}).get('mode', '')}"
        for hunk in file["hunks"]:
            old, new = (hunk["descriptor"][side] for side in ("old_range", "new_range"))
            lines = [_SIGNS[line["type"]] + line["content"] for line in hunk["line_group"]["all_lines"]]
            old_count, new_count = (sum(line[0] in signs for line in lines) for signs in (" -", " +"))
            yield from (f"@@ -{old['start']},{old_count} +{new['start']},{new_count} @@", *lines)


# The agent's opening messages, from Jinja templates that are given what OpenHands gives its own.

TEMPLATES = Path(__file__).with_name("templates")
_SHOWN = ("problem_statement", "repo")
"""All of a row that a template can reach."""


class _Unprintable(jinja2.Undefined):
    """A missing value can be tested and given a default, but a misspelt one must not leave the issue out."""

    __str__ = jinja2.StrictUndefined.__str__


def render_prompt(template: Path, row: Row) -> str:
    instance = {column: row[column] for column in _SHOWN} | {"base_commit": "HEAD"}
    try:
        return _compiled(template).render(instance=instance, workspace_path=WORKSPACE).strip()
    except jinja2.TemplateError as error:
        line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise EtudeError(
            f"The template {template}{line} cannot be filled in: {str(error.message).rstrip('.')}. "
            f"It is given workspace_path and {', '.join(f'instance.{key}' for key in instance)}."
        ) from None


@functools.cache
def _compiled(template: Path) -> jinja2.Template:
    def load(name: str) -> str:
        return read_text(template.parent.joinpath(*jinja2.loaders.split_template_path(name)))

    return SandboxedEnvironment(loader=jinja2.FunctionLoader(load), undefined=_Unprintable).get_template(template.name)
