import csv
import io
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mempi import Episode, MempiError, Step, Task
from mempi.agents.local import LocalAgent
from mempi.bank.bank import build_bank, load_bank, save_bank, trajectory_id
from mempi.bank.exploration import explore
from mempi.bank.hinters.quoting import QuotingHinter
from mempi.bank.hinters.reflecting import LlmHinter
from mempi.formats.tables import tables
from mempi.llm.local_model import LocalModel
from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import Entry, Reply
from mempi_envs.text.errands import Errands

TASK = Task("t", "Bring the key to Omar.")
FOUND = Step("go to the shed", "You find the key. It is rusty.", 0.5)
WON = Episode(TASK, "Hall.", (Step("look", "Dust."), FOUND, Step("go to the gym", "Omar waves.", 0.5)), "success", 1)
LOST = Episode(TASK, "Hall.", (FOUND, Step("go to the office", "Nobody.")), "failure", 0.5)
ENTRIES = [Entry("Café, open?", "", 'Say "hi"; wait.'), Entry("b", "", "c")]
CSV = 'task,hint\n"Café, open?","Say ""hi""; wait."\nb,c\n'
JSONL = "".join(json.dumps({"task": entry.task, "hint": entry.hint}) + "\n" for entry in ENTRIES)


def read(content):
    Path("bank").write_bytes(content.encode() if isinstance(content, str) else content)
    return load_bank(Path("bank"))


def test_quoting_takes_the_rewarded_steps_of_the_best_episode():
    bank = build_bank([LOST, WON, WON], QuotingHinter())
    assert [entry.hint for entry in bank] == ["Go to the shed, then go to the gym.", "You find the key. Omar waves."]
    assert {(entry.task_id, entry.trajectories, entry.hinter) for entry in bank} == {
        ("t", (trajectory_id(WON),), "QuotingHinter")
    }
    save_bank(Path("bank.jsonl"), bank)
    assert load_bank(Path("bank.jsonl")) == bank


def test_failures_are_quoted_on_request_and_faults_never():
    fault = Episode(TASK, "Hall.", (FOUND,), "fault", 0.5)
    assert build_bank([LOST], QuotingHinter()) == build_bank([fault], QuotingHinter(partial=True)) == []
    assert build_bank([LOST], QuotingHinter(partial=True))[0].hint == "Go to the shed."


def test_with_one_final_reward_the_steps_before_it_are_quoted():
    steps = (Step("a", ""), Step("b", ""), Step("junk", "", admissible=False), Step("c", "Done.", 1))
    assert build_bank([Episode(TASK, "", steps, "success", 1)], QuotingHinter(max_steps=2))[0].hint == "B, then c."


@pytest.mark.parametrize("outcome", ["success", "failure"])
def test_hindsight_retells_a_command_but_not_an_answer_that_is_the_whole_reply(outcome):
    def retold(family):
        episode = Episode(Task("t", "Do it.", family=family), "", (Step("make", "", 0.9),), outcome, 0.9)
        return [hint.text for hint in QuotingHinter().retell(episode)]

    assert retold("terminal") == ["make"]
    assert retold("writing") == retold("math") == retold("question") == retold("code") == []


def test_skipped_actions_leave_room_for_earlier_ones():
    steps = (Step("take a", ""), Step("go to b", ""), Step("open b", ""), Step("put a in open b", "Done.", 1))
    hinter = QuotingHinter(max_steps=2, skip="go to|open")
    assert build_bank([Episode(TASK, "", steps, "success", 1)], hinter)[0].hint == "Take a, then put a in open b."
    with pytest.raises(MempiError, match=r"hinter.skip='\(' is not a regular expression"):
        QuotingHinter(skip="(")


@pytest.mark.parametrize("is_conversation", [False, True])
@pytest.mark.parametrize("steps_of_working", [40, 4000])
def test_the_llm_hinter_reads_how_a_long_answer_ends(steps_of_working, is_conversation):
    prompts = []

    class Listener:
        def complete(self, conversations, **_):
            prompts.extend(message["content"] for (message,) in conversations)
            return [Reply("Add them up.")]

    answer = f"First, count. {'Add one more. ' * steps_of_working}The answer is 42."
    messages = ({"role": "user", "content": TASK.goal}, {"role": "assistant", "content": answer})
    episode = Episode(TASK, "", (Step(answer, ""),), "success", 1, messages=messages if is_conversation else ())
    LlmHinter(Listener(), ["single"]).write([[episode]])
    (prompt,) = prompts
    assert "First, count." in prompt and "The answer is 42." in prompt and len(prompt) < 3000


def test_the_llm_hinter_picks_steps_then_reflects_in_three_ways():
    prompts = []

    class Scripted:
        def complete(self, conversations, **_):
            replies = []
            for (message,) in conversations:
                prompts.append(message["content"])
                picking = "step numbers" in prompts[-1]
                replies.append(Reply("Steps 1, 99 and 3." if picking else f"**Hint:** No. {len(prompts)}! Third."))
            return replies

    bank = build_bank([LOST, WON], LlmHinter(Scripted(), max_steps=2))
    assert [entry.hint for entry in bank] == ["No. 2!", "No. 3!", "No. 4!"]
    won, lost = trajectory_id(WON), trajectory_id(LOST)
    assert [entry.trajectories for entry in bank] == [(won,), (lost, won), (won, lost)]
    assert "Dust." in prompts[1] and "rusty" not in prompts[1]
    assert "Outcome: failure" in prompts[2] and "Outcome: success" in prompts[2]


def test_the_llm_hinter_on_a_real_chat_model():
    hinter = LlmHinter(LocalModel("HuggingFaceTB/SmolLM2-135M-Instruct"), ["pair"], max_steps=2, max_tokens=24)
    (entry,) = build_bank([LOST, WON], hinter)
    assert len(entry.hint.split()) > 2 and "<|" not in entry.hint


def test_exploring_solves_more_and_leaves_solved_tasks_alone():
    suite = Errands(size=6, places=2)
    scheduler, tasks = gym_scheduler(suite, LocalAgent("tiny")), suite.task_ids("train")
    tries = list(explore(scheduler, tasks, tries=6, temperature=100.0, seed=0))
    episodes = [episode for each in tries for episode in each]
    solved = [episode.task.id for episode in episodes if episode.success]
    assert len(set(solved)) == len(solved) > sum(episode.success for episode in tries[0])
    assert list(explore(scheduler, tasks, tries=6, temperature=100.0, seed=0)) == tries


@pytest.mark.parametrize(
    "content",
    [
        CSV,
        "\ufeff" + CSV.replace("\n", "\r\n\r\n"),
        CSV.encode("utf-16"),
        CSV.encode("cp1252"),
        "My hints\n\n" + CSV.replace("task,hint", " Task , HINT ,") + ",,\n",
        'hint;task\n"Say ""hi""; wait.";Café, open?\nc;b',
        'task\thint\nCafé, open?\tSay "hi"; wait.\nb\tc',
        JSONL,
        "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n").replace('"hint"', '"Hint"'),
        json.dumps([json.loads(line) for line in JSONL.splitlines()], indent=2),
    ],
)
def test_a_bank_reads_the_same_however_it_was_saved(content):
    assert read(content) == ENTRIES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no hints"),
        ("task,advice\na,b", "columns task and hint"),
        ("task,hint,hint\na,b,c", "two columns named hint"),
        ("task,hint\na,b\nc,", "line 3: there is no hint"),
        ("task,hint\na,b, then c", "line 2: more cells than columns"),
        ('task,hint\na,"b\nc,d', "unexpected end of data"),
        ("task,hint\nTea,пожди".encode()[:-1], "line 2: not utf-8"),
        (b"PK\3\4\0", "cannot be read as a workbook"),
        (b"\x89PNG\r\n\0", "not a text file"),
        (JSONL + "{oops", "line 3: not valid JSON"),
        (JSONL + '\n{"task": "a", "hint": {"b": 1}}', "line 4: hint must be text"),
        ('{"format": 2, "task": "a", "hint": "b"}', "format 2"),
        ("[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_bad_bank_names_the_cause(content, message):
    with pytest.raises(MempiError, match=message):
        read(content)


def test_too_large_a_bank_is_refused(monkeypatch):
    monkeypatch.setattr(tables, "MAX_BYTES", 10)
    with pytest.raises(MempiError, match="over the limit"):
        read(CSV)


cells = st.text(st.sampled_from([*',;\t|"\n {}é', *"ab"]), min_size=1).map(lambda text: f"a{text}b")


@given(st.lists(st.tuples(cells, cells), min_size=1, max_size=4), st.sampled_from(",;\t|"))
def test_any_text_survives_a_table(rows, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([("task", "hint"), *rows])
    try:
        assert [(entry.task, entry.hint) for entry in read(text.getvalue())] == rows
    except MempiError as error:  # the same bytes could be rows with stray quote marks
        assert separator in "\t|" and "look like rows" in str(error)
        assert any("\n" in cell and separator in cell for row in rows for cell in row)
