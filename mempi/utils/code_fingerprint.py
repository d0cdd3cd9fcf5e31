"""Telling whether a user's function or class has changed between two runs."""

import ast
import dis
import inspect
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from mempi.errors import is_users_code, is_users_module
from mempi.utils.plain_content import plain_content
from mempi.utils.seeding import digest

CONSTANT = str | int | float | None
PLAIN = CONSTANT | tuple | list | dict | set | frozenset | Path
# A variable that is made with one of these differs in every process, so only its statement counts.
VOLATILE = {"time", "datetime", "uuid", "uuid4", "random", "secrets", "tempfile", "socket", "getpid", "perf_counter"}
WRAPPERS = ("__func__", "fget", "func", "__wrapped__")  # of class methods, properties and cached functions


def code_fingerprint(value: Any) -> str:
    """Covers its code, the user's functions and classes that it reaches, and the constants that those read.

    Of a module's other variables, such as a list or a framework's agent, it covers the statements that make them, as
    their contents may be state. Of an object it covers the class and the plain arguments that it keeps. It cannot see
    into installed libraries, files or services.
    """
    walk = _Walk()
    parts = walk.module(value) if isinstance(value, ModuleType) else walk.parts(value)
    return digest(list(parts), _kept_arguments(getattr(value, "__self__", value)))


class _Walk:
    """Visits each function, class and variable once."""

    def __init__(self) -> None:
        self._seen: set[object] = set()
        self._statements: dict[str, list[ast.stmt]] = {}

    def parts(self, value: Any) -> Iterator[object]:
        if isinstance(value, CONSTANT):
            yield value
        elif isinstance(value, tuple):
            yield [list(self.parts(each)) for each in value]
        elif isinstance(value, partial):
            yield from self.parts((value.func, *value.args, *value.keywords.values()))
        elif inspect.ismethod(value):
            yield from self.parts(value.__self__)
        elif isinstance(value, FunctionType):
            yield from self._function(inspect.unwrap(value)) if self._is_new(id(value)) else ()
        elif inspect.isclass(value):
            yield from self._class(value) if self._is_new(id(value)) else ()
        elif not inspect.ismodule(value):
            for name in WRAPPERS:
                if inspect.getattr_static(value, name, None) is not None:
                    yield from self.parts(getattr(value, name))
            yield from self.parts(type(value))

    def module(self, module: ModuleType) -> Iterator[object]:
        """All that it defines or imports."""
        scope = vars(module)
        yield list(map(ast.dump, self._source(scope)))
        yield from self._variables([name for name in scope if not name.startswith("__")], scope, [])

    def _is_new(self, key: object) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new

    def _class(self, kind: type) -> Iterator[object]:
        for base in kind.__mro__:
            module = inspect.getmodule(base)
            if module and not is_users_module(vars(module)):
                continue
            yield from self._made_by(base.__name__, vars(module) if module else {})  # its attributes, as written
            for name, member in vars(base).items():
                if inspect.isroutine(member) or isinstance(member, property) or name.isupper():
                    yield from self.parts(member)

    def _function(self, function: Any) -> Iterator[object]:
        if not isinstance(function, FunctionType) or not is_users_code(function.__code__, function.__globals__):
            return
        instructions = list(_instructions(function.__code__))
        # Neither comments nor line numbers count, and nor do counters that the function itself sets.
        yield [(each.opname, _argument(each.argval)) for each in instructions]
        yield from self.parts((*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()))

        def names(*operations: str) -> list[str]:
            return list(dict.fromkeys(each.argval for each in instructions if each.opname in operations))

        written = names("STORE_GLOBAL", "STORE_DEREF")
        attributes = names("LOAD_ATTR", "LOAD_METHOD")
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet set
                yield from self.parts(cell.cell_contents) if name not in written else ()
        for name in names("IMPORT_NAME"):  # an import inside the function may not have run yet
            yield from self._file_of(name)
        read = [name for name in names("LOAD_GLOBAL") if name not in written]
        yield from self._variables(read, function.__globals__, attributes)

    def _variables(self, names: Iterable[str], scope: Mapping[str, Any], attributes: list[str]) -> Iterator[object]:
        """Of a module among them, the `attributes` that it has."""
        for name in (each for each in names if each in scope):
            value = scope[name]
            if isinstance(value, ModuleType):
                if is_users_module(vars(value)) and self._is_new((id(value), *attributes)):
                    yield from self._variables(attributes, vars(value), attributes)
                continue
            yield from self._made_by(name, scope)
            if isinstance(value, CONSTANT) and self._is_volatile(name, scope, set()):
                continue
            if name.isupper() and isinstance(value, dict | list) and not self._source(scope):
                value = tuple(value.items() if isinstance(value, dict) else value)  # a constant in a notebook
            yield from self.parts(value)

    def _made_by(self, name: str, scope: Mapping[str, Any]) -> Iterator[object]:
        """The module's own statements that set or change a variable, and what those read in turn."""
        if not self._is_new((id(scope), name)):
            return
        for statement in self._source(scope):
            if isinstance(statement, ast.ImportFrom):
                yield from self._imported(name, statement, scope)
            elif name in _subjects(statement):
                yield ast.dump(statement)
                nodes = list(ast.walk(statement))
                read = [each.id for each in nodes if isinstance(each, ast.Name) and each.id != name]
                attributes = [each.attr for each in nodes if isinstance(each, ast.Attribute)]
                yield from self._variables(dict.fromkeys(read), scope, attributes)

    def _is_volatile(self, name: str, scope: Mapping[str, Any], asked: set[str]) -> bool:
        asked.add(name)
        nodes = [node for each in self._source(scope) if name in _subjects(each) for node in ast.walk(each)]
        read = {each.id for each in nodes if isinstance(each, ast.Name)}
        attributes = {each.attr for each in nodes if isinstance(each, ast.Attribute)}
        return bool((read | attributes) & VOLATILE) or any(self._is_volatile(n, scope, asked) for n in read - asked)

    def _imported(self, name: str, statement: ast.ImportFrom, scope: Mapping[str, Any]) -> Iterator[object]:
        for alias in statement.names:
            if name == (alias.asname or alias.name) or alias.name == "*":
                origin = resolve_name("." * statement.level + (statement.module or ""), scope.get("__package__"))
                module = vars(sys.modules[origin]) if origin in sys.modules else {}
                yield from self._made_by(name if alias.name == "*" else alias.name, module)

    def _file_of(self, module: str) -> Iterator[object]:
        package, _, _ = module.partition(".")
        with suppress(ImportError, ValueError):
            if (found := find_spec(package)) and is_users_module({"__file__": found.origin, "__package__": package}):
                path = (find_spec(module) or found).origin
                yield list(map(ast.dump, self._source({"__file__": path})))

    def _source(self, scope: Mapping[str, Any]) -> list[ast.stmt]:
        path = scope.get("__file__")
        if not path or not is_users_module(scope):
            return []
        if path not in self._statements:
            self._statements[path] = []
            with suppress(OSError, SyntaxError, ValueError):
                self._statements[path] = ast.parse(Path(path).read_bytes()).body
        return self._statements[path]


def _subjects(statement: ast.stmt) -> list[str]:
    """The variables that a top-level statement sets or changes: `x = …`, `x.add(…)`, `@x.tool`, `class x`."""
    match statement:
        case ast.Assign(targets):
            expressions = list(targets)
        case ast.AnnAssign(target) | ast.AugAssign(target) | ast.Expr(ast.Call(ast.Attribute(target))):
            expressions = [target]
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            expressions = list(statement.decorator_list)
        case ast.ClassDef(name):
            return [name]
        case _:
            return []
    return [name for each in expressions for name in _roots(each)]


def _roots(expression: ast.expr) -> list[str]:
    match expression:
        case ast.Name(name):
            return [name]
        case ast.Attribute(inner) | ast.Subscript(inner) | ast.Call(inner) | ast.Starred(inner):
            return _roots(inner)
        case ast.Tuple(parts) | ast.List(parts):
            return [name for part in parts for name in _roots(part)]
    return []


def _kept_arguments(value: Any) -> dict[str, object]:
    """Other attributes may be state, which changes as the object is used."""
    code = getattr(type(value).__init__, "__code__", None)
    names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount] if code else ()
    attributes = getattr(value, "__dict__", {})
    return {
        name: plain_content(kept)
        for name, kept in attributes.items()
        if name.lstrip("_") in names and isinstance(kept, PLAIN)
    }


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


def _argument(value: object) -> object:
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return value.co_name if isinstance(value, CodeType) else repr(value)
