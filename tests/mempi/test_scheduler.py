import pytest
from helpers import Doors, DoorsEnv, Parrot

from mempi import MempiError
from mempi.agents.checks import IdleAgent
from mempi.episodes.records import COLLECTION, Work
from mempi.rollout.gym.loop import gym_scheduler
from mempi.types import Request
from mempi_envs.text.errands import Errands, ErrandsEnv

REQUESTS = [Request("0 locked", "x"), Request("0 locked", "y"), Request("0 open"), Request("0 locked", "x")]


def crash(monkeypatch, owner, method, times):
    working, left = getattr(owner, method), [times]

    def flaky(*arguments):
        left[0] -= 1
        if left[0] >= 0:
            raise ConnectionError("gone")
        return working(*arguments)

    monkeypatch.setattr(owner, method, flaky)


@pytest.mark.parametrize(("deterministic", "played"), [(True, 3), (False, 8)])
def test_an_episode_is_reused_only_when_its_outcome_is_certain(deterministic, played):
    agent = Parrot()
    agent.deterministic = deterministic
    scheduler = gym_scheduler(Doors(), agent, batch_size=2)
    for _ in range(2):
        assert [episode.success for episode in scheduler.play(REQUESTS)] == [True, False, True, True]
    assert len(agent.turns) == played


@pytest.mark.parametrize(("owner", "method"), [(Parrot, "act"), (DoorsEnv, "begin"), (DoorsEnv, "perform")])
def test_a_crash_is_retried_then_a_fault_and_never_remembered(owner, method, monkeypatch):
    crash(monkeypatch, owner, method, times=5)
    scheduler = gym_scheduler(Doors(), Parrot(), retries=2)
    (lost,) = scheduler.play(REQUESTS[:1])
    assert (lost.outcome, scheduler.metrics["faults"]) == ("fault", 1)
    assert "ConnectionError: gone" in lost.feedback
    assert scheduler.play(REQUESTS[:1])[0].success


def test_too_many_faults_stop_the_run(monkeypatch):
    crash(monkeypatch, DoorsEnv, "begin", times=999)
    with pytest.raises(MempiError, match=r"too many faults.*gone"):
        gym_scheduler(Doors(), Parrot()).contexts(Doors().task_ids("train"))


def test_the_step_limit_and_inadmissible_actions():
    suite = Errands()
    (episode,) = gym_scheduler(suite, IdleAgent(), max_steps=3).play([Request(suite.task_ids("train")[0])])
    assert (episode.outcome, [step.admissible for step in episode.steps]) == ("failure", [False] * 3)


def faulty(monkeypatch, is_faulty):
    suite, begin = Errands(size=32), ErrandsEnv.begin
    tasks = suite.task_ids("all")
    bad = {task for number, task in enumerate(tasks) if is_faulty(number)}
    monkeypatch.setattr(ErrandsEnv, "begin", lambda self, task: 1 / 0 if task in bad else begin(self, task))
    return suite, list(map(Request, tasks)), len(bad)


def test_scattered_faults_are_borne_and_an_outage_is_not(monkeypatch):
    suite, requests, count = faulty(monkeypatch, lambda number: number % 10 == 0 or number < 9)
    assert sum(episode.fault for episode in gym_scheduler(suite, IdleAgent()).play(requests)) == count
    suite, requests, _ = faulty(monkeypatch, lambda number: number > 900)
    with pytest.raises(MempiError, match="too many faults"):
        gym_scheduler(suite, IdleAgent()).play(requests)


def test_a_resumed_run_bears_the_faults_that_it_bore_before(monkeypatch):
    suite, requests, _ = faulty(monkeypatch, lambda number: number % 10 == 0)
    first, second = gym_scheduler(suite, IdleAgent()), gym_scheduler(suite, agent := Parrot())
    second.ledger = first.ledger
    with first.working_on(Work(COLLECTION)):
        episodes = first.play(requests[:100])
    with second.working_on(Work(COLLECTION)):
        assert second.play(requests[:100]) == episodes
    assert not agent.turns
