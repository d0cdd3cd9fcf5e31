import pytest
from helpers import Doors, DoorsEnv, Parrot

from mempi import MempiError
from mempi.agents.checks import IdleAgent
from mempi.rollout.episode import Request
from mempi.rollout.runner import Runner
from mempi_envs.text.errands import Errands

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
    runner = Runner(Doors(), agent, batch_size=2)
    for _ in range(2):
        assert [episode.success for episode in runner.play(REQUESTS)] == [True, False, True, True]
    assert len(agent.turns) == played


@pytest.mark.parametrize(("owner", "method"), [(Parrot, "act"), (DoorsEnv, "begin"), (DoorsEnv, "perform")])
def test_a_crash_is_retried_then_a_fault_and_never_remembered(owner, method, monkeypatch):
    crash(monkeypatch, owner, method, times=5)
    runner = Runner(Doors(), Parrot(), retries=2)
    (lost,) = runner.play(REQUESTS[:1])
    assert (lost.outcome, runner.faults) == ("fault", 1)
    assert "ConnectionError: gone" in lost.feedback
    assert runner.play(REQUESTS[:1])[0].success


def test_too_many_faults_stop_the_run(monkeypatch):
    crash(monkeypatch, DoorsEnv, "begin", times=999)
    with pytest.raises(MempiError, match=r"too many faults.*gone"):
        Runner(Doors(), Parrot()).contexts(Doors().task_ids("train"))


def test_the_step_limit_and_inadmissible_actions():
    suite = Errands()
    (episode,) = Runner(suite, IdleAgent(), max_steps=3).play([Request(suite.task_ids("train")[0])])
    assert (episode.outcome, [step.admissible for step in episode.steps]) == ("failure", [False] * 3)
