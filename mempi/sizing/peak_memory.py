"""The bytes of tensors that one GPU holds at the peak of training or sampling.

`eval/benchmarks/memory_estimate.py` holds these sums against torch's memory tracker, all but ZeRO's.
"""

from dataclasses import dataclass

from mempi.guide.backbone import Lora
from mempi.guide.batching import READING_PASS_TOKENS
from mempi.guide.decoding import lane_length
from mempi.guide.logits import CHUNK_NUMBERS
from mempi.models.token_bytes import activation_bytes_per_token, cache_bytes_per_token, sampling_bytes_per_row
from mempi.sizing.shapes import Shape

GIB = 2**30
FLOAT32 = 4
# Allowances, which no tracker sees: CUDA's context with its libraries' workspaces, and the allocator's gaps.
CONTEXT_BYTES = 2 * GIB
FRAGMENTATION = 0.05
ZERO_BUCKET_WEIGHTS = 200_000_000  # as `ZeroEngine` sets it


@dataclass(frozen=True)
class Model:
    """A model on a GPU. `number_bytes` is the size of a number in its arithmetic: 2 in bfloat16, 4 in float32."""

    shape: Shape
    number_bytes: int
    trained: int = 0  # how many weights; they are always kept in float32
    whole: bool = False  # the trained weights are the model's own, and not an adapter's

    @classmethod
    def with_lora(cls, shape: Shape, lora: Lora | None, number_bytes: int) -> "Model":
        """Under those adapters, or fine-tuned in full if there are none."""
        if lora is None:
            return cls(shape, number_bytes, shape.weights, whole=True)
        return cls(shape, number_bytes, shape.lora_weights(lora.rank, lora.modules))

    @property
    def weight_bytes(self) -> int:
        """Of the frozen weights and the trained ones."""
        return FLOAT32 * self.trained + (0 if self.whole else self.number_bytes * self.shape.weights)

    @property
    def state_number_bytes(self) -> int:
        """Of a number in a hidden state, which has the embedding's precision, and at most of one in a cache."""
        return FLOAT32 if self.whole else self.number_bytes

    @property
    def state_bytes(self) -> int:
        """Of one token's hidden state between two layers."""
        return self.state_number_bytes * self.shape.width

    @property
    def cast_bytes(self) -> int:
        """Of a copy of the trained weights in the precision of the arithmetic, where that is not their own."""
        return 0 if self.number_bytes == FLOAT32 else self.number_bytes * self.trained


@dataclass(frozen=True)
class Pass:
    """One forward and backward pass: a micro-batch."""

    tokens: int
    hint_tokens: int  # those among them that have logits
    checkpointed: bool = False


@dataclass(frozen=True)
class Batch:
    """Prompts that are read together, and the hints that are then written for them."""

    prompts: int
    prompt_tokens: int  # of each
    hints_each: int
    hint_tokens: int  # of each

    def __str__(self) -> str:
        return (
            f"{self.prompts} × {self.prompt_tokens:,} tokens, each with {self.hints_each} hints of {self.hint_tokens}"
        )


@dataclass(frozen=True)
class Sharding:
    """How the ranks share the model: the `distributed.*` options of those names."""

    strategy: str = "ddp"
    ranks: int = 1
    offload: bool = False


ONE_GPU = Sharding()


def with_overhead(tensor_bytes: float) -> float:
    """What a card must have to hold tensors of that size."""
    return tensor_bytes * (1 + FRAGMENTATION) + CONTEXT_BYTES


def training_bytes(model: Model, each_pass: Pass, sharding: Sharding = ONE_GPU, reference: bool = False) -> float:
    """The peak of a step that is not the first, and has several such passes. `reference`: it has a KL term."""
    gradients, stepping = _gradient_bytes(model, sharding)
    held = _lasting_bytes(model, sharding, reference)
    weights = 0 if sharding.strategy == "zero3" else model.weight_bytes
    peaks = [weights + gradients + max(_pass_bytes(model, each_pass), stepping)]
    if reference:
        gathered = model.number_bytes * model.trained * (model.whole and sharding.ranks > 1)
        peaks.append(model.weight_bytes + gathered + _reading_bytes(model, each_pass.tokens))
    return held + max(peaks)


def between_steps_bytes(model: Model, sharding: Sharding = ONE_GPU, reference: bool = False) -> float:
    """What training holds while hints are sampled, when every rank has the whole model."""
    return model.weight_bytes + _lasting_bytes(model, sharding, reference)


def sampling_bytes(model: Model, batch: Batch) -> float:
    """What reading the prompts and writing the hints takes, beside the weights."""
    shape = model.shape
    config = shape.config()
    prompts_in_pass = min(batch.prompts, max(READING_PASS_TOKENS // batch.prompt_tokens, 1))
    prompt_caches = batch.prompts * batch.prompt_tokens * cache_bytes_per_token(config, model.state_number_bytes)
    reading = prompt_caches + _reading_bytes(model, prompts_in_pass * batch.prompt_tokens)

    lane_tokens = batch.prompts * lane_length(batch.prompt_tokens, batch.hints_each * batch.hint_tokens)
    lanes = lane_tokens * cache_bytes_per_token(config, model.number_bytes)
    each_hint = sampling_bytes_per_row(config) + batch.hint_tokens * FLOAT32 * shape.width  # its states are kept
    unread_embedding = model.number_bytes * shape.vocabulary * shape.width if model.whole and not shape.tied else 0
    casts = max(model.cast_bytes - unread_embedding, 0)
    return max(reading, lanes + casts + batch.prompts * batch.hints_each * each_hint)


def generating_bytes(model: Model, tokens: int) -> float:
    """What a frozen model takes, beside its weights, to read that many tokens in one pass and keep their cache."""
    cache = tokens * cache_bytes_per_token(model.shape.config(), model.state_number_bytes)
    return cache + _reading_bytes(model, tokens)


def _lasting_bytes(model: Model, sharding: Sharding, reference: bool) -> float:
    """Adam's moments, the strategy's own copies and buckets, and the KL reference."""
    trained = FLOAT32 * model.trained
    kl = reference * model.number_bytes * model.trained / (sharding.ranks if model.whole else 1)
    if sharding.strategy == "ddp":
        return kl + 2 * trained + trained * (sharding.ranks > 1)  # DDP's buckets stay beside a pass's gradients
    # ZeRO keeps a master copy of its share beside the two moments, and at stage 3 its share of the gradients too.
    stage_three = sharding.strategy == "zero3"
    optimiser = 0 if sharding.offload else (3 + stage_three) * trained
    bucket = FLOAT32 * min(model.shape.weights, ZERO_BUCKET_WEIGHTS)
    return kl + bucket + (optimiser + stage_three * model.weight_bytes) / sharding.ranks


def _gradient_bytes(model: Model, sharding: Sharding) -> tuple[float, float]:
    """The gradients that last through a step's passes, and the scratch space of the optimiser's step."""
    trained = FLOAT32 * model.trained
    if sharding.strategy == "ddp":
        return trained, trained
    share = 0 if sharding.offload else trained / sharding.ranks
    # The largest matrix is whole while its gradient is reduced, and under ZeRO-3 while it is used.
    largest = FLOAT32 * model.shape.vocabulary * model.shape.width
    if sharding.strategy == "zero3":
        return largest * (1 + model.whole), 2 * share
    return share + largest * model.whole, 2 * share


def _pass_bytes(model: Model, each_pass: Pass) -> float:
    """The activations at their peak: at the loss, or as the last layer's gradient is taken."""
    shape = model.shape
    number = model.number_bytes
    # For its gradient a layer keeps four tensors of the MLP's width, its norms' inputs in float32, and four states.
    layer = number * (4 * shape.mlp + 4 * shape.width + 2 * shape.kv_width) + 2 * FLOAT32 * shape.width
    kept = shape.layers * (model.state_bytes if each_pass.checkpointed else layer)
    logits = 2 * number * each_pass.hint_tokens * shape.vocabulary  # with their gradient
    scratch = FLOAT32 * min(each_pass.hint_tokens * shape.vocabulary, CHUNK_NUMBERS["cuda"])
    in_layer = each_pass.checkpointed * layer + 2 * number * shape.mlp
    # The graph also keeps autocast's copy of each trained weight.
    casts = 0 if each_pass.checkpointed else model.cast_bytes
    return casts + each_pass.tokens * kept + max(logits + scratch, each_pass.tokens * in_layer)


def _reading_bytes(model: Model, tokens: int) -> float:
    """The activations of a forward pass without gradients."""
    return tokens * activation_bytes_per_token(model.shape.config(), model.number_bytes, model.state_number_bytes)
