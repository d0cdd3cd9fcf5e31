"""GEPA: one instruction for all tasks, optimised by the `gepa` package with Stage 2's episodes.

It is what an agent's builder would try first, and it shows whether a hint needs to depend on the task.
"""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from types import SimpleNamespace
from typing import Any

from mempi.errors import require, require_extra
from mempi.memory.base import Tally
from mempi.memory.baseline_base import Baseline, episode_reward
from mempi.memory.llm_hints import ask, needed, told, usable
from mempi.memory.matched_budget import MAX_REQUESTS_PER_EPISODE, MatchedBudget, affordable
from mempi.memory.store import is_about, joined
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.runtime.training_record import TrainingRecord
from mempi.types import Bank, Context, Episode, Guidance, LanguageModel
from mempi.utils.progress import Progress
from mempi.utils.secrets import hide_secrets
from mempi.utils.seeding import derive_seed
from mempi.utils.text import both_ends

log = logging.getLogger(__name__)

COMPONENT = "instruction"  # gepa optimises named texts, and here there is one
MIN_CANDIDATES = 4  # the budget must be able to validate this many
NO_INSTRUCTION = "(none yet)"

Candidate = Mapping[str, str]
Examples = Mapping[str, Sequence[Mapping[str, str]]]  # by component


class Gepa(Baseline):
    """Gives every task the instruction that did best on validation, of those that GEPA evolved from `instruction`.

    `llm` reflects on `minibatch` training episodes at a time. It plays at most `episodes`, validation included.
    """

    def __init__(
        self,
        llm: LanguageModel | None,
        episodes: int | None = None,
        instruction: str = "",
        minibatch: int = 3,
        from_bank: bool | None = None,
        temperature: float = 0.7,
        max_tokens: int = 512,
        max_trace_chars: int = 3000,
        training_record: TrainingRecord | None = None,
        seed: int = 0,
    ) -> None:
        require_extra("gepa", "gepa")
        super().__init__()
        require(min(minibatch, max_tokens, max_trace_chars) > 0, "its sizes and counts must be above 0")
        require(temperature >= 0, "temperature cannot be negative")
        self._budget = MatchedBudget(episodes, training_record)
        self._llm = needed(llm)
        self._reflector = _Reflector(self._llm, max_tokens, temperature, self.tally, seed)
        self.needs_bank = bool(training_record and training_record.trains_on_bank) if from_bank is None else from_bank
        self.instruction = instruction
        self._first_instruction = instruction
        self._minibatch = minibatch
        self._max_trace_chars = max_trace_chars
        self._seed = seed

    @property
    def settings(self) -> dict[str, Any]:  # type: ignore[override]
        """The instruction in use."""
        return {"instruction": self.instruction}

    @property
    def caveat(self) -> str | None:  # type: ignore[override]
        """Says so if the search changed nothing."""
        unchanged = self.instruction == self._first_instruction
        return "found no instruction that did better on validation than its first" if unchanged else None

    def fingerprint(self) -> str:
        return self._budget.fingerprint()

    def episodes_to_fit(self, train_tasks: int, validation_tasks: int, attempts: int) -> int | None:
        return self._budget.given

    def fit(self, bank: Bank, play: TrainingRollouts) -> None:
        """Runs `gepa.optimize`. The bank's hints for a task join the feedback on it, as Stage 1 has seen them too."""
        import gepa

        held_out = play.contexts("validation")
        budget = self._budget.episodes(len(held_out))
        validation = affordable(held_out, budget, MIN_CANDIDATES, self._seed)
        # An iteration plays a minibatch with the parent and with the child, and validates a child that wins.
        iteration = 2 * self._minibatch + len(validation)
        needed = len(validation) + iteration
        require(budget >= needed, f"{budget} episodes are too few for its minibatch; give {needed}, or a smaller one")
        last_episode = play.episodes + budget
        last_request = play.requests + MAX_REQUESTS_PER_EPISODE * budget

        def is_spent() -> bool:
            return play.episodes + iteration > last_episode or play.requests >= last_request

        adapter = _Adapter(play, bank, self._reflector, self._max_trace_chars, Progress("GEPA, episodes", budget))
        result = gepa.optimize(
            seed_candidate={COMPONENT: self._first_instruction},
            trainset=play.contexts("train"),
            valset=validation,
            adapter=adapter,
            reflection_minibatch_size=self._minibatch,
            # Its own limit, max_metric_calls, lets the last iteration run over.
            stop_callbacks=lambda _: adapter.error is not None or is_spent(),
            logger=SimpleNamespace(log=log.debug),
            track_best_outputs=False,
            seed=self._seed,
        )
        if adapter.error:
            raise adapter.error
        self.tried = [
            {"instruction": each[COMPONENT], "success": fmean(s >= 1 for s in scores.values()), "reward": reward}
            for each, scores, reward in zip(
                result.candidates, result.val_subscores, result.val_aggregate_scores, strict=True
            )
        ]
        self.instruction = max(self.tried, key=lambda each: (each["success"], each["reward"]))["instruction"]

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        return [Guidance(self.instruction or None) for _ in contexts]

    def measure(self, contexts: Sequence[Context], episodes: Sequence[Episode]) -> dict[str, int]:
        """What its reflection model did, which the agent's tokens leave out."""
        return {
            **super().measure(contexts, episodes),
            "candidates": len(self.tried),
            "reflections": self.tally.outputs,
            "reflection_tokens": self.tally.tokens,
        }

    def write_state(self, folder: Path) -> Any:
        return self.instruction

    def read_state(self, folder: Path, state: Any) -> None:
        require(isinstance(state, str), f"{folder} holds no instruction")
        self.instruction = state


class _Reflector:
    """Has the memories' model answer gepa's own reflection prompt."""

    def __init__(self, llm: LanguageModel, max_tokens: int, temperature: float, tally: Tally, seed: int) -> None:
        self._llm = llm
        self._max_tokens = max_tokens
        self._temperature = temperature
        self._tally = tally
        self._seed = seed

    def improved(self, instruction: str, examples: Sequence[Mapping[str, str]]) -> str | None:
        """A new instruction, or None if the model wrote nothing that is worth playing."""
        from gepa.strategies.instruction_proposal import InstructionProposalSignature

        shown = {"current_instruction_doc": instruction or NO_INSTRUCTION, "dataset_with_feedback": examples}
        messages = [{"role": "user", "content": InstructionProposalSignature.prompt_renderer(shown)}]
        seed = derive_seed(self._seed, self._tally.outputs)
        (reply,) = ask(self._llm, [messages], self._max_tokens, temperature=self._temperature, seed=seed)
        proposed = str(InstructionProposalSignature.output_extractor(reply.text.strip())["new_instruction"])
        is_usable = usable(proposed) and proposed != NO_INSTRUCTION
        self._tally.add_reply(reply, is_usable)
        return proposed if is_usable and proposed != instruction else None


class _Adapter:
    """gepa's `GEPAAdapter`: a candidate is the hint for every task."""

    def __init__(
        self, play: TrainingRollouts, bank: Bank, reflector: _Reflector, max_chars: int, progress: Progress
    ) -> None:
        self._play = play
        self._bank = bank
        self._reflector = reflector
        self._max_chars = max_chars
        self._progress = progress
        self.error: Exception | None = None  # gepa swallows those of reflection, a spending cap among them

    def evaluate(self, batch: Sequence[Context], candidate: Candidate, capture_traces: bool = False) -> Any:
        from gepa import EvaluationBatch

        episodes = self._play.hinted([(context, candidate[COMPONENT]) for context in batch])
        self._progress.advance(len(episodes))
        # gepa needs a score for each task. A fault gets the mean of the others, which moves no mean.
        neutral = fmean([episode_reward(episode) for episode in episodes if not episode.fault] or [0.0])
        scores = [neutral if episode.fault else episode_reward(episode) for episode in episodes]
        return EvaluationBatch(episodes, scores, list(zip(batch, episodes, strict=True)))

    def make_reflective_dataset(self, candidate: Candidate, played: Any, components: Sequence[str]) -> Examples:
        return {COMPONENT: [self._example(*pair) for pair in played.trajectories if not pair[1].fault]}

    def propose_new_texts(self, candidate: Candidate, examples: Examples, components: Sequence[str]) -> Candidate:
        if self.error or not examples[COMPONENT]:
            return {}
        try:
            proposed = self._reflector.improved(candidate[COMPONENT], examples[COMPONENT])
        except Exception as error:
            self.error = error
            return {}
        return {COMPONENT: proposed} if proposed else {}

    def _example(self, context: Context, episode: Episode) -> dict[str, str]:
        feedback = [f"The task was {'solved' if episode.success else 'not solved'}, with a score of {episode.score:g}."]
        if hints := joined(entry.hint for entry in self._bank if is_about(entry, context)):
            feedback.append(f"Advice from earlier attempts at it: {hints}")
        parts = {"Inputs": context.task.goal, "Generated Outputs": told(episode), "Feedback": " ".join(feedback)}
        even_limit = self._max_chars + self._max_chars % 2
        return {name: both_ends(hide_secrets(text), even_limit) for name, text in parts.items()}
