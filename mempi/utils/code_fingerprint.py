"""Telling whether a user's function or class has changed between two runs."""

import ast
import dis
import inspect
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec, resolve_name
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

from mempi.errors import PACKAGES, is_users_code, is_users_module
from mempi.utils.held_data import is_plain_data, read_before_play
from mempi.utils.plain_content import plain_content
from mempi.utils.secret_options import without_secret
from mempi.utils.seeding import digest

CONSTANT = str | int | float | None
IMMUTABLE = CONSTANT | tuple | frozenset | Path
# A variable that is made with one of these differs in every process, so only its statement counts.
VOLATILE = {"time", "datetime", "uuid", "uuid4", "random", "secrets", "tempfile", "socket", "getpid", "perf_counter"}
# One that is made with one of these may differ while its statement stays the same, so its content counts too.
FROM_OUTSIDE = {"argv", "environ", "getenv", "parse_args", "parse_known_args"}
WRAPPERS = ("__func__", "fget", "func", "__wrapped__")  # of class methods, properties and cached functions
# The objects of these modules lock, log or count, and say nothing of what an agent does.
PLUMBING = {"_thread", "threading", "asyncio", "concurrent", "queue", "logging", "itertools", "_io", "typing", "os"}


@dataclass(frozen=True)
class Fingerprint:
    """What can be told of a function, a class or an object."""

    code: str  # its code, the user's functions and classes that it reaches, and the constants that those read
    data: str | None  # the plain data that those close over or bind; None if there is none
    unseen: tuple[str, ...]  # the classes of the objects that they hold, and whose settings mempi cannot read


def fingerprint_of(value: Any) -> Fingerprint:
    """Secrets do not count, and nor does data that playing changes.

    Of a module's variables, such as a list or a framework's agent, it covers the statements that make them, as their
    contents may be state. Of an object it covers the class and the arguments that it keeps. It cannot see into
    installed libraries, files or services.
    """
    walk = _Walk()
    parts = walk.module(value) if isinstance(value, ModuleType) else walk.parts(value)
    code = digest(list(parts), _constant_arguments(getattr(value, "__self__", value)))
    walk.hold(value)
    data = list(walk.held_data())
    return Fingerprint(code, digest(data) if data else None, tuple(dict.fromkeys(walk.unseen)))


class _Walk:
    """Visits each function, class and variable once: first their code, and then the data that they hold."""

    def __init__(self) -> None:
        self.unseen: list[str] = []
        self._seen: set[object] = set()
        self._statements: dict[str, list[ast.stmt]] = {}
        self._held: list[tuple[Any, bool]] = []  # each value, and whether a statement that makes it was read
        self._has_statement = False  # of the value that is being visited

    def parts(self, value: Any) -> Iterator[object]:
        if isinstance(value, CONSTANT):
            yield without_secret("", value)
        elif isinstance(value, tuple):
            yield [list(self.parts(each)) for each in value]
        elif isinstance(value, partial):
            bound = [self.hold(argument) for argument in (value.func, *value.args)]
            bound += [self.hold(argument, name) for name, argument in value.keywords.items()]
            yield from self.parts(tuple(bound))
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

    def hold(self, value: Any, name: str = "") -> Any:
        """Notes a value for `held_data`, and returns it, or a stand-in if it is a secret."""
        if not isinstance(value, CONSTANT):
            self._held.append((value, self._has_statement))
        return without_secret(name, value)

    def held_data(self) -> Iterator[object]:
        """The content of what was held, and the code of the functions and objects within it."""
        for value, self._has_statement in self._held:  # noqa: B020 - it grows meanwhile
            if not self._is_new(("held", id(value))):
                continue
            if is_plain_data(value):
                held = read_before_play(value)
                yield held.digest
                for inner in held.objects:
                    yield list(self.parts(self.hold(inner)))
            elif inspect.ismethod(value):
                self.hold(value.__self__)
            elif _is_made_by_library(value):
                self._cannot_see(value.__qualname__)
            elif not _is_code(value):
                yield from self._object(value)

    def _cannot_see(self, name: str) -> None:
        if not self._has_statement:
            self.unseen.append(name)

    def _object(self, value: Any) -> Iterator[object]:
        """An object is known by its constructor's arguments, if it keeps them all."""
        kind = type(value)
        package = kind.__module__.partition(".")[0]
        if package in PLUMBING:
            return
        if isinstance(value, re.Pattern):
            yield value.pattern
            return
        module = inspect.getmodule(kind)
        is_library = package not in PACKAGES and module is not None and not is_users_module(vars(module))
        arguments = {} if is_library else _kept_arguments(value)
        for name, argument in arguments.items():
            yield name, list(self.parts(self.hold(argument, name)))
        keeps_all = {name.lstrip("_") for name in arguments} >= set(_parameters(kind))
        if is_library or not keeps_all:
            self._cannot_see(kind.__qualname__)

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
        yield from self.parts(tuple(self.hold(default, name) for name, default in _defaults(function).items()))

        def names(*operations: str) -> list[str]:
            return list(dict.fromkeys(each.argval for each in instructions if each.opname in operations))

        written = names("STORE_GLOBAL", "STORE_DEREF")
        attributes = names("LOAD_ATTR", "LOAD_METHOD")
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # not yet set
                yield from self.parts(self.hold(cell.cell_contents, name)) if name not in written else ()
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
            if isinstance(value, CONSTANT) and self._is_made_with(VOLATILE, name, scope, set()):
                continue
            yield from self._variable(name, value, scope)

    def _variable(self, name: str, value: Any, scope: Mapping[str, Any]) -> Iterator[object]:
        """A variable that no statement at the top of a file makes, as in a notebook, is read like one of a closure."""
        around = self._has_statement
        self._has_statement = around or self._is_made_at_top(name, scope)
        is_from_outside = is_plain_data(value) and self._is_made_with(FROM_OUTSIDE, name, scope, set())
        if not self._has_statement or (is_from_outside and not self._is_made_with(VOLATILE, name, scope, set())):
            self.hold(value)
        yield from self.parts(without_secret(name, value))
        self._has_statement = around

    def _is_made_at_top(self, name: str, scope: Mapping[str, Any]) -> bool:
        for statement in self._source(scope):
            imported = statement.names if isinstance(statement, ast.ImportFrom) else []
            if name in _subjects(statement) or any((alias.asname or alias.name) in (name, "*") for alias in imported):
                return True
        return False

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

    def _is_made_with(self, words: set[str], name: str, scope: Mapping[str, Any], asked: set[str]) -> bool:
        """Whether one of the words is in a statement that makes the variable, or makes what that statement reads."""
        asked.add(name)
        nodes = [node for each in self._source(scope) if name in _subjects(each) for node in ast.walk(each)]
        read = {node.id for node in nodes if isinstance(node, ast.Name)}
        attributes = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        if (read | attributes) & words:
            return True
        return any(self._is_made_with(words, other, scope, asked) for other in read - asked)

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
                self._statements[path] = _parsed_without_secrets(Path(path))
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


def _is_code(value: Any) -> bool:
    is_wrapper = inspect.getattr_static(value, "__wrapped__", None) is not None
    return is_wrapper or isinstance(value, partial | type | ModuleType) or inspect.isroutine(value)


def _is_made_by_library(value: Any) -> bool:
    """Whether it is a closure that a library made, from arguments that cannot be read."""
    function = inspect.unwrap(value) if isinstance(value, FunctionType) else None
    if not isinstance(function, FunctionType) or "<locals>" not in function.__qualname__:
        return False
    return not is_users_code(function.__code__, function.__globals__)


def _parsed_without_secrets(path: Path) -> list[ast.stmt]:
    tree = ast.parse(path.read_bytes())
    for node in ast.walk(tree):
        match node:
            case ast.Assign([ast.Name(name)], ast.Constant() as constant):
                constant.value = without_secret(name, constant.value)
            case ast.keyword(str(name), ast.Constant() as constant):
                constant.value = without_secret(name, constant.value)
            case ast.Constant():
                node.value = without_secret("", node.value)
    return tree.body


def _defaults(function: FunctionType) -> dict[str, Any]:
    positional = function.__code__.co_varnames[: function.__code__.co_argcount]
    values = function.__defaults__ or ()
    names = positional[len(positional) - len(values) :]
    return dict(zip(names, values, strict=False)) | (function.__kwdefaults__ or {})


def _parameters(kind: Any) -> tuple[str, ...]:
    """The names that its constructor takes, with those of its `*` and `**` parameters."""
    code = getattr(kind.__init__, "__code__", None)
    if not code:
        return ()
    starred = bool(code.co_flags & inspect.CO_VARARGS) + bool(code.co_flags & inspect.CO_VARKEYWORDS)
    return tuple(code.co_varnames[1 : code.co_argcount + code.co_kwonlyargcount + starred])


def _kept_arguments(value: Any) -> dict[str, Any]:
    """Other attributes may be state, which changes as the object is used."""
    names = _parameters(type(value))
    return {name: kept for name, kept in getattr(value, "__dict__", {}).items() if name.lstrip("_") in names}


def _constant_arguments(value: Any) -> dict[str, object]:
    kept = _kept_arguments(value)
    return {name: plain_content(without_secret(name, kept[name])) for name in kept if isinstance(kept[name], IMMUTABLE)}


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    for instruction in dis.get_instructions(code):
        yield instruction
        if isinstance(instruction.argval, CodeType):
            yield from _instructions(instruction.argval)


def _argument(value: object) -> object:
    if isinstance(value, frozenset):
        return sorted(map(repr, value))
    return value.co_name if isinstance(value, CodeType) else repr(without_secret("", value))
