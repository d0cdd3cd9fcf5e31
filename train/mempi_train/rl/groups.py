"""A step's experience: for each task, a group of branches that the agent has played from the same point."""

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from torch import Tensor

from mempi.guide.guide import Guide
from mempi.guide.sampling import SHARING_PROMPTS, Sample
from mempi.models.tokens import encode_text, fill_batches
from mempi.objective.advantages import silence_gain
from mempi.objective.score_scale import ScoreScales
from mempi.rollout.scheduler import Scheduler
from mempi.types import Context, Episode, Request, Reward
from mempi.utils.seeding import derive_seed
from mempi_train.rl.fork_points import advice

T = TypeVar("T")


@dataclass
class Branch:
    """One play of a group's task, with a sampled hint or with none."""

    sample: Sample | None  # None: the guide abstained
    episode: Episode
    reward: float
    decision_advantage: float = 0.0
    content_advantages: Sequence[float] = ()  # one a token
    played: bool = True  # False: an abstain branch whose reward is an estimate alone
    length_share: float = 0.0  # the tokens of all its hints, over the most that one may have
    is_repeat: bool = False  # it shares the episode of an earlier branch with the same hint

    @property
    def ids(self) -> tuple[int, ...]:
        """The hint's token ids; none where the guide abstained."""
        return self.sample.ids if self.sample else ()


@dataclass
class Group:
    """The branches of one task, which are compared with each other."""

    context: Context
    prompt: Sequence[int]  # token ids
    features: Tensor  # [width]: the hidden state that the decision head reads
    speak_probability: float
    branches: list[Branch]
    estimated_delta: float | None = None  # a critic's
    stale_probability: float | None = None  # of speaking, where an older guide made the decisions
    searched: dict[str, Branch] = field(default_factory=dict)  # by hint, without samples: what `algo.search` tried

    @property
    def sampler_probability(self) -> float:
        """The speak probability that `decide` was given."""
        return self.speak_probability if self.stale_probability is None else self.stale_probability

    @property
    def rewards(self) -> list[float]:
        """Of each branch."""
        return [branch.reward for branch in self.branches]

    @property
    def spoke(self) -> list[bool]:
        """Whether each branch has a hint."""
        return [branch.sample is not None for branch in self.branches]

    @property
    def delta(self) -> float | None:
        """Δ: what abstaining earned over speaking. None unless both were tried, or a critic estimates it."""
        return silence_gain(self.rewards, self.spoke) if self.estimated_delta is None else self.estimated_delta

    @property
    def all_failed(self) -> bool:
        """Whether no branch succeeded."""
        return not any(branch.episode.success for branch in self.branches)


Write = Callable[[Sequence[Sequence[int]], int], list[Sample]]
Plan = list[tuple[Group, list[Sample | None]]]  # groups without branches, and the hint of each branch to be played


def play_groups(
    guide: Guide,
    scheduler: Scheduler,
    contexts: Sequence[Context],
    decide: Callable[[float], list[bool]],
    reward: Reward,
    temperature: float,
    seed: int,
    write: Write | None = None,
    skip_abstain: Container[str] = (),
    share_repeats: bool = False,
) -> list[Group]:
    """Samples the branches as `plan_groups` does, plays them, and rewards them."""
    plan = plan_groups(guide, contexts, decide, temperature, seed, write, skip_abstain)
    episodes = scheduler.play(requests_of(plan, share_repeats), rollout=scheduler.rollout.with_memory(advice(guide)))
    return rewarded_groups(guide, scheduler, plan, episodes, reward, share_repeats)


def plan_groups(
    guide: Guide,
    contexts: Sequence[Context],
    decide: Callable[[float], list[bool]],
    temperature: float,
    seed: int,
    write: Write | None = None,
    skip_abstain: Container[str] = (),
) -> Plan:
    """`decide` turns a speak probability into a group's decisions.

    `write` samples a hint for each prompt in the guide's place. The tasks in `skip_abstain` play no abstain branch.
    """
    plan: Plan = []
    unwritten: list[tuple[Group, list[bool]]] = []
    encoded = list(zip(contexts, guide.encode_all([context.shown for context in contexts]), strict=True))
    for batch in prompt_batches(guide, encoded):
        prefill = guide.prefill([prompt for _, prompt in batch])
        features = prefill.features.cpu()
        for row, probability in enumerate(guide.speak_probabilities(prefill.features)):
            group = Group(*batch[row], features[row].clone(), probability, [])
            skips = group.context.task.id in skip_abstain
            unwritten.append((group, [speaks for speaks in decide(probability) if speaks or not skips]))
        if not write:
            owners = [row for row, (_, decisions) in enumerate(unwritten) for speaks in decisions if speaks]
            plan += _with_hints(unwritten, guide.write(prefill, owners, temperature, derive_seed(seed, len(plan))))
            unwritten = []
        del prefill  # its cache must be gone before the next is made
    if write:  # in one call, since such an engine makes its own batches
        prompts = [group.prompt for group, decisions in unwritten for speaks in decisions if speaks]
        plan = _with_hints(unwritten, write(prompts, derive_seed(seed, 0)))
    return plan


def prompt_batches(guide: Guide, encoded: Sequence[tuple[T, list[int]]]) -> Iterator[list[tuple[T, list[int]]]]:
    """Items with their prompts' token ids, in batches that the guide can write many hints for."""
    if not guide.gpu_bytes:
        return fill_batches(encoded, lambda item: len(item[1]), guide.batch_tokens)
    # Prompts are padded to the longest, and past SHARING_PROMPTS each hint would copy its prompt's cache.
    longest = guide.batch_share(max((len(prompt) for _, prompt in encoded), default=1))
    return fill_batches(encoded, lambda _: 1, min(guide.batch_tokens // longest, SHARING_PROMPTS))


def _with_hints(decided: Sequence[tuple[Group, list[bool]]], samples: Sequence[Sample]) -> Plan:
    hints = iter(samples)
    return [(group, [next(hints) if speaks else None for speaks in decisions]) for group, decisions in decided]


def requests_of(plan: Plan, share_repeats: bool = False) -> list[Request]:
    """One for each branch, or with `share_repeats` for each different one."""
    requests = [
        Request(group.context.task.id, (sample.text or None) if sample else None, group.context.history)
        for group, samples in plan
        for sample in samples
    ]
    return list(dict.fromkeys(requests)) if share_repeats else requests


def rewarded_groups(
    guide: Guide,
    scheduler: Scheduler,
    plan: Plan,
    episodes: Sequence[Episode],
    reward: Reward,
    share_repeats: bool = False,
) -> list[Group]:
    """The plan's groups, given the episodes of its requests. Branches that ended in a fault are left out."""
    planned = [(group, sample) for group, samples in plan for sample in samples]
    places = _places(requests_of(plan)) if share_repeats else range(len(episodes))
    used = set()
    for (group, sample), place in zip(planned, places, strict=True):
        episode = episodes[place]
        is_repeat = place in used
        used.add(place)
        if not episode.fault:
            # A hint that comes later costs as much as one now, or waiting would always pay.
            tokens = count_tokens(guide, _later_hints(episode, group)) + (sample.length if sample else 0)
            share = tokens / guide.prompt.max_hint_tokens
            earned = reward(episode, share)
            if is_finite(earned):
                group.branches.append(Branch(sample, episode, float(earned), length_share=share, is_repeat=is_repeat))
            elif not is_repeat:
                scheduler.report_fault(episode, f"algo.reward gave {earned!r:.60}, which is not a finite number")
    return [group for group, _ in plan if group.branches]


def _places(requests: Sequence[Request]) -> list[int]:
    """Each request's place among the different ones."""
    place_of = {request: place for place, request in enumerate(dict.fromkeys(requests))}
    return [place_of[request] for request in requests]


def is_finite(reward: Any) -> bool:
    """Whether what a reward function gave is a finite number."""
    try:
        return math.isfinite(reward)
    except TypeError:
        return False


def _later_hints(episode: Episode, group: Group) -> list[str]:
    steps = episode.steps[len(group.context.history) :]
    return replace(episode, steps=steps).hints[bool(steps[0].hint) :] if steps else []


def count_tokens(guide: Guide, hints: Sequence[str]) -> int:
    """Of all the hints together."""
    return sum(len(encode_text(guide.tokenizer, hint)) for hint in hints)


def rescale(groups: Sequence[Group], reward: Reward, score_scales: ScoreScales) -> None:
    """Shows the scales these episodes. If that widens one, the branches' rewards are worked out again."""
    branches = [branch for group in groups for branch in group.branches]
    if score_scales.observe([branch.episode for branch in branches]):
        for branch in branches:
            branch.reward = float(reward(branch.episode, branch.length_share))


def waive_length_penalty(group: Group, reward: Reward) -> Group:
    """Where every branch failed, the length term alone would teach silence and brevity on the hardest tasks."""
    if not group.all_failed:
        return group
    waived = [
        replace(each, reward=reward(each.episode, 0.0)) if each.sample or each.episode.hints else each
        for each in group.branches
    ]
    return replace(group, branches=waived) if all(is_finite(each.reward) for each in waived) else group
