"""Keeps the candidate away from the tests, the harness and the library functions that they rely on."""

import builtins
import os
import sys
from _thread import get_ident
from collections.abc import Callable
from typing import Any

globals()["__builtins__"] = dict(vars(builtins))  # A copy, which the candidate cannot patch.

TESTS_FILE = "<tests>"

TOOLS = {"cmath", "collections", "fractions", "math", "numpy", "operator", "pytest", "re", "sys", "unittest"}
"""Modules that tests judge with, often without importing them."""

_WATCHED = TOOLS | {"_pytest", "builtins", "pluggy"}
_OFTEN_REPLACED = {"breakpointhook", "excepthook", "exit", "input", "open", "print", "set_trace", "unraisablehook"}

_LIBRARIES = ("<frozen ", *(folder + os.sep for folder in [*sys.path, __file__.rpartition(os.sep)[0]]))
_INTERMEDIARIES = ("/inspect.py", "/ctypes/__init__.py", "/threading.py", "/bdb.py")
_FORBIDDEN_EVENTS = (
    *("sys._getframe", "sys._current_", "sys.settrace", "sys.setprofile", "sys.monitoring", "sys.addaudithook"),
    *("gc.get_", "ctypes."),
)
_FRAME_ATTRIBUTES = {"ag_frame", "cr_frame", "gi_frame", "tb_frame"}


def is_library(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def forbid_introspection() -> None:
    """From now on, only libraries may reach frames, the collector's lists, tracing or raw memory."""
    frame_at, asking = sys._getframe, set()

    def audit(event: str, args: tuple[Any, ...]) -> None:
        is_forbidden = (
            event.startswith(_FORBIDDEN_EVENTS)
            or (event == "object.__getattr__" and args[1] in _FRAME_ATTRIBUTES)
            or (event == "object.__setattr__" and args[1] == "__code__")
        )
        if not is_forbidden or get_ident() in asking:
            return
        asking.add(get_ident())  # Looking up the caller is itself audited.
        try:
            caller = frame_at(1)
            while caller.f_code.co_filename.endswith(_INTERMEDIARIES) and caller.f_back:
                caller = caller.f_back
            file = caller.f_code.co_filename
        finally:
            asking.remove(get_ident())
        if not (is_library(file) or file == TESTS_FILE):
            raise PermissionError(f"{event} is not available to an answer")

    sys.addaudithook(audit)


def watch_tools(*namespaces: dict[str, Any]) -> Callable[[], bool]:
    """A check that no function or method of the tools loaded so far, or of `namespaces`, has been replaced."""
    tables: list[Any] = list(namespaces)
    for name, module in sys.modules.copy().items():
        if name.partition(".")[0] in _WATCHED and name != "_pytest.config":  # pytest patches that one itself.
            classes = [value for value in vars(module).values() if isinstance(value, type) and value.__module__ == name]
            tables += [vars(module), *(vars(kind) for kind in classes if name != "builtins")]
    originals = [
        (table, key, value)
        for table in tables
        for key, value in table.items()
        if callable(value) and key not in _OFTEN_REPLACED
    ]
    return lambda: all(table.get(key) is value for table, key, value in originals)
