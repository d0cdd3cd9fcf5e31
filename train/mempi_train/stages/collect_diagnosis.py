"""Why collection gave no hints or too few, and what the user can do about it."""

from collections.abc import Sequence

from mempi.bank.hinters.quoting import QuotingHinter
from mempi.bank.hinters.reflecting import LlmHinter
from mempi.types import Episode, Hinter

MIN_TRIES_TO_JUDGE = 4  # fewer, as in a pilot, show no trend
MIN_UNSOLVED_SHARE = 0.1  # with fewer tasks left, more tries have little to find
OWN_HINTS = (
    "bank=hints.csv gives hints of your own, in task and hint columns; logs= takes episodes of a stronger agent."
)
NO_BANK = (
    "distill.enabled=false algo.imitation_weight=0 memories=[none,mempi] trains without a bank. That learns only if "
    "the untrained guide's hints sometimes raise the score."
)


def hinter_cannot_read(episodes: Sequence[Episode], hinter: Hinter) -> bool:
    """Whether the episodes say nothing that a built-in hinter could learn from, so that more tries are no use."""
    sound = [episode for episode in episodes if not episode.fault]
    readable = any(episode.steps or (episode.feedback and isinstance(hinter, LlmHinter)) for episode in sound)
    return bool(sound) and not readable and type(hinter) in (QuotingHinter, LlmHinter)


def advice_to_go_on(tries: Sequence[Sequence[Episode]]) -> str | None:
    """Says so if exploring stopped while it was still solving tasks. `tries` holds the episodes of each round."""
    if len(tries) < MIN_TRIES_TO_JUDGE:
        return None
    late = [episode for one_try in tries[len(tries) // 2 :] for episode in one_try]
    found = sum(episode.success for episode in late)
    unsolved = sum(not episode.success for episode in tries[-1])
    if not found or unsolved < MIN_UNSOLVED_SHARE * len(tries[0]):
        return None
    return (
        f"{unsolved} of {len(tries[0])} training tasks are unsolved, and the later half of the tries still solved "
        f"{found} in {len(late)} episodes. A higher collect.tries may add more than Stage 2 does for the same "
        "episodes; a run with the same stage_dir reuses those played so far"
    )


def explain_empty_log_bank(episodes: Sequence[Episode], hinter: Hinter, logs: str) -> str:
    """The cause, and the way forward."""
    if isinstance(hinter, LlmHinter):
        return f"the hinter's model gave no whole hint for {logs}; raise hinter.max_tokens, or choose a stronger model"
    if not any(episode.success for episode in episodes):
        return f"no episode in {logs} succeeded, so there is nothing to quote; hinter=llm learns from failures"
    return f"the successes in {logs} have no step to quote; hinter=openai or hinter=llm has a model write the hints"


def explain_empty_bank(episodes: Sequence[Episode], hinter: Hinter) -> str:
    """The cause, and the options."""
    sound = [episode for episode in episodes if not episode.fault]
    if not sound:
        return f"all {len(episodes)} episodes were faults; the last: {episodes[-1].feedback}"
    if hinter_cannot_read(episodes, hinter):
        cause = "they came with no messages to learn from"
        options = ["Return the agent's conversation, as RolloutResult(score, messages=...)."]
    elif isinstance(hinter, LlmHinter):
        cause = "the hinter's model gave no whole hint; a warning above says why"
        options = ["Raise hinter.max_tokens, or choose a stronger model with hinter=openai."]
    elif not any(episode.success for episode in sound):
        cause = f"the agent never succeeded alone (its best score was {max(each.score for each in sound):g})"
        options = [
            "hinter=openai or hinter=llm has a model write hints from failures and from your scorer's feedback.",
            "collect.tries or collect.temperature, raised, explores more; your own function must take temperature.",
            "Partial credit in the score is enough to start from, and env.success_score lowers the bar for a function "
            "or a command.",
        ]
    else:
        cause = f"{type(hinter).__name__} wrote nothing, although some succeeded"
        options = ["hinter=openai or hinter=llm has a model write the hints."]
    listed = "".join(f"\n  - {option}" for option in [*options, OWN_HINTS, NO_BANK])
    return f"{len(sound)} episodes gave no hints: {cause}. The episodes are saved. Your options:{listed}"
