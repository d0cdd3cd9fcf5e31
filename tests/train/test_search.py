"""Where the guide only repeats hints that have failed, a beam search gives the critic other candidates."""

import itertools
from pathlib import Path

import pytest
import torch
from helpers import DOORS, ON_POLICY, Doors, Parrot, config, read_jsonl, shake, tiny_guide

from mempi import Guide, read_episodes
from mempi.guide.beam_search import beam_search
from mempi_train import train
from mempi_train.launching import run_training

# The bank is wrong but for one of its 33 hints, and sampling at this temperature never gives that one.
SURE_AND_WRONG = [
    *DOORS,
    *("guide=tiny", 'guide.prompt.template="{task}"', "guide.prompt.max_hint_tokens=3", "memories=[]"),
    *("bank=hints.csv", "distill.epochs=20", "distill.learning_rate=5e-3", "algo.temperature=0.1"),
    *("algo.tasks_per_step=16", "algo.learning_rate=2e-3", "algo.imitation_weight=0"),
]


@pytest.fixture(autouse=True)
def _bank():
    rows = [f"{task},{hint}" for task in Doors().task_ids("train") for hint in "yz"]
    Path("hints.csv").write_text("\n".join(["task,hint", *rows, "0 open,x"]))


def steps_of(run):
    return [line for line in read_jsonl(f"{run}/metrics.jsonl") if line["stage"] == "reinforce"]


class Chain:
    """A model whose next token depends on the prompt and on all tokens so far."""

    def __init__(self, prompts):
        self.rows = [(prompt,) for prompt in range(prompts)]

    def logits(self, row):
        return 2 * torch.randn(3, generator=torch.Generator().manual_seed(hash(row) % 2**31))

    def advance(self, rows, tokens):
        self.rows = [(*self.rows[row], token) for row, token in zip(rows, tokens.tolist(), strict=True)]
        return torch.stack([self.logits(row) for row in self.rows]), None


def test_a_wide_beam_ranks_every_whole_hint():
    model = Chain(2)
    found = beam_search(model, torch.stack([model.logits(row) for row in model.rows]), [40, 40], end=0, max_tokens=4)
    whole = [(*start, 0) for length in range(4) for start in itertools.product((1, 2), repeat=length)]
    for prompt, hints in enumerate(found):
        log_probs = {
            hint: sum(model.logits((prompt, *hint[:n])).log_softmax(0)[token] for n, token in enumerate(hint))
            for hint in whole
        }
        assert hints == sorted(whole, key=log_probs.get, reverse=True)


def test_a_prompts_beams_do_not_depend_on_its_batch():
    guide = shake(tiny_guide(max_hint_tokens=4))
    with torch.no_grad():  # so that hints end
        guide.backbone.get_output_embeddings().weight[guide.tokenizer.eos_token_id] *= 20
    prompts = [guide.encode(task, "") for task in ("a", "a longer task", "third")]
    alone = [guide.likeliest(guide.prefill([prompt]), [5])[0] for prompt in prompts]
    assert any(len(hints) > 1 for hints in alone)
    assert guide.likeliest(guide.prefill(prompts), [5, 5, 5]) == alone


@pytest.mark.parametrize(("option", "is_found"), [("algo.search=true", True), ("algo.search=false", False)])
def test_the_search_finds_a_hint_that_is_never_sampled(option, is_found):
    run_training(config(*SURE_AND_WRONG, "stop_after=distill", "output_dir=sure"))
    Path("hints.csv").write_text(Path("hints.csv").read_text().removesuffix("0 open,x"))
    start = ["guide.checkpoint=sure/distilled", "distill.enabled=false"]
    run_training(config(*SURE_AND_WRONG, *start, option, "algo.steps=12", "output_dir=run"))
    hint = Guide.from_pretrained("run/guide").advise_batch([("9 locked", "")], 0.0)[0].text
    assert (hint == "x") == is_found
    assert ("x" in {episode.hint for episode in read_episodes("run")}) == is_found


def test_a_hint_that_the_reward_forbids_is_not_taught():
    def reward(episode, length_share):
        return episode.success - 2.0 * (episode.hint == "x")

    rows = [f"{task},{hint}" for task in Doors().task_ids("train") for hint in "xxy"]
    Path("hints.csv").write_text("\n".join(["task,hint", *rows]))
    train(config=config(*SURE_AND_WRONG, "algo.steps=8", "output_dir=run"), reward=reward)
    assert Guide.from_pretrained("run/distilled").advise("9 locked").text == "x"
    assert any(row.success and row.hint == "x" for row in read_episodes("run"))
    assert Guide.from_pretrained("run/checkpoints/step-000008").advise_batch([("9 locked", "")], 0.0)[0].text != "x"


@pytest.mark.parametrize("options", [[], [ON_POLICY, "algo.share_repeats=false"], ["algo.max_staleness=1"]])
def test_the_episodes_counted_are_those_that_a_noisy_agent_plays(monkeypatch, options):
    turns = []
    monkeypatch.setattr(Parrot, "deterministic", False)
    monkeypatch.setattr(Parrot, "act", lambda _, asked: turns.extend(asked) or [turn.hint or "" for turn in asked])
    run_training(config(*SURE_AND_WRONG, *options, "algo.steps=2", "output_dir=run"))
    counts = [line["episodes"] for line in steps_of("run")]
    assert sum(counts) == sum(not turn.task.id.startswith("8") for turn in turns)
    assert counts == ([128, 128] if ON_POLICY in options else [16, 16])
