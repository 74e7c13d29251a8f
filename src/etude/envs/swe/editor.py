"""The agent's editor. It reads and writes only through the sandbox, so no path or link can lead it elsewhere."""

import shlex
from collections import defaultdict
from typing import TypeVar

from etude.data.paths import nameable
from etude.envs.swe.tools import Edit
from etude.sandbox.session import Session

Value = TypeVar("Value")

_CONTEXT_LINES = 4
_IS_FOLDER = 3
_LIST = 'printf "%s\\n" "$path"; find -H "$path" -mindepth 1 -maxdepth 2 -name ".*" -prune -o -print | sort'


class RefusalError(Exception):
    """Why a tool did nothing, in words for the policy."""


class Editor:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._history: defaultdict[str, list[str | None]] = defaultdict(list)
        """Each file's earlier contents, with None for its absence."""

    async def apply(self, edit: Edit) -> str:
        try:
            path = nameable(edit.path)  # bash's patterns take quadratic time on a long one
        except ValueError as error:
            raise RefusalError(str(error)) from None
        if not path.startswith("/"):
            raise RefusalError(f"The path must be absolute, and {path!r} is not.")
        if edit.command == "create":
            return await self._create(path, _given(edit.file_text, "file_text"))
        if edit.command == "undo_edit":
            return await self._undo(path)
        content = await self._read(path)
        if content is None:
            if edit.command != "view" or edit.view_range:
                raise RefusalError(f"{path} is a folder. It can only be viewed, and without view_range.")
            return await self._run(_LIST, path)
        is_crlf = 0 < content.count("\r\n") == content.count("\n")
        text = content.replace("\r\n", "\n") if is_crlf else content
        if edit.command == "view":
            return _view(text, edit.view_range)
        start, end, new = _insertion(text, edit) if edit.command == "insert" else _replacement(text, edit)
        edited = text[:start] + new + text[end:]
        await self._run('cat >"$path"', path, edited.replace("\n", "\r\n") if is_crlf else edited)
        self._history[path].append(content)
        first = text.count("\n", 0, start) + 1
        around = _numbered(edited, max(1, first - _CONTEXT_LINES), first + new.count("\n") + _CONTEXT_LINES)
        return f"Edited {path}. That part now reads:\n{around}"

    async def _create(self, path: str, text: str) -> str:
        refusal = '[[ -e $path ]] && echo "$path exists. Change it with str_replace or insert." && exit 1'
        await self._run(f'{refusal}; mkdir -p "${{path%/*}}/" && cat >"$path"', path, text)
        self._history[path].append(None)
        return f"Created {path}."

    async def _undo(self, path: str) -> str:
        if not self._history[path]:
            raise RefusalError(f"This tool has made no change to {path} that it could undo.")
        before = self._history[path][-1]
        await self._run('rm -f "$path"' if before is None else 'cat >"$path"', path, before or "")
        self._history[path].pop()
        return f"Undid the last change to {path}."

    async def _read(self, path: str) -> str | None:
        """The file's content, or None for a folder."""
        script = f'path={shlex.quote(path)}; [[ -d $path ]] && exit {_IS_FOLDER}; [[ -f $path ]] && exec cat "$path"'
        content, status = await self._session.run(script)
        if status == _IS_FOLDER:
            return None
        if status == "too much output" or "\0" in content:
            raise RefusalError(f"{path} is too large for this tool, or is not text. Use the shell.")
        if status != 0:
            raise RefusalError(content or f"There is no file {path}.")
        return content

    async def _run(self, script: str, path: str, stdin: str = "") -> str:
        output, status = await self._session.run(f"path={shlex.quote(path)}; {script}", stdin)
        if status != 0:
            raise RefusalError(output or f"That failed ({status}).")
        return output


def _given(value: Value | None, name: str) -> Value:
    if value is None:
        raise RefusalError(f"This command needs {name}.")
    return value


def _lines(text: str) -> list[str]:
    """The lines as `cat -n` counts them, which `splitlines` does not."""
    return text.removesuffix("\n").split("\n") if text else []


def _numbered(text: str, first: int, last: int) -> str:
    return "\n".join(f"{number:6}\t{line}" for number, line in enumerate(_lines(text)[first - 1 : last], first))


def _view(text: str, span: list[int] | None) -> str:
    count = len(_lines(text))
    match span:
        case None | []:
            return _numbered(text, 1, count)
        case [first, last] if 1 <= first <= count and (last == -1 or last >= first):
            return _numbered(text, first, count if last == -1 else last)
    raise RefusalError(f"view_range must be [first, last], starting within the file's {count} lines.")


def _replacement(text: str, edit: Edit) -> tuple[int, int, str]:
    old, new = _given(edit.old_str or None, "old_str"), edit.new_str or ""
    if (start := text.find(old)) < 0:
        raise RefusalError(f"old_str does not occur in {edit.path}. It must match exactly, white space included.")
    if (again := text.find(old, start + 1)) >= 0:
        first, second = (text.count("\n", 0, place) + 1 for place in (start, again))
        raise RefusalError(f"old_str occurs more than once, as in lines {first} and {second}. Give more of the text.")
    if old == new:
        raise RefusalError("new_str is the same as old_str, so nothing would change.")
    return start, start + len(old), new


def _insertion(text: str, edit: Edit) -> tuple[int, int, str]:
    line, new, lines = _given(edit.insert_line, "insert_line"), _given(edit.new_str, "new_str"), _lines(text)
    if not 0 <= line <= len(lines):
        raise RefusalError(f"insert_line must be from 0 to {len(lines)}.")
    place, new = sum(len(before) + 1 for before in lines[:line]), new.removesuffix("\n")
    return (place, place, f"{new}\n") if place <= len(text) else (len(text), len(text), f"\n{new}")
