"""The ReAct agent's prompts extend one another, so that servers can cache them."""

from itertools import pairwise

from endpoints import refused, said

from mempi import Observation, Step, Task, Turn
from mempi.agents.react import ReactAgent


def episode_turns(count, episode_id="e"):
    history = ()
    for number in range(count):
        observation = Observation(f"Room {number:02}.", ("look", f"open door {number}"))
        yield Turn(Task("t", "Get out."), "Room 00.", history, observation, "Hurry.", episode_id=episode_id)
        history += (Step("look", f"Room {number + 1:02}."),)


def prompts(endpoint, turns, **options):
    agent = ReactAgent(model="m", base_url=endpoint.url, **options)
    for turn in turns:
        agent.act_alone(turn)
    return [body["messages"] for body in endpoint.requests]


def extensions(sent):
    return [later[: len(earlier)] == earlier for earlier, later in pairwise(sent)]


def test_each_prompt_is_a_prefix_of_its_episode_s_next(endpoint):
    interleaved = [turn for pair in zip(episode_turns(6, "a"), episode_turns(6, "b"), strict=True) for turn in pair]
    assert extensions(prompts(endpoint, interleaved)[::2]) == [True] * 5


def test_earlier_lists_can_be_left_out(endpoint):
    last = prompts(endpoint, episode_turns(3), past_action_lists=False)[-1]
    assert str(last).count("Admissible") == 1


def test_an_overflow_sheds_earlier_lists_before_any_step(endpoint):
    endpoint.answer = lambda body: refused(413) if str(body).count("Admissible") > 1 else said("look")
    last = str(prompts(endpoint, episode_turns(4))[-1])
    assert all(f"Room 0{number}" in last for number in range(4))


def test_a_full_prompt_keeps_its_start_for_several_turns(endpoint):
    sent = prompts(endpoint, episode_turns(60), max_prompt_chars=240, past_action_lists=False)
    starts = {messages[1]["content"] for messages in sent[20:]}
    assert 1 < len(starts) <= 8
    assert all("Get out." in start and "Hurry." in start for start in starts)
    assert all(14 <= str(messages).count("Room") <= 20 for messages in sent[20:])
