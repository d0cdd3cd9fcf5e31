"""Each short cut in a rollout gives what the long way gives."""

import threading
from dataclasses import replace

import pytest
import torch
from helpers import Doors, DoorsEnv, Parrot

from mempi import Observation, Step, Task, Turn
from mempi.agents.local import LocalAgent
from mempi.llm.local_model import LocalModel
from mempi.rollout.gym import step_cache
from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import Request
from mempi_envs.base import Scene
from mempi_envs.text.errands import Errands, ErrandsEnv


class Follower:
    """Takes the actions in its hint, one a step."""

    deterministic = False

    def act(self, turns):
        return [[*turn.hint.split(","), *["wait"] * 4][len(turn.history)] for turn in turns]


def remembering_errands():
    suite = Errands()
    suite.remember_steps = True
    task = suite.task_ids("train")[0]
    first, second = suite.solution(task)
    hints = [f"{first},{second}", f"{first},go to the gym,{second}", f"{first},{second},unread", f"wait,{first}"]
    return suite, [Request(task, hint) for hint in hints]


@pytest.mark.parametrize("room", [0.1, 1, 100])
def test_remembered_steps_give_the_same_episodes(room, monkeypatch):
    monkeypatch.setattr(step_cache, "CACHE_BYTES", room * 1.5 * step_cache.ANSWER_BYTES)
    suite, requests = remembering_errands()
    expected, scheduler = (
        gym_scheduler(Errands(), Follower()).play(requests),
        gym_scheduler(suite, Follower(), batch_size=1),
    )
    assert scheduler.play(requests) == expected
    woken, begin = [], ErrandsEnv.begin
    monkeypatch.setattr(ErrandsEnv, "begin", lambda *arguments: woken.append(1) or begin(*arguments))
    assert scheduler.play(requests) == expected
    assert len(woken) == (len(requests) if room <= 1 else 0)


def test_a_suite_that_changes_its_answers_is_played_afresh():
    suite, requests = remembering_errands()
    scheduler = gym_scheduler(suite, Follower())
    scheduler.play(requests[:1])
    suite.hall = "You are elsewhere."
    (episode,) = scheduler.play(requests[1:2])
    assert (episode.observation, episode.success) == ("You are elsewhere.", True)


def test_nothing_is_remembered_after_a_step_that_went_wrong(monkeypatch):
    suite, (request, *_) = remembering_errands()
    scheduler, perform, failures = (
        gym_scheduler(suite, Follower()),
        ErrandsEnv.perform,
        [Scene("Timed out.", error=True)],
    )
    monkeypatch.setattr(ErrandsEnv, "perform", lambda *arguments: failures.pop() if failures else perform(*arguments))
    first_step = replace(request, hint=request.hint.split(",")[0])
    assert [scheduler.play([each])[0].success for each in (request, first_step, request)] == [False, False, True]


def test_the_agent_acts_while_a_slower_environment_is_still_at_work(monkeypatch):
    acted_twice, perform = threading.Event(), DoorsEnv.perform

    class Signalling(Parrot):
        def act(self, turns):
            if any(turn.task.id == "2 open" for turn in turns):
                acted_twice.set()
            return super().act(turns)

    def slow(self, action):
        assert action != "x" or acted_twice.wait(30)
        return perform(self, action)

    monkeypatch.setattr(DoorsEnv, "perform", slow)
    monkeypatch.setattr("mempi.rollout.gym.batched_turns.PATIENCE_SECONDS", 60)
    suite = Doors()
    suite.workers = 2
    requests = [Request("0 locked", "x"), Request("1 open"), Request("2 open")]
    assert all(episode.success for episode in gym_scheduler(suite, Signalling(), retries=0).play(requests))


@pytest.mark.parametrize("mib", [512, 0.07])
@pytest.mark.parametrize("mode", ["rank", "write"])
def test_a_later_step_reads_only_what_is_new_and_acts_the_same(mode, mib):
    def played(mib):
        agent, read, found = LocalAgent("tiny", mode=mode, max_action_tokens=3, prefix_cache_mib=mib), [], []
        model = agent.language_model.model
        model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
        seen = Observation("A room.", ("go east", "go west", "look"))
        turns = [Turn(Task("t", goal), "A room.", (), seen) for goal in ("Find the lamp. " * 4, "Leave. " * 6)]
        for step in range(3):
            found.append(agent.act(turns))
            found.append(agent.language_model.score(list(map(agent.prompt, turns)), [seen.actions] * 2))
            turns = [replace(turn, history=(*turn.history, Step("look" * (1 + step), "A room."))) for turn in turns]
        return found[::2], torch.tensor(found[1::2]), sum(read)

    (actions, scores, read), (plain_actions, plain_scores, plain_read) = played(mib), played(0)
    assert actions == plain_actions
    torch.testing.assert_close(scores, plain_scores, atol=1e-3, rtol=1e-4)
    assert read < 0.8 * plain_read or mib < 1


def test_a_short_new_prompt_may_share_a_batch_with_a_known_one():
    model, first = LocalModel("tiny", prefix_cache_mib=1), "a long prompt that is known"
    model.score([[{"role": "user", "content": first}]], [["x"]])
    asked = [[{"role": "user", "content": text}] for text in (first + " and more", "new")]
    found, plain = (each.score(asked, [["yes", "no"]] * 2) for each in (model, LocalModel("tiny")))
    torch.testing.assert_close(found, plain, atol=1e-3, rtol=1e-4)


def test_a_new_episode_does_not_make_its_batch_read_the_known_prompts_again():
    def asked(texts):
        return [[{"role": "user", "content": text}] for text in texts]

    model, read = LocalModel("tiny", "cpu", prefix_cache_mib=8), []
    known = [f"{number} is a long prompt. " * 10 for number in range(4)]
    model.complete(asked(known), max_tokens=3)
    model.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: read.append(ids[0].numel()))
    later = asked([*(text + "More." for text in known), "Another. " * 20])
    assert model.complete(later, max_tokens=3) == LocalModel("tiny", "cpu").complete(later, max_tokens=3)
    assert sum(read) < 2 * len("Another. " * 20)


def test_a_length_penalty_stops_favouring_short_actions():
    turn = Turn(Task("t", "Go."), "", (), Observation("", ("a", "open the door", "walk far along the road")))
    plain, fair = (LocalAgent("tiny", length_penalty=power) for power in (0.0, 2.0))
    assert (plain.act([turn]), fair.act([turn])) == (["a"], ["walk far along the road"])
