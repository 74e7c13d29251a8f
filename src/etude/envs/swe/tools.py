"""The CodeAct agent's tools, under the names and arguments that OpenHands gives them. The docstrings are prompts."""

import functools
import inspect
from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from etude.core.environment import Tool

Risk = Annotated[
    Literal["LOW", "MEDIUM", "HIGH"] | None, Field(description="How much harm the action could do if it went wrong.")
]
Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class Arguments(BaseModel):
    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True, use_attribute_docstrings=True, defer_build=True
    )


class Bash(Arguments):
    """Run a command in a bash shell that keeps its folder and variables between calls.

    A command that stays silent for a while is left running. Then set is_input to send it a line, C-c to interrupt it,
    or nothing to wait for more. Put servers in the background, with their output in a file.
    """

    command: Text
    """The command, or with is_input the text to send."""
    is_input: Literal["true", "false"] = "false"
    """Whether this goes to the command that is still running."""
    timeout: float | None = Field(None, gt=0)
    """Seconds to wait, whether or not the command prints."""
    security_risk: Risk = None

    @field_validator("is_input", mode="before")
    @classmethod
    def _accept_booleans(cls, value: object) -> str:
        return str(value).lower()


class Think(Arguments):
    """Note down your reasoning. Nothing is run or changed."""

    thought: str


class Finish(Arguments):
    """Hand in the work as it stands. This ends the episode."""

    message: str
    """What you did."""


class Step(Arguments):
    id: str
    title: str
    status: Literal["todo", "in_progress", "done"]
    notes: str = ""


class Tracker(Arguments):
    """Keep a list of the steps of a long job."""

    command: Literal["view", "plan"]
    """view shows the list, and plan replaces it."""
    task_list: list[Step] | None = None
    """The whole list, for plan."""


class Edit(Arguments):
    """View, create and edit text files.

    view shows a file with line numbers, or a folder two levels deep. create writes a file that does not exist yet.
    str_replace replaces old_str, which must occur exactly once, white space included. insert adds lines. undo_edit
    takes back the last change made to a file with this tool.
    """

    command: Literal["view", "create", "str_replace", "insert", "undo_edit"]
    path: Text
    """An absolute path."""
    file_text: Text | None = None
    """For create: the content."""
    old_str: Text | None = None
    """For str_replace: the text to replace."""
    new_str: Text | None = None
    """For str_replace: its replacement, if any. For insert: the lines to add."""
    insert_line: int | None = None
    """For insert: the line after which to add them, or 0 for the top."""
    view_range: list[int] | None = None
    """For view: the first and last line, counted from 1. A last line of -1 means the end."""
    security_risk: Risk = None


ToolName = Literal["execute_bash", "think", "finish", "task_tracker", "str_replace_editor"]
ARGUMENTS: dict[str, type[Arguments]] = {
    "execute_bash": Bash,
    "think": Think,
    "finish": Finish,
    "task_tracker": Tracker,
    "str_replace_editor": Edit,
}


@functools.cache
def tool(name: str) -> Tool:
    kind = ARGUMENTS[name]
    schema = kind.model_json_schema()
    parameters = _plain(schema, schema.get("$defs", {}))
    del parameters["description"]
    if "security_risk" in kind.model_fields:
        parameters["required"].append("security_risk")  # As in OpenHands, a call without it runs all the same.
    description = "\n".join(" ".join(part.split()) for part in inspect.cleandoc(kind.__doc__ or "").split("\n\n"))
    return Tool(name, description, parameters, "bash" if kind is Bash else None)


def _plain(schema: dict[str, Any], definitions: dict[str, Any]) -> dict[str, Any]:
    """The schema without pydantic's references, titles and nulls, which cost tokens and confuse chat templates."""
    schema = definitions[schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
    schema = schema | schema.get("anyOf", [{}])[0]
    plain = {key: schema[key] for key in ("type", "description", "enum") if key in schema}
    if "items" in schema:
        plain["items"] = _plain(schema["items"], definitions)
    if "properties" in schema:
        plain["properties"] = {key: _plain(value, definitions) for key, value in schema["properties"].items()}
        plain["required"] = list(schema["required"])
    return plain
