"""Guides that see, on small random models with SmolVLM's and Qwen2.5-VL's architectures."""

import gc
import json
from pathlib import Path

import pytest
import torch
import transformers
from conftest import need_module, variant
from helpers import DEVICE, DOORS, Doors, Parrot, config, shake
from PIL import Image

from mempi import Guide, MempiError
from mempi.bank.bank import load_bank, save_bank
from mempi.episodes.records import TRAINING, Batch, Work
from mempi.episodes.table import EpisodeTable
from mempi.finetuning.sft import fine_tune
from mempi.guide import guide as guide_module
from mempi.guide import vision
from mempi.guide.backbone import Lora
from mempi.guide.prompt import PromptFormat
from mempi.llm.local_model import LocalModel
from mempi.memory.memory_r1.memory import MemoryR1
from mempi.memory.parammem.prefix import PrefixGuide
from mempi.memory.peam.memory import Peam
from mempi.models.loading import load_model
from mempi.models.tiny import tiny_tokenizer
from mempi.rollout.gym.loop import gym_scheduler
from mempi.rollout.training_rollouts import TrainingRollouts
from mempi.types import Context, Entry, Task
from mempi.utils.images import image_bytes
from mempi_envs.base import Scene, SplitSuite, TextEnv
from mempi_train import train
from mempi_train.preflight import check_training
from mempi_train.rl.batches import plan_of, proposals_of
from mempi_train.rl.groups import Branch
from mempi_train.rl.sampling import plan_groups
from mempi_train.rl.staleness import rescore

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "initializer_range": 0.3,
}
QWEN_TEMPLATE = (
    "{% for part in messages[0].content %}{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>"
    "{% else %}{{ part.text }}{% endif %}{% endfor %}"
)
RED, BLUE = (image_bytes(Image.new("RGB", size, colour)) for colour, size in (("red", (112, 56)), ("blue", (56, 168))))


def small_smolvlm(_):
    processor, config = (
        transformers.AutoProcessor.from_pretrained(SMOLVLM),
        transformers.AutoConfig.from_pretrained(SMOLVLM),
    )
    config.text_config.update({**TEXT, "head_dim": 16})
    config.vision_config.update(
        {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    )
    return processor, config


def small_qwen(patch):
    tokenizer = tiny_tokenizer()
    tokenizer.add_special_tokens(
        {"additional_special_tokens": ["<|vision_start|>", "<|image_pad|>", "<|vision_end|>", "<|video_pad|>"]}
    )
    tokenizer.chat_template = QWEN_TEMPLATE
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3]}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**TEXT, "vocab_size": 261, "rope_parameters": rope, "bos_token_id": 0, "eos_token_id": 0},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32},
        vision_start_token_id=257,
        image_token_id=258,
        vision_end_token_id=259,
        video_token_id=260,
    )
    # Its video processor needs torchvision, so this one has none, and is handed over instead of stored.
    patch.setattr(transformers.Qwen2_5_VLProcessor, "check_argument_for_proper_class", lambda *_: None)
    processor = transformers.Qwen2_5_VLProcessor(
        transformers.Qwen2VLImageProcessorPil(), tokenizer, None, QWEN_TEMPLATE
    )
    patch.setattr(
        transformers.Qwen2_5_VLProcessor, "save_pretrained", lambda _, folder: tokenizer.save_pretrained(folder)
    )
    patch.setattr("mempi.guide.guide.load_processor", lambda _: processor)
    return processor, config


@pytest.fixture(scope="module", params=[small_smolvlm, small_qwen])
def model(request, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder, (processor, config) = tmp_path_factory.mktemp("vlm"), request.param(patch)
        torch.manual_seed(0)
        transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32).save_pretrained(folder)
        processor.save_pretrained(folder)
        yield str(folder)


def guide_of(model, lora=True):
    torch.manual_seed(0)
    return Guide.create(
        model,
        PromptFormat("{task}{observation}", max_hint_tokens=4, screenshot=True),
        Lora() if lora else None,
        DEVICE,
        "float32",
    )


def test_sampling_and_scoring_agree_with_the_models_own_forward_pass(model):
    guide = shake(guide_of(model))
    shown = [("one", "", RED), ("a second task", "", BLUE), ("no picture", "", None), ("four", "", RED)]
    prompts = guide.encode_all(shown)
    samples = guide.write(guide.prefill(prompts), [0, 1, 2, 3], temperature=1.0)
    scored = guide.score([(prompt, each.ids) for prompt, each in zip(prompts, samples, strict=True)]).log_probs
    assert scored.tolist() == pytest.approx([value for each in samples for value in each.log_probs], abs=1e-3)

    for (task, _, screenshot), sample in zip(shown[:2], samples, strict=False):
        message = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": task}]}
        text = guide.vision.processor.apply_chat_template([message], add_generation_prompt=True)
        own = guide.backbone(**guide.vision.own_inputs(text, screenshot)).logits[0, -1].log_softmax(-1)
        assert own[sample.ids[0]].item() == pytest.approx(sample.log_probs[0], abs=1e-3)


@pytest.mark.parametrize("lora", [True, False])
def test_a_hint_can_depend_on_the_screenshot_alone_and_survives_export(model, lora):
    guide = guide_of(model, lora)
    assert not any("vis" in name or "connector" in name for name in guide.trainable_weights())
    bank = [Entry("Which?", "", hint, screenshot=screenshot) for hint, screenshot in (("r", RED), ("b", BLUE))]
    fine_tune(guide, bank, epochs=60, learning_rate=1e-2, batch_size=2, seed=0)
    guide.save_pretrained("guide")
    Path("blue.png").write_bytes(BLUE)
    loaded = Guide.from_pretrained("guide", DEVICE, "float32")
    assert [loaded.advise("Which?", screenshot=each).text for each in (RED, "blue.png")] == ["r", "b"]


def test_screenshots_are_forgotten_and_bad_ones_refused(model, monkeypatch):
    monkeypatch.setattr(vision, "REMEMBERED_PICTURES", 2)
    guide = guide_of(model)
    for shade in range(5):
        guide.advise("<image><|image_pad|>", screenshot=Image.new("L", (56, 56), shade))
    gc.collect()
    assert len(guide.vision._pictures) == 2
    with pytest.raises(MempiError, match="whole PNG"):
        guide.advise("a", screenshot=RED[:40])


def test_a_bank_keeps_its_screenshots_beside_it():
    bank = [Entry("a", "", "x", screenshot=RED), Entry("a", "", "y", screenshot=RED), Entry("b", "", "z")]
    save_bank(Path("kept/bank.jsonl"), bank)
    assert load_bank(Path("kept/bank.jsonl")) == bank and len(list(Path("kept/screenshots").iterdir())) == 1
    Path("kept/bank.jsonl").write_text(json.dumps({"task": "a", "hint": "x", "screenshot": "../other.png"}))
    with pytest.raises(MempiError, match="screenshot must be in"):
        load_bank(Path("kept/bank.jsonl"))


def test_a_batch_in_flight_keeps_its_screenshots(model):
    guide = shake(guide_of(model))
    contexts = [Context(Task("t", "Which?"), "", screenshot=each) for each in (RED, BLUE)]
    plan = plan_groups(guide, contexts, lambda _: [True], 1.0, seed=0)
    tasks = proposals_of(plan, lambda *_: "key", share_repeats=False, is_sampled=True)
    EpisodeTable(Path("table")).add_batch(Batch(Work(TRAINING, 1), tasks, guide_step=0))
    stored = plan_of(EpisodeTable(Path("table")).guide_batch(Work(TRAINING, 1)).tasks)
    for group, (sample,) in stored:
        group.branches.append(Branch(sample, None, 0.0))
    rescore(guide, [group for group, _ in stored], 1.0)
    for (before, (sampled,)), (after, _) in zip(plan, stored, strict=True):
        assert after.branches[0].sample.log_probs == pytest.approx(sampled.log_probs, abs=1e-3)
        torch.testing.assert_close(after.features, before.features, atol=1e-3, rtol=1e-3)


def test_without_screenshots_the_language_part_serves_as_a_text_model(model):
    ids = torch.tensor([[5, 6, 7, 8]], device=DEVICE)
    whole = load_model(model, torch.device(DEVICE), torch.float32, vision=True)
    own = whole(input_ids=ids).logits[0, 2].log_softmax(-1)
    guide = Guide.create(model, PromptFormat(), Lora(), DEVICE, "float32")
    assert not any("vis" in name or "connector" in name for name, _ in guide.named_parameters())
    assert guide.score([([5, 6, 7], [8])]).log_probs.item() == pytest.approx(own[8].item(), abs=1e-4)

    prefixed = shake(PrefixGuide.start(model, PromptFormat(max_hint_tokens=3), 4, True, DEVICE, "float32"), 0.1)
    (sample,) = prefixed.write(prefixed.prefill([[1], [5, 6, 7]]), [1])
    assert prefixed.score([([5, 6, 7], sample.ids)]).log_probs.tolist() == pytest.approx(sample.log_probs, abs=1e-3)

    cached, plain = LocalModel(model, DEVICE, "float32", prefix_cache_mib=1), LocalModel(model, DEVICE, "float32")
    asked = [[{"role": "user", "content": f"The same start, then {word}"}] for word in ("a", "b", "c", "d", "e")]
    assert "then a" in plain.tokenizer.decode(plain.encode(asked[0]))
    for batch in (asked[:2], asked[2:]):
        assert cached.complete(batch, max_tokens=3) == plain.complete(batch, max_tokens=3)


@pytest.mark.variant
def test_every_memory_works_beside_a_vision_guide(model, monkeypatch):
    monkeypatch.setattr("mempi.models.checks.load_processor", guide_module.load_processor)
    Path("bank.csv").write_text("task,hint\n0 locked,x\n1 locked,x\n")
    options = ["experiment=smoke", *DOORS, "guide=vlm", f"guide.model={model}", "guide.prompt.max_hint_tokens=4"]
    options += ["llm=local", f"llm.name={model}", "bank=bank.csv", "memories=[all]"]
    first = train(output_dir="run", overrides=options)
    first.require_complete()
    assert {"prompted", "memory_r1", "parammem", "parammem_prefix", "peam", "paramagent"} <= set(first.results)
    train(output_dir="again", overrides=[*options, "compare.fitted=run"]).require_complete()


class Lamps(SplitSuite):
    """Only the screenshot tells whether to press r or b."""

    def __init__(self):
        super().__init__({"train": ["r", "b"], "validation": ["r2", "b2"], "test": []})

    def make_env(self):
        return LampsEnv(self.task_ids("all"), max_steps=1)


class LampsEnv(TextEnv):
    def begin(self, task_id):
        self.key = task_id[0]
        return "Press.", Scene("", ("r", "b"), screenshot={"r": RED, "b": BLUE}[self.key])

    def perform(self, action):
        return Scene("", won=action == self.key, lost=action != self.key)


@pytest.mark.parametrize("model", [variant(small_smolvlm), small_qwen], indirect=True)
def test_peam_acts_on_the_frame_alone_and_keeps_its_frames(model, monkeypatch):
    monkeypatch.setattr("mempi.memory.peam.fast.load_processor", guide_module.load_processor)
    options = {"sees_frames": True, "embedding_model": "tiny", "epochs": 40, "learning_rate": 1e-2, "max_tokens": 4}
    memory, loaded = Peam(model, **options), Peam(model, **options)
    play = TrainingRollouts(gym_scheduler(Lamps(), Parrot()))
    memory.fit([Entry("Press.", "", key, key) for key in "rb"], play)
    memory.save(Path("saved"))
    loaded.load(Path("saved"))
    assert [each.success for each in play(loaded, "validation")] == [True, True]
    assert {path.read_bytes() for path in Path("saved/frames").iterdir()} == {RED, BLUE}
    with pytest.raises(MempiError, match="needs screenshots"):
        TrainingRollouts(gym_scheduler(Doors(), Parrot()))(loaded, "validation")


@pytest.mark.variant
@pytest.mark.parametrize("model", [small_smolvlm], indirect=True)
def test_a_vision_guide_and_peam_run_on_crafter(model, monkeypatch):
    need_module("crafter")
    for module in ("models.checks", "memory.peam.fast"):
        monkeypatch.setattr(f"mempi.{module}.load_processor", guide_module.load_processor)
    options = ["experiment=smoke", "env=crafter", "env.size=24", "env.worlds=20", "env.achievements=[place_table]"]
    options += ["agent=erring_planner", "guide=vlm", f"guide.model={model}", "guide.prompt.max_hint_tokens=12"]
    options += [f"memory.peam.{name}=true" for name in ("sees_frames", "hands_back", "fit_by_trigger")]
    options += ["max_tasks.train=10", "memory.peam.min_confidence=0.0", "memories=[peam,mempi]"]
    trained = train(output_dir="run", overrides=options)
    trained.require_complete()
    measures = trained.results["peam"]["measures"]
    assert measures["consolidations"] == 1 and measures["fast_share"] > 0
    assert all(entry.screenshot for entry in load_bank(Path("run/bank.jsonl")))


def test_a_model_that_cannot_serve_is_refused_before_training():
    transformers.ViTConfig().save_pretrained("classifier")
    for make in (LocalModel, MemoryR1, lambda name: check_training(config(f"guide.model={name}"))):
        with pytest.raises(MempiError, match="vit model, which writes no text"):
            make("classifier")
    transformers.LlamaConfig().save_pretrained("blind")
    tiny_tokenizer().save_pretrained("blind")
    with pytest.raises(MempiError, match="needs a vision-language model"):
        check_training(config("guide=vlm", "guide.model=blind"))


@pytest.mark.parametrize(
    ("experiment", "guide", "model_name", "chat", "tokens"),
    [
        ("paper_webarena", "qwen_vl", "Qwen/Qwen2.5-VL-7B-Instruct", False, 6144),
        ("paper_one_gpu", "vlm", SMOLVLM, False, 3072),
        ("paper_alfworld", "tiny", "tiny", False, 4096),
        ("paper_one_gpu", None, "Qwen/Qwen2.5-7B-Instruct", True, 1024),
    ],
)
def test_a_papers_experiment_takes_another_guide(experiment, guide, model_name, chat, tokens):
    composed = config(f"experiment={experiment}", *[f"guide={guide}"] * bool(guide))
    prompt = composed.guide.prompt
    assert (composed.guide.model, prompt.chat, prompt.max_prompt_tokens) == (model_name, chat, tokens)
    assert prompt.screenshot == ("vl" in str(guide)) and composed.memory_models.small == model_name
