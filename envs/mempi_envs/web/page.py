"""A page as an agent reads it: the accessibility tree, pruned to a budget, and the actions that it offers."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

NOISE = {"InlineTextBox", "LineBreak", "ListMarker"}
WRAPPERS = {"generic", "none", "paragraph", "LabelText", "MenuListPopup", "Section", "RootWebArea"}
TYPED_INTO = {"textbox", "searchbox", "spinbutton"}
CLICKED = {"button", "link", "checkbox", "radio", "tab", "menuitem", "option", "switch", "treeitem"}
STATES = ("checked", "selected", "expanded", "disabled", "focused", "required")
MAX_NAME_CHARS = 300
MAX_DEPTH = 12
MAX_CANDIDATES = 40
CUT = "[parts of the page are left out]"


@dataclass(frozen=True)
class Node:
    """One element of the accessibility tree. `bid` is BrowserGym's id for it, by which actions name it."""

    depth: int
    role: str
    name: str
    bid: str | None = None
    details: str = ""
    visible: bool = True
    clickable: bool = False
    select: str | None = None  # for an option of a <select>, that element's bid

    def has(self, state: str) -> bool:
        """Whether it is in a state, such as `checked`. States follow the quoted value, which may hold such words."""
        return state in re.split("['\"]", self.details)[-1].split()

    @property
    def interactive(self) -> bool:
        """Whether an action can click it, type into it or select from it."""
        return self.bid is not None and (self.clickable or self.role in TYPED_INTO | CLICKED | {"combobox"})

    @property
    def line(self) -> str:
        """The element as the agent reads it, indented by its depth."""
        words = [f"[{self.bid}]" if self.bid else "", self.role, repr(self.name) if self.name else "", self.details]
        return " " * min(self.depth, MAX_DEPTH) + " ".join(filter(None, words))


def read_tree(tree: Mapping[str, Any], properties: Mapping[str, Any]) -> list[Node]:
    """Chromium's accessibility tree as a list in page order, without wrappers and repeated text.

    `properties` holds BrowserGym's visibility and clickability, by bid.
    """
    by_id = {raw["nodeId"]: raw for raw in tree["nodes"]}
    seen = set()
    nodes: list[Node] = []
    stack = [(raw, Node(-1, "", ""), False) for raw in tree["nodes"][:1]]
    while stack:
        raw, parent, in_select = stack.pop()
        role = raw["role"]["value"]
        bid = raw.get("browsergym_id")
        if role in NOISE or raw["nodeId"] in seen:
            continue
        seen.add(raw["nodeId"])
        children = [by_id[child] for child in raw.get("childIds", ()) if child in by_id]
        known = properties.get(bid, {})
        name = _name(raw)
        clickable = bool(known.get("clickable")) and role != "LabelText"
        if clickable and not name:
            name = " ".join(_name(child) for child in children if child["role"]["value"] == "StaticText")
        repeats = role == "StaticText" and (name in parent.name or parent.role in TYPED_INTO)
        if not (raw.get("ignored") or repeats or (role in WRAPPERS and not (clickable and name))):
            visible = parent.visible if known.get("visibility") is None else known["visibility"] >= 0.5
            shown = {"StaticText": "text", "generic": "item"}.get(role, role)
            select = parent.bid if in_select and role == "option" else None
            parent = Node(parent.depth + 1, shown, name, bid, _details(raw), visible, clickable, select)
            nodes.append(replace(parent, visible=True) if select else parent)
        stack += [(child, parent, in_select or role == "MenuListPopup") for child in reversed(children)]
    return nodes


def estimate_tokens(text: str) -> int:
    """About how many tokens the text has.

    Errs high for the usual tokenizers, and needs none, since a worker may run where none is installed.
    """
    return len(re.findall(r"[A-Za-z]{1,5}|\S|\n| {2,}", text))


def prune(nodes: Sequence[Node], max_tokens: int) -> list[Node]:
    """The nodes that fit in `max_tokens`. Keeps what is on screen before what is not, and controls before text."""
    costs = [estimate_tokens(node.line) + 1 for node in nodes]
    if sum(costs) <= max_tokens:
        return list(nodes)
    left = max_tokens - estimate_tokens(CUT)
    kept = set()
    for index in sorted(range(len(nodes)), key=lambda i: (not nodes[i].visible, not nodes[i].interactive)):
        if costs[index] <= left:
            left -= costs[index]
            kept.add(index)
    return [node for index, node in enumerate(nodes) if index in kept]


def render(kept: Sequence[Node], whole: bool) -> str:
    """The nodes, a line each. Unless they are the `whole` page, a last line says that parts are left out."""
    return "\n".join([*(node.line for node in kept), *([] if whole else [CUT])])


def candidates(nodes: Sequence[Node], goal: str) -> dict[str, str]:
    """Actions in plain words, for agents that can only rank, each with the BrowserGym call that it stands for."""
    offered = {}
    counts = Counter[str]()
    for words, call in _actions(nodes, list(dict.fromkeys(re.findall(r'"([^"\n]+)"', goal)))):
        counts[words] += 1
        offered[words if counts[words] == 1 else f"{words} {counts[words]}"] = call
    return dict(list(offered.items())[:MAX_CANDIDATES])


def _actions(nodes: Sequence[Node], quoted: Sequence[str]) -> Iterator[tuple[str, str]]:
    for node in nodes:
        named = f'{node.role} "{node.name}"' if node.name else node.role
        if not node.interactive or node.has("disabled"):
            continue
        if node.select:
            if not node.has("selected"):
                yield f'select "{node.name}"', f"select_option({node.select!r}, {node.name!r})"
        elif node.role in TYPED_INTO:
            texts = [text for text in quoted if f"value={text!r}" not in node.details]
            yield from ((f'type "{text}" in {named}', f"fill({node.bid!r}, {text!r})") for text in texts)
            if not quoted:
                yield f"click {named}", f"click({node.bid!r})"
        elif not any(other.select == node.bid for other in nodes):
            yield f"{'uncheck' if node.has('checked') else 'click'} {named}", f"click({node.bid!r})"


def _name(raw: Mapping[str, Any]) -> str:
    return " ".join(str(raw.get("name", {}).get("value", "")).split())[:MAX_NAME_CHARS]


def _details(raw: Mapping[str, Any]) -> str:
    states = {each["name"]: each.get("value", {}).get("value") for each in raw.get("properties", ())}
    value = str(raw.get("value", {}).get("value", ""))[:MAX_NAME_CHARS]
    return " ".join([*([f"value={value!r}"] if value else []), *(s for s in STATES if states.get(s) in (True, "true"))])
