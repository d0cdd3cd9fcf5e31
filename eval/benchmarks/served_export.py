"""Plays a run's test tasks with its guide, and with its export in another runtime.

mempi-export checkpoint=RUN output_dir=my-guide format=gguf
llama-server -m my-guide/guide.gguf &
python eval/benchmarks/served_export.py RUN http://localhost:8080/v1
"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path

from openai import OpenAI

from mempi.guide.storage import read_settings
from mempi.types import Context, Guidance
from mempi_eval import evaluate
from mempi_eval.episodes import read_trials


class ServedExport:
    """A memory that asks an OpenAI-compatible server, as the export's model card says."""

    def __init__(self, base_url: str, max_tokens: int) -> None:
        self._client = OpenAI(base_url=base_url, api_key="none")
        self._max_tokens = max_tokens

    def advise(self, contexts: Sequence[Context]) -> list[Guidance]:
        return [Guidance(self._hint(context)) for context in contexts]

    def _hint(self, context: Context) -> str | None:
        reply = self._client.chat.completions.create(
            model="guide",
            messages=[
                {"role": "system", "content": context.observation},
                {"role": "user", "content": context.task.goal},
            ],
            temperature=0,
            max_tokens=self._max_tokens,
            extra_body={"repeat_penalty": 1},
        )
        return (reply.choices[0].message.content or "").strip() or None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path)
    parser.add_argument("base_url")
    options = parser.parse_args()
    served = ServedExport(options.base_url, read_settings(options.run / "guide").prompt.max_hint_tokens)
    with tempfile.TemporaryDirectory() as scratch:
        overrides = [f"run={options.run}", "memories=[mempi,export]"]
        rows = evaluate(output_dir=scratch, overrides=overrides, memories={"export": served}).results
        trials = read_trials(Path(scratch))
    guides = {trial.episode.task.id: trial.episode.hint for trial in trials["mempi"]}
    pairs = [(guides[trial.episode.task.id], trial.episode.hint) for trial in trials["export"]]
    figures = {
        "tasks": len(pairs),
        "same_decisions": sum(bool(guide) == bool(export) for guide, export in pairs),
        "same_answers": sum(guide == export for guide, export in pairs),
        **{name: {key: row[key] for key in ("success", "speak_rate")} for name, row in rows.items()},
    }
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
