"""Mem-π and its controls on Advisor Models' review lengths, each with the same budget and the same candidate hints.

The options after -- go to every run, and must give env.data_dir, agent.base_url and agent.model.

The controls share one collection, which plays the candidates at random, two on a task. Retrieval and Stage 1 learn
from its successes. The best fixed hint and the ceiling are told what each reader wants, and score every review of the
collection for all readers.
"""

import argparse
import csv
import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from mempi import Context, Episode, Guidance, read_episodes
from mempi.bank.ideas import load_given_bank
from mempi.utils.seeding import derive_seed
from mempi_envs.writing.review_lengths import ReviewLengths, length_score
from mempi_eval import evaluate
from mempi_train import train

CANDIDATES = Path(__file__).parents[2] / "examples/reviews/hints.csv"
PARTS = ("collection", "references", "imitation", "mempi", "comparison")


@dataclass
class Rule:
    """A memory that gives each task the hint that `hint_for` has for its id."""

    hint_for: Callable[[str], str]

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        return [Guidance(self.hint_for(context.task.id)) for context in contexts]


@dataclass
class Benchmark:
    """Each of `PARTS` is a method that writes a folder under `output`, and goes on from what is there."""

    output: Path
    episodes: int
    options: Sequence[str]

    def collection(self) -> None:
        """Half as many training tasks as there are episodes, each with two different candidates."""
        hints = [entry.hint for entry in load_given_bank(CANDIDATES)]

        def pair(task_id: str) -> list[str]:
            return random.Random(derive_seed(task_id)).sample(hints, 2)

        rules = {"first": Rule(lambda task_id: pair(task_id)[0]), "second": Rule(lambda task_id: pair(task_id)[1])}
        options = ["split=train", f"max_tasks.train={self.episodes // 2}", "memories=[first,second]"]
        evaluate(output_dir=self.output / "collection", memories=rules, overrides=self._with(*options))

    def references(self) -> None:
        """No memory, the best fixed hint, and the best candidate for each reader."""
        data_dir = next(option.partition("=")[2] for option in self.options if option.startswith("env.data_dir="))
        problems = ReviewLengths(data_dir).problems
        tastes = {problem.gold for problem in problems.values()}
        lengths = defaultdict[str, list[int]](list)
        for episode in self._collected():
            lengths[episode.hints[0]].append(len(episode.steps[0].action.split()))

        def best_for(*wanted: int) -> str:
            return max(lengths, key=lambda hint: fmean(length_score(n, each) for n in lengths[hint] for each in wanted))

        rules = {
            "fixed_hint": Rule(lambda task_id: best_for(*tastes)),
            "ceiling": Rule(lambda task_id: best_for(problems[task_id].gold)),
        }
        overrides = self._with("memories=[none,fixed_hint,ceiling]")
        evaluate(output_dir=self.output / "references", memories=rules, overrides=overrides)

    def imitation(self) -> None:
        """Retrieval and Stage 1, from the hints that succeeded in the collection."""
        bank = self.output / "successes.csv"
        with bank.open("w", encoding="utf-8", newline="") as file:
            rows = [(episode.task.goal, episode.hints[0]) for episode in self._collected() if episode.success]
            csv.writer(file).writerows([("task", "hint"), *rows])
        overrides = self._with(f"bank={bank}", "algo.steps=0", "memories=[retrieval,distilled]", "memory.retrieval.k=1")
        train(output_dir=self.output / "imitation", overrides=overrides)

    def mempi(self) -> None:
        """Training with the default settings. It plays no test task."""
        overrides = self._with(f"bank={CANDIDATES}", f"spending.max_episodes={self.episodes}", "memories=[]")
        train(output_dir=self.output / "mempi", overrides=overrides)

    def comparison(self) -> None:
        """The guide, and expert iteration from the same Stage 1."""
        overrides = self._with(f"run={self.output / 'mempi'}", "memories=[expert_iteration,mempi]")
        evaluate(output_dir=self.output / "comparison", overrides=overrides)

    def _collected(self) -> list[Episode]:
        return [row.episode for row in read_episodes(self.output / "collection") if not row.episode.fault]

    def _with(self, *options: str) -> list[str]:
        return ["experiment=review_lengths", f"stage_dir={self.output / 'stages'}", *options, *self.options]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--episodes", type=int, default=600)
    parser.add_argument("--output", type=Path, default=Path("outputs/review_lengths"))
    parser.add_argument("options", nargs="*")
    arguments = parser.parse_args()
    benchmark = Benchmark(arguments.output, arguments.episodes, arguments.options)
    for part in arguments.parts:
        getattr(benchmark, part)()
