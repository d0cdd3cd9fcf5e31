"""What the verdict says of a baseline that beat the guide."""

from pathlib import Path

import numpy as np
from helpers import evaluated

from mempi_eval.verdict import verdict


def last_sentence(servable, **solved):
    outcomes = {name: (np.arange(40) < count).astype(float)[:, None] for name, count in solved.items()}
    return verdict([{"memory": name, "servable": name in servable} for name in solved], outcomes)[-1]


def test_the_best_baseline_that_can_be_served_is_named_with_its_command():
    sentence = last_sentence({"mem0", "retrieval"}, none=0, distilled=5, mempi=10, mem0=25, retrieval=30, peam=40)
    assert sentence.startswith("The baseline retrieval beat Stage 2: success 0.750 against 0.250")
    assert sentence.endswith("mempi-serve checkpoint=<run>/memories/retrieval")


def test_a_lead_within_the_noise_is_no_win():
    assert "retrieval" not in last_sentence({"retrieval"}, none=0, distilled=5, mempi=10, retrieval=12)


def test_a_row_says_whether_its_memory_can_be_served():
    small = "agent=tiny", "max_tasks.validation=1", "max_tasks.test=1", "rollout.max_steps=1", "compare.attempts=2"
    Path("bank.csv").write_text("task,hint\nFetch it.,Look up.\n")
    results = evaluated(*small, "bank=bank.csv", "memories=[none,retrieval,self_critique,retry]")
    assert [row["memory"] for row in results["results"] if row["servable"]] == ["retrieval"]
