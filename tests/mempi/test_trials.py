import pytest
from helpers import Doors, Parrot

from mempi import Action, Guidance, MempiError
from mempi.rollout.attempts import Budget, play_trials
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi_envs.base import Scene, TextEnv


class Quiz(Doors):
    """The answer is x, and the agent is never told."""

    def make_env(self):
        return QuizEnv(self.task_ids("all"), max_steps=1)


class QuizEnv(TextEnv):
    def begin(self, task_id):
        return task_id, Scene("")

    def perform(self, action):
        won = action == "x"
        return Scene("Noted.", reward=float(won), won=won, lost=not won, feedback="the answer is x")


class Says:
    def __init__(self, hints):
        self.hints, self.contexts = hints, []

    def advise(self, contexts):
        self.contexts += contexts
        return [Guidance(self.hints[context.attempt]) for context in contexts]


def trial(suite, memory, agent=None, **budget):
    scheduler = gym_scheduler(suite, agent or Parrot())
    return play_trials(scheduler, memory, scheduler.contexts(["9 locked"]), Budget(**{"attempts": 5, **budget}))[0]


@pytest.mark.parametrize(
    ("suite", "hints", "options", "played", "counted"),
    [
        (Doors, "abxcd", {}, 3, 2),  # it sees the door open
        (Doors, "aaaaa", {}, 5, 0),
        (Doors, "abxcd", {"attempts": 2}, 2, 0),
        (Quiz, "axbcd", {}, 5, 0),  # a right answer that nothing confirms neither stops it nor counts
        (Quiz, "aaxxx", {}, 2, 0),  # confident, and wrong
        (Quiz, "axxbc", {}, 5, 1),
        (Quiz, "axxbc", {"confidence": 0.5}, 1, 0),
        (Quiz, "axbcd", {"oracle": True}, 2, 1),
    ],
)
def test_when_attempts_end_and_which_counts(suite, hints, options, played, counted):
    found = trial(suite(), Says(hints), **options)
    assert (len(found.attempts), found.counted) == (played, counted)


def test_a_memory_never_sees_a_hidden_outcome():
    memory = Says("xabcd")
    assert trial(Quiz(), memory).episode.success
    seen = memory.contexts[-1].earlier[0]
    assert (seen.hint, seen.success, seen.score, seen.feedback, seen.steps[0].reward) == ("x", False, 0, None, 0)


def test_the_token_budget():
    class Counting(Parrot):
        def act(self, turns):
            return [Action(action, 40) for action in super().act(turns)]

    found = trial(Doors(), Says("abcde"), Counting(), tokens=100)
    assert [episode.tokens for episode in found.attempts] == [40, 40, 40]
    assert type(found.episode.steps[0].action) is str


def test_a_memory_may_act_for_the_agent():
    class Acting(Says):
        def wrap(self, agent):
            return type("Own", (), {"act": lambda _, turns: ["x"] * len(turns)})()

    assert trial(Doors(), Acting("a")).episode.success


def test_a_test_task_cannot_be_practised():
    scheduler = gym_scheduler(Doors(), Parrot())
    with pytest.raises(MempiError, match="9 locked is not a train or validation task"):
        TrainingRollouts(scheduler).hinted([(scheduler.contexts(["9 locked"])[0], "x")])
