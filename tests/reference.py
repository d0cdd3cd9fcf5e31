"""Writes docs/reference from the docstrings, the typed configs and the YAML files: python tests/reference.py"""

import ast
import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import yaml

import mempi
import mempi_eval
import mempi_train
from mempi_configs import schema

ROOT = Path(__file__).parents[1]
CONFIGS = ROOT / "configs" / "mempi_configs"
MADE = "`python tests/reference.py` writes this page from the code."
GUIDE = ("from_pretrained", "save_pretrained", "advise", "advise_batch")
# Members of public classes that only mempi itself calls or sets.
INTERNAL = {
    *("Rollout.with_memory", "Rollout.has_turns", "Rollout.asks_during_episode"),
    *("Episode.merit", "Episode.is_conversation", "Reply.cut_thinking", "Context.shown", "Group.stale_probability"),
    *("TrainingRollouts.shared", "TrainingRollouts.finished"),
    *("TrainingRollouts.charge", "TrainingRollouts.with_one_attempt", "TrainingResult.device", "TrainingResult.dtype"),
}
COMMANDS = {
    "`mempi-train` and `mempi-eval`": schema.RunConfig,
    "`mempi-train`": schema.TrainConfig,
    "`mempi-eval`": schema.EvalConfig,
    "`mempi-export`": schema.ExportConfig,
    "`mempi-serve`": schema.ServeConfig,
    "`mempi-feedback`": schema.FeedbackConfig,
}


def _parsed(defined):
    source = textwrap.dedent(inspect.getsource(defined))
    return ast.parse(source).body[0], source.splitlines()


def _comments(kind):
    """Of each field that the class itself declares: the comment on its line, or else those just above it."""
    node, lines = _parsed(kind)
    found = {}
    for each in (each for each in node.body if isinstance(each, ast.AnnAssign)):
        above = []
        while lines[each.lineno - 2 - len(above)].strip().startswith("#"):
            above.insert(0, lines[each.lineno - 2 - len(above)].strip("# "))
        found[each.target.id] = lines[each.end_lineno - 1].partition("  # ")[2] or " ".join(above)
    return found


def _cell(text):
    return re.sub(r"[|<*]|(?<!\w)_", r"\\\g<0>", text)


def _value(value):
    text = yaml.safe_dump(value, default_flow_style=True, width=10**6).removesuffix("...\n").strip()
    return "`" + text.replace("|", "\\|") + "`"


def _option_rows(kind, prefix="", only=None):
    comments = {name: text for base in kind.__mro__[-2::-1] for name, text in _comments(base).items() if text}
    for each in dataclasses.fields(kind):
        if (only is not None and each.name not in only) or (kind is schema.TrainConfig and each.name == "algo"):
            continue
        default = each.default if each.default_factory is dataclasses.MISSING else each.default_factory()
        if dataclasses.is_dataclass(default):
            yield from _option_rows(type(default), f"{prefix}{each.name}.")
        else:
            shown = "required" if default is dataclasses.MISSING else _value(default)
            yield f"| `{prefix}{each.name}` | {shown} | {_cell(comments.get(each.name, ''))} |"


def _option_table(title, rows):
    return [f"## {title}", "", "| option | default | meaning |", "|---|---|---|", *rows, ""]


def _group_options(path):
    """With those of the shared files that it includes."""
    own = yaml.safe_load(path.read_text()) or {}
    shared = [each.split("@")[0] for each in own.pop("defaults", []) if str(each).endswith("@_here_")]
    files = [(CONFIGS / each[1:] if each[0] == "/" else path.parent / each).with_suffix(".yaml") for each in shared]
    return [*own, *(key for each in files if each.exists() for key in _group_options(each))]


def options():
    lines = ["# Options", "", f"Give an option as `name=value`, on the command line or in `overrides`. {MADE}", ""]
    for title, kind in COMMANDS.items():
        lines += _option_table(title, _option_rows(kind, only=_comments(kind)))
    lines += _option_table("Stage 2, with any algorithm", _option_rows(schema.AlgoConfig, "algo."))
    shared = set(_option_rows(schema.AlgoConfig, "algo."))
    for name, kind in schema.ALGORITHMS.items():
        own = [row for row in _option_rows(kind, "algo.") if row not in shared]
        lines += _option_table(f"What `algo={name}` adds or changes", own)
    lines += ["## Config groups", "", "Each choice links to its file, which has the defaults and their meanings.", ""]
    lines += ["| choice | its options |", "|---|---|"]
    for path in sorted(CONFIGS.glob("*/*.yaml")):
        group = path.parent.name
        keys = [] if group in ("experiment", "ablation") else dict.fromkeys(_group_options(path))
        choice = f"memories=[{path.stem}]" if group == "memory" else f"{group}={path.stem}"
        listed = ", ".join(f"`{key}`" for key in keys if key != "_target_")
        lines.append(f"| [`{choice}`](../../{path.relative_to(ROOT)}) | {listed} |")
    return "\n".join(lines) + "\n"


def _signature(node):
    returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    return re.sub(r"\((self|cls)(, )?", "(", f"{node.name}({ast.unparse(node.args)}){returns}")


def _prose(node):
    """A docstring, with its `Args:` as a list."""
    text, _, arguments = (ast.get_docstring(node) or "").partition("\nArgs:\n")
    return (text + "\n" + re.sub(r"(?m)^    (\w+):", r"- `\1`:", arguments)).strip()


def _entry(package, name):
    found = getattr(package, name)
    yield from (f"### `{name}`", "")
    if not (inspect.isclass(found) or inspect.isfunction(found)) or not found.__module__.startswith("mempi"):
        source = (ROOT / "mempi" / "types.py").read_text()
        yield from ("```text", re.search(rf"(?m)^{name}\b.*", source)[0], "```", "")
        return
    node, source_lines = _parsed(found)
    if inspect.isfunction(found):
        yield from ("```text", *textwrap.wrap(_signature(node), 110, subsequent_indent="    "), "```", "")
        yield from (_prose(node), "")
        return
    yield from (_prose(node), "")
    comments = _comments(found)
    for each in node.body:
        if isinstance(each, ast.AnnAssign) and _is_public(name, each.target.id):
            yield f"- `{ast.unparse(each)}` {_cell(comments[each.target.id])}".rstrip()
        elif isinstance(each, ast.FunctionDef) and each.name == "__init__":
            yield from _attributes(name, each, source_lines)
        elif isinstance(each, ast.FunctionDef) and _is_public(name, each.name) and _prose(each):
            is_property = any("property" in ast.unparse(mark) for mark in each.decorator_list)
            yield f"- `{each.name if is_property else _signature(each)}` {' '.join(_prose(each).split())}".rstrip()
    yield ""


def _attributes(owner, constructor, source_lines):
    """The public attributes that a constructor sets, each with the comment on its line."""
    for statement in constructor.body:
        match statement:
            case ast.Assign([ast.Attribute(attr=member)]) | ast.AnnAssign(ast.Attribute(attr=member)):
                comment = source_lines[statement.end_lineno - 1].partition("  # ")[2]
                if comment and _is_public(owner, member):
                    yield f"- `{member}` {_cell(comment)}"


def _is_public(owner, member):
    if f"{owner}.{member}" in INTERNAL:
        return False
    return member in GUIDE if owner == "Guide" else member == "__call__" or not member.startswith("_")


def python():
    lines = ["# Python names", "", f"These are public, and later releases keep them working. {MADE}", ""]
    for package in (mempi_train, mempi_eval, mempi):
        lines += [f"## `{package.__name__}`", ""]
        for name in sorted(package.__all__, key=lambda name: (name[0].isupper(), name)):
            lines += _entry(package, name)
    return re.sub(r"\n{3,}", "\n\n", "\n".join(lines))


PAGES = {ROOT / "docs" / "reference" / f"{make.__name__}.md": make for make in (options, python)}

if __name__ == "__main__":
    for page, make in PAGES.items():
        page.parent.mkdir(exist_ok=True)
        page.write_text(make())
