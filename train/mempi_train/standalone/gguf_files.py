"""An export for llama.cpp and Ollama: a GGUF file and a Modelfile."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import gguf
import torch
from gguf import GGMLQuantizationType, LlamaFileType
from torch import Tensor, nn

from mempi.errors import require
from mempi.guide.prompt import PromptFormat
from mempi_train.standalone.chat_template import ChatTemplate
from mempi_train.standalone.folding import end_tokens
from mempi_train.standalone.gguf_vocabulary import add_vocabulary, splitting_rule

MODEL = "guide.gguf"
MODELFILE = "Modelfile"
ARCHITECTURES = {"llama": gguf.MODEL_ARCH.LLAMA, "qwen2": gguf.MODEL_ARCH.QWEN2, "qwen3": gguf.MODEL_ARCH.QWEN3}
BLOCK = 32  # numbers that share a scale
LEAST_CONTEXT = 2048  # Ollama drops the start of a prompt that its context cannot hold


class GgufFiles:
    """The `Form` of `format=gguf`."""

    def __init__(self, quantisation: str) -> None:
        self._kind = GGMLQuantizationType[quantisation.upper()]
        self.precision = quantisation
        self.remedies = {"f16": [], "q8_0": ["quantisation=f16"]}.get(quantisation, ["quantisation=q8_0"])

    def check(self, model: Any, tokenizer: Any) -> None:
        """Refuses a model that llama.cpp would not run as transformers does."""
        config = model.config
        require(
            config.model_type in ARCHITECTURES,
            f"format=gguf takes Llama- and Qwen-shaped guides ({', '.join(ARCHITECTURES)}), and this one is "
            f"{config.model_type}; use format=transformers",
        )
        rope = config.rope_parameters["rope_type"]
        unusual = {
            f"the activation {config.hidden_act}": config.hidden_act != "silu",
            f"{rope} position scaling": rope != "default" and (rope, config.model_type) != ("llama3", "llama"),
            "sliding-window attention": getattr(config, "use_sliding_window", False),
        }
        for feature, is_used in unusual.items():
            require(not is_used, f"format=gguf cannot write a model with {feature}; use format=transformers")
        splitting_rule(tokenizer)

    @torch.no_grad()
    def round(self, model: Any) -> None:
        """Gives the model the file's weights, and rounds each product's inputs as llama.cpp does on a CPU."""
        for name, weight in model.named_parameters():
            kind = self._kind_of(name, weight)
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.detach().cpu().numpy(), kind), kind)))
        for name, layer in model.named_modules():
            if isinstance(layer, nn.Linear) and _is_in_blocks(self._kind_of(name, layer.weight)):
                layer.register_forward_pre_hook(_inputs_in_eight_bits)

    @torch.no_grad()
    def write(self, folder: Path, model: Any, tokenizer: Any, prompt: PromptFormat, template: ChatTemplate) -> None:
        """Writes both files, and leaves the model with the weights that were written."""
        config = model.config
        self.round(model.lm_head)  # it has gained a row
        names = gguf.get_tensor_name_map(ARCHITECTURES[config.model_type], config.num_hidden_layers)
        with closing(gguf.GGUFWriter(folder / MODEL, config.model_type)) as writer:
            writer.add_name("A Mem-π guide")
            writer.add_file_type(LlamaFileType[f"MOSTLY_{self._kind.name}"])
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            writer.add_sampling_temp(0.0)
            _add_shape(writer, model)
            add_vocabulary(writer, tokenizer, len(model.lm_head.weight), end_tokens(tokenizer))
            for name, weight in _tensors(model):
                kind = self._kind_of(name, weight)
                file_name = names.get_name(name, try_suffixes=(".weight", ".bias")) or name
                writer.add_tensor(file_name, gguf.quantize(weight.cpu().numpy(), kind), raw_dtype=kind)
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        (folder / MODELFILE).write_text(_modelfile(prompt, template), "utf-8")

    def _kind_of(self, name: str, weight: Tensor) -> GGMLQuantizationType:
        if weight.ndim == 1:
            return GGMLQuantizationType.F32
        if not _is_in_blocks(self._kind) or weight.shape[1] % BLOCK:
            return GGMLQuantizationType.F16
        # The decision lies in the output layer, which is often the embedding too.
        return self._kind if ".layers." in name else GGMLQuantizationType.Q8_0


def _is_in_blocks(kind: GGMLQuantizationType) -> bool:
    return kind not in (GGMLQuantizationType.F16, GGMLQuantizationType.F32)


def _inputs_in_eight_bits(_: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    blocks = inputs[0].unflatten(-1, (-1, BLOCK))
    step = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (blocks / step).round_().mul_(step).flatten(-2)


def _head_width(model: Any) -> int:
    return int(model.model.layers[0].self_attn.head_dim)


def _add_shape(writer: gguf.GGUFWriter, model: Any) -> None:
    config = model.config
    writer.add_vocab_size(len(model.lm_head.weight))
    writer.add_context_length(config.max_position_embeddings)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_key_length(_head_width(model))
    writer.add_value_length(_head_width(model))
    writer.add_rope_dimension_count(_head_width(model))
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)


def _tensors(model: Any) -> Iterator[tuple[str, Tensor]]:
    """The weights in llama.cpp's layout. A tied output layer is not among them."""
    width = _head_width(model)
    for name, weight in model.named_parameters():
        if model.config.model_type == "llama" and (".q_proj." in name or ".k_proj." in name):
            # transformers rotates a head's first half against its second, and llama.cpp's Llama rotates neighbours.
            yield name, weight.detach().unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)
        else:
            yield name, weight.detach()
    rope = model.config.rope_parameters
    if rope["rope_type"] == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, width, 2) / width)
        yield "rope_freqs.weight", unscaled / model.model.rotary_emb.inv_freq.cpu()


def _modelfile(prompt: PromptFormat, template: ChatTemplate) -> str:
    parameters = {
        "temperature": 0,
        "repeat_penalty": 1,
        "num_predict": prompt.max_hint_tokens,
        "num_ctx": max(LEAST_CONTEXT, prompt.max_prompt_tokens + prompt.max_hint_tokens + 1),
    }
    lines = [f"FROM ./{MODEL}", f'TEMPLATE """{template.go}"""']
    lines += [f"PARAMETER {name} {value}" for name, value in parameters.items()]
    return "\n".join(lines) + "\n"
