"""Keeps the figures of finished runs, without their episodes: python eval/results/keep.py NAME RUN_FOLDER...

NAME is the experiment's. A run replaces the kept one of its folder's name, and the others stay.
Afterwards, render.py brings the docs up to date.
"""

import json
import sys
from pathlib import Path
from statistics import pstdev
from typing import Any

from mempi.runtime.run_folder import RESULTS
from mempi.utils.files import read_json, write_text
from mempi_eval.episodes import read_trials
from mempi_eval.outcomes import is_graded
from mempi_eval.results import FORMAT

FIGURES = (
    *("success", "score", "speak_rate", "hint_tokens", "agent_tokens", "memory_tokens", "unusable_share"),
    *("episode_seconds", "episode_deviation_seconds", "forgetting", "probes", "measures"),
    *("total_fit_episodes", "total_fit_tokens"),
)


def reduced(folder: Path) -> dict[str, Any]:
    results = read_json(folder / RESULTS, FORMAT)
    trials = read_trials(folder)
    played = [{t.episode.task.id: t.episode for t in each if not t.episode.fault} for each in trials.values()]
    tasks = sorted(set.intersection(*map(set, played)))
    memories = {}
    for row in results["results"]:
        episodes = [played[list(trials).index(row["memory"])][task_id] for task_id in tasks]
        memories[row["memory"]] = {key: row[key] for key in FIGURES if row.get(key) not in (None, {})} | {
            "settings": {k: v for k, v in row.get("settings", {}).items() if not isinstance(v, dict | list)},
            "by_kind": row.get("by_kind", {}),
            "token_deviation": pstdev(row["stream"]["tokens"]),
            # A character for each task, in the order of their ids.
            "won": "".join(str(int(each.success)) for each in episodes),
            "spoke": "".join(str(int(bool(each.hints))) for each in episodes),
        }
        if is_graded((each.score for each in episodes), success_varies=True):
            memories[row["memory"]]["scores"] = [round(each.score, 3) for each in episodes]
    return {"split": results["split"], "seed": results["seed"], "memories": memories}


def main(name: str, *folders: str) -> None:
    path = Path(__file__).with_name(f"{name}.json")
    runs = read_json(path, FORMAT)["runs"] if path.exists() else {}
    runs |= {Path(folder).name: reduced(Path(folder)) for folder in folders}
    rounded = json.loads(json.dumps(runs), parse_float=lambda text: round(float(text), 5))
    lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(run)}" for key, run in rounded.items())
    write_text(path, f'{{"format": {FORMAT}, "runs": {{\n{lines}\n}}}}\n')


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) > 2 else sys.exit(__doc__)
