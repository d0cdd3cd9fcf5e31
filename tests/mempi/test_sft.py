"""The one supervised loop, against TRL's."""

import torch
from datasets import Dataset
from helpers import tiny_guide
from trl import SFTConfig, SFTTrainer

from mempi import Entry
from mempi.finetuning.engine import Engine
from mempi.finetuning.sft import WARMUP_SHARE, bank_loop, examples_of
from mempi.memory.memory_r1.trl_options import quiet_options


def test_the_loop_takes_the_steps_of_trls_trainer():
    bank = [Entry(f"task {number % 5}", "", f"hint {number}") for number in range(8)]
    ours, theirs = tiny_guide(), tiny_guide()
    bank_loop(Engine(ours, micro_batch_tokens=20), bank, epochs=2.5, learning_rate=1e-3, batch_size=2, seed=3).run()

    class Trainer(SFTTrainer):
        def compute_loss(self, model, inputs, *_, **__):
            return -theirs.score(inputs["branches"], model=model).log_probs.mean()

    def collate(rows):
        return {"branches": [(row["input_ids"], hint) for row in rows for hint in row["hints"]]}

    rows = [{"input_ids": prompt, "hints": hints} for prompt, hints in examples_of(theirs, bank)]
    options = SFTConfig(
        num_train_epochs=2.5,
        learning_rate=1e-3,
        warmup_steps=WARMUP_SHARE,
        per_device_train_batch_size=2,
        dataset_kwargs={"skip_prepare_dataset": True},
        max_length=None,
        **quiet_options(theirs, "trl", 3),
    )
    Trainer(theirs.backbone, options, collate, Dataset.from_list(rows), processing_class=theirs.tokenizer).train()
    assert any(weight.any() for name, weight in ours.trainable_weights().items() if "lora_B" in name)
    torch.testing.assert_close(ours.trainable_weights(), theirs.trainable_weights(), atol=2e-5, rtol=0)
