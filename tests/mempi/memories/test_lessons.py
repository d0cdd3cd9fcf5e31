import json
from contextlib import suppress
from pathlib import Path

import pytest
from endpoints import called, said
from helpers import Parrot, Scripted
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mempi import Action, Context, Episode, Observation, Step, Task, Turn
from mempi.llm.endpoint import Endpoint
from mempi.memory.lessons.files import LessonFiles, ToolError
from mempi.memory.lessons.memory import MemoryTool
from mempi.memory.search import words
from mempi.memory.self_critique import SelfCritique
from mempi.types import Entry

ADVERT, NOTICE = "Compose a product advert for a lamp", "Draft a lost property notice about a hat"


class Small(Scripted):
    """Cannot call tools. It finds a name likelier the more of its words the prompt has."""

    def score(self, conversations, candidates):
        pairs = zip(conversations, candidates, strict=True)
        return [[len(set(n[:-3].split("_")) & set(words(m[0]["content"]))) for n in names] for m, names in pairs]

    def count(self, messages, reply):
        return 1


def hint(memory, goal):
    return memory.advise([Context(Task(goal, goal), "")])[0].text


def graded(goal, score, critique=None):
    return Episode(Task(goal, goal, "writing"), "", (Step("text", ""),), "failure", score, feedback=critique)


@pytest.fixture
def files():
    Path("outside").mkdir()
    Path("outside/secret.md").write_text("secret")
    files = LessonFiles(Path("lessons"), max_listed=3)
    Path("lessons/link.md").symlink_to("../outside/secret.md")
    Path("lessons/door").symlink_to("../outside")
    return files


@pytest.mark.parametrize(
    "path", ["../outside/secret.md", "a/../../x", "ABSOLUTE", "link.md", "door/secret.md", "door/new.md", "a\0b", ""]
)
@pytest.mark.parametrize("tool", ["read_file", "write_file", "edit_file"])
def test_the_tools_stay_in_their_folder(tool, path, files):
    path = str(Path("outside/secret.md").resolve()) if path == "ABSOLUTE" else path
    with pytest.raises(ToolError, match="must stay in the lesson folder"):
        files.call(tool, {"path": path, "content": "x", "old": "secret", "new": "x"})
    assert [each.read_text() for each in Path("outside").iterdir()] == ["secret"]
    assert (files.ls(), files.search("secret")) == ("(no files)", "(no match)")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from(["ls", "search", "read_file", "write_file", "edit_file", "remove"]),
    st.text("a./\\~", max_size=6),
    st.text(),
)
def test_any_call_is_answered_or_refused(files, tool, path, text):
    with suppress(ToolError):
        files.call(tool, {"path": path, "query": text, "content": text, "old": text, "new": "b"})
    assert sorted(each.name for each in Path().iterdir() if each.name != ".hypothesis") == ["lessons", "outside"]


def test_writing_never_overwrites_and_editing_needs_one_match(files):
    files.write_file("a.md", "one two two")
    for call, message in [
        (("write_file", "x"), "exists"),
        (("edit_file", "two", "x"), "2 times"),
        (("edit_file", "six", "x"), "0 times"),
    ]:
        with pytest.raises(ToolError, match=message):
            getattr(files, call[0])("a.md", *call[1:])
    files.edit_file("a.md", "one", "1")
    assert files.read_file("a.md") == "1 two two"


def test_a_long_listing_is_cut_and_searched(files):
    for number in range(9):
        files.write_file(f"{number}.md", f"about topic{number}")
    assert files.ls().splitlines()[-1] == "and 6 more; use search" and files.search("topic7") == "7.md"


def test_an_endpoints_model_keeps_the_files_by_its_own_calls(endpoint):
    memory = MemoryTool(Endpoint("m", endpoint.url), from_bank=False)
    write = called("write_file", json.dumps({"path": "adverts.md", "content": "Name the price."}))
    endpoint.script = [called("write_file", "{"), write, said("done")]
    memory.observe(graded(ADVERT, 0.2, "No price."))
    assert "No price." in endpoint.requests[0]["messages"][1]["content"]
    assert endpoint.requests[1]["messages"][-1]["content"].startswith("error: write_file takes a JSON object")

    endpoint.script = [called("ls", ""), write, called("read_file", {"path": "adverts.md"}), said("done")]
    assert hint(memory, ADVERT) == "Name the price."
    last = endpoint.requests[-1]
    assert [tool["function"]["name"] for tool in last["tools"]] == ["ls", "search", "read_file"]
    assert last["messages"][3] == {"role": "tool", "tool_call_id": "c1", "content": "adverts.md"}
    assert (memory.tally.outputs, memory.tally.unusable) == (7, 2)


def test_an_endpoints_model_is_shown_the_files_and_offered_only_calls_that_can_work(endpoint):
    memory = MemoryTool(Endpoint("m", endpoint.url), from_bank=False)
    assert hint(memory, ADVERT) is None and not endpoint.requests

    endpoint.script = [called("write_file", {"path": "adverts.md", "content": "Name the price."}), said("done")]
    memory.observe(graded(ADVERT, 0.2, "No price."))
    assert [tool["function"]["name"] for tool in endpoint.requests[0]["tools"]] == ["write_file"]

    endpoint.script = [said("done")]
    memory.observe(graded(NOTICE, 0.2, "No place."))
    last = endpoint.requests[-1]
    assert "adverts.md" in last["messages"][1]["content"] and len(last["tools"]) == 5


def test_a_small_model_keeps_a_file_for_each_kind_of_task():
    memory = MemoryTool(Small(lambda prompt: prompt.splitlines()[0]), from_bank=False)
    for goal, critique in [(ADVERT, "Name the price."), (NOTICE, "Say where."), (f"{ADVERT}post", "Be brief.")]:
        memory.observe(graded(goal, 0.2, critique))
    memory.save(Path("saved"))
    other = MemoryTool(Small(None))
    other.load(Path("saved"))
    assert [hint(other, goal) for goal in (ADVERT, NOTICE, "Write a poem")] == [
        "Name the price.\nBe brief.",
        "Say where.",
        None,
    ]
    assert len(list(Path("saved/lessons").iterdir())) == 2


@pytest.mark.parametrize(("score", "kept"), [(0.5, False), (0.6, True)])
def test_a_lesson_that_does_not_help_is_pruned(score, kept):
    memory = MemoryTool(Small(lambda _: "Try harder."), from_bank=False, prune_after=2)
    memory.observe(graded(ADVERT, 0.5, "Weak."))
    for _ in range(2):
        assert hint(memory, ADVERT)
        memory.observe(graded(ADVERT, score, "Weak."))
    assert bool(memory.files.names()) == kept


def test_among_many_files_a_small_model_searches():
    memory = MemoryTool(Small(None), max_listed=2)
    memory.fit([Entry(f"Find item{number}", "", f"Look in box {number}.") for number in range(30)], None)
    assert hint(memory, "Find item17") == "Look in box 17."


def test_self_critique_redrafts_and_counts_both_drafts():
    class Writer(Parrot):
        def act(self, turns):
            return [Action("final" if turn.hint and "shorter" in turn.hint else "draft", 5) for turn in turns]

    agent = SelfCritique(Scripted(lambda prompt: "Make it shorter." if "\ndraft\n" in prompt else "")).wrap(Writer())
    (action,) = agent.act([Turn(Task("a", "a"), "", (), Observation(""))])
    assert (action, action.tokens) == ("final", 10)
