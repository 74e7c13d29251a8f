"""The agent's opening messages, from Jinja templates that are given what OpenHands gives its own."""

import functools
from pathlib import Path

import jinja2
from jinja2.sandbox import SandboxedEnvironment

from etude.core.errors import EtudeError
from etude.core.records import Row
from etude.data.text import read_text
from etude.sandbox.layout import WORKSPACE

SHIPPED = Path(__file__).with_name("templates")
_SHOWN = ("problem_statement", "repo")
"""All of a row that a template can reach."""


class _Unprintable(jinja2.Undefined):
    """A missing value can be tested and given a default, but a misspelt one must not leave the issue out."""

    __str__ = jinja2.Undefined._fail_with_undefined_error


def render(template: Path, row: Row) -> str:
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
