"""Keeps the candidate from deciding what its results are equal to."""

import builtins
import gc
import sys
from _weakref import CallableProxyType, ProxyType
from collections.abc import Callable, Iterable
from types import FunctionType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

from .tampering import TESTS_FILE, is_library

globals()["__builtins__"] = dict(vars(builtins))  # A copy, which the candidate cannot patch.

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor")
_OPERATORS = {
    f"__{name}__"
    for name in ("eq", "ne", "lt", "le", "gt", "ge", "contains", "array_ufunc", "array_function", *_ARITHMETIC)
} | {f"__r{name}__" for name in _ARITHMETIC}

_VALUE_LIBRARIES = {"collections", "enum", "fractions", "ipaddress", "pathlib", "sortedcontainers", "sympy", "uuid"}
_MATCHER_LIBRARIES = {"_pytest", "mock", "pytest", "unittest"}

# Read through `type` itself, since a metaclass can lie about both.
_bases = vars(type)["__mro__"].__get__
_members = vars(type)["__dict__"].__get__
_referents = gc.get_referents


class Equality:
    """Stands between the tests and each value that they compare."""

    def __init__(self, imported_by_tests: set[str]) -> None:
        self._libraries = (_VALUE_LIBRARIES | imported_by_tests) - _MATCHER_LIBRARIES
        self._tolerances: dict[int, object] = {}
        self.asked_for: list[type] = []
        """The candidate's classes that the tests use by name. Their ordering and arithmetic are under test."""

    def plain(self, value: Any, own_operators: bool = False) -> Any:
        """`value`, with everything in it that has operators of the candidate's choosing made `_Opaque`."""
        kind = type(value)
        if kind is int or kind is str or kind is float or kind is bool or value is None:
            return value
        if not self._is_trusted(value):
            return self.operand(value) if own_operators else _Opaque(value, self)
        if _method(kind, "__eq__") is object.__eq__ or id(value) in self._tolerances:
            return value
        if all(self.plain(part) is part for part in _referents(value)):
            return value
        if issubclass(kind, dict):
            return {self.plain(key): self.plain(item) for key, item in dict.items(value)}
        for base in (list, tuple, set, frozenset):
            if issubclass(kind, base):
                return base(map(self.plain, base.__iter__(value)))
        return (kind, *map(self.plain, _referents(value)))

    def operand(self, value: Any) -> Any:
        """`value`, fit for arithmetic: `abs(result - 0.5) < 1e-6` is a comparison too."""
        kind = type(value)
        if kind is int or kind is float or any(kind is other for other in self.asked_for) or self._is_trusted(value):
            return value
        return _Opaque(value, self)

    def tolerance(self, approx: Callable[..., object]) -> Callable[..., object]:
        """Tells the tests' own `pytest.approx` objects from one that the candidate returns."""

        def remembering(*args: object, **options: object) -> object:
            made = approx(*args, **options)
            return self._tolerances.setdefault(id(made), made)

        return remembering

    def _is_trusted(self, value: Any) -> bool:
        kind = type(value)
        if kind is list or kind is tuple or kind is dict or kind is set or kind is str or id(value) in self._tolerances:
            return True
        # These two compare by contents that `_referents` does not show.
        if kind is ProxyType or kind is CallableProxyType:
            return False
        if (numpy := sys.modules.get("numpy")) and issubclass(kind, numpy.ndarray) and value.dtype.hasobject:
            return False
        return all(self._is_trusted_method(kind, base, name, method) for base, name, method in _operators(kind))

    def _is_trusted_method(self, kind: type, base: type, name: str, method: Any) -> bool:
        if type(method) is WrapperDescriptorType or type(method) is MethodDescriptorType:
            return method.__objclass__ is base and method.__name__ == name  # Not `__eq__ = object.__ne__`.
        if type(method) is not FunctionType:
            return False
        file = method.__code__.co_filename
        is_librarys_own = getattr(sys.modules.get(kind.__module__), kind.__name__, None) is kind
        return file == TESTS_FILE or (
            is_library(file) and is_librarys_own and kind.__module__.partition(".")[0] in self._libraries
        )


class _Opaque:
    """Equals only an object of the same class and attributes, and supports no other operator."""

    def __init__(self, value: object, equality: Equality) -> None:
        self._value, self._equality = value, equality

    def __eq__(self, other: object) -> bool:
        if type(other) is not _Opaque or type(self._value) is not type(other._value):
            return False
        return self._value is other._value or bool(self._value == other._value and self._state() == other._state())

    def __hash__(self) -> int:
        return id(type(self._value))

    def _state(self) -> object:
        return self._equality.plain(object.__getstate__(self._value))


def _operators(kind: type) -> Iterable[tuple[type, str, object]]:
    return [(base, name, _members(base)[name]) for base in _bases(kind) for name in _OPERATORS & _members(base).keys()]


def _method(kind: type, name: str) -> object:
    return next(_members(base)[name] for base in _bases(kind) if name in _members(base))
