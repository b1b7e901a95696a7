"""Writing a checkpoint as GGUF, a tensor at a time, for the architectures that we can check.

llama.cpp fixes some of an architecture's settings in its code. A model whose configuration has
others is refused, since it would load there and give wrong answers.
"""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from thalweg.errors import InputError
from thalweg.finetune._model._load import ModelInfo
from thalweg.finetune._model._origin import Origin
from thalweg.finetune._model._source import NON_TEXT_MODULES, StoredTensor, stored_tensors
from thalweg.finetune._serve._gguf_vocabulary import UnsupportedError, Vocabulary

# llama.cpp's architecture for each of transformers' model types.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral"), "llama"),
    **{name: name for name in ("qwen2", "qwen3", "gemma", "gemma2")},
    **{"qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"},
}
_PARTS = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{x}_proj": f"attn_{x}" for x in "qkv"},
    **{f"self_attn.{x}_norm": f"attn_{x}_norm" for x in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{x}_proj": f"ffn_{x}" for x in ("gate", "up", "down")},
    **dict.fromkeys(("mlp.gate", "block_sparse_moe.gate"), "ffn_gate_inp"),
    **{f"mlp.experts.{x}_proj": f"ffn_{x}_exps" for x in ("gate", "up", "down")},
    "block_sparse_moe.experts.w1": "ffn_gate_exps",
    "block_sparse_moe.experts.w2": "ffn_down_exps",
    "block_sparse_moe.experts.w3": "ffn_up_exps",
}
# From Gemma 2 on, a layer has a norm before and after each of its halves.
_SANDWICH = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_NAME = re.compile(
    r"(?:model\.|language_model\.)*(?:layers\.(?P<layer>\d+)\.)?(?P<part>.+)\.(?P<kind>weight|bias)"
)
_EXPERT = re.compile(r"(?<=experts\.)(\d+)\.")
# For each Gemma with a sliding window: how often a layer attends to everything, and the number of
# layers by which llama.cpp knows the one model that scales its scores by the width of a head.
_GEMMAS = {"gemma2": (2, 46), "gemma3": (6, 62)}
_ROWS_AT_ONCE = 1024


@dataclass(frozen=True)
class _Entry:
    """A tensor of the file, and the function that reads it."""

    name: str
    shape: tuple[int, ...]
    read: Callable[[], Tensor]

    def stored_as(self, wanted: gguf.GGMLQuantizationType) -> gguf.GGMLQuantizationType:
        if len(self.shape) < 2 or "gate_inp" in self.name:
            return gguf.GGMLQuantizationType.F32
        fits = self.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] == 0
        return wanted if fits else gguf.GGMLQuantizationType.F16


class GGUFModel:
    """A model's settings and vocabulary for llama.cpp. Building it reads no weights."""

    def __init__(self, info: ModelInfo, stops: list[int], name: str) -> None:
        self._config = config = info.config.get_text_config()
        if config.model_type not in ARCHITECTURES:
            raise UnsupportedError(f"its architecture is {config.model_type}")
        self._arch = ARCHITECTURES[config.model_type]
        self._gemma, self._extra = self._arch.startswith("gemma"), list[_Entry]()
        self._head = getattr(config, "head_dim", None) or (
            config.hidden_size // config.num_attention_heads
        )
        ends = (info.skeleton.get_input_embeddings(), info.skeleton.get_output_embeddings())
        self._tied = ends[0].weight is ends[1].weight
        self._writer = gguf.GGUFWriter(None, self._arch)
        self._writer.add_name(name)
        self._add_sizes()
        self._add_rope()
        if self._arch in _GEMMAS:
            self._add_gemma()
        Vocabulary(info.tokenizer, info.vocabulary, stops).add_to(self._writer)

    def write(self, path: Path, origin: Origin, kind: str) -> None:
        """Write the file, with the matrices as ``f32``, ``f16``, ``bf16`` or ``q8_0``."""
        writer, wanted = self._writer, gguf.GGMLQuantizationType[kind.upper()]
        writer.add_file_type(
            gguf.LlamaFileType["ALL_F32" if kind == "f32" else f"MOSTLY_{kind.upper()}"]
        )
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        entries = self._entries(stored_tensors(origin)) + self._extra
        for entry in entries:
            stored = entry.stored_as(wanted)
            shape = gguf.quant_shape_to_byte_shape(entry.shape, stored)
            writer.add_tensor_info(entry.name, shape, np.dtype("u1"), int(np.prod(shape)), stored)
        try:
            writer.write_header_to_file(path)
            writer.write_kv_data_to_file()
            writer.write_ti_data_to_file()
            for entry in entries:
                writer.write_tensor_data(_packed(entry, entry.stored_as(wanted)))
        finally:
            writer.close()

    def _add_sizes(self) -> None:
        config, writer = self._config, self._writer
        activation = getattr(config, "hidden_activation", None) or config.hidden_act
        _require(
            activation in (("gelu_pytorch_tanh", "gelu") if self._gemma else ("silu",)), activation
        )
        _require(self._tied or not self._gemma, "a head apart from the embedding")
        _require(
            not getattr(config, "use_bidirectional_attention", None), "bidirectional attention"
        )
        context, window = config.max_position_embeddings, getattr(config, "sliding_window", None)
        slides = "sliding_attention" in (
            getattr(config, "layer_types", None) or ["sliding_attention"]
        )
        if window and slides and not self._gemma:
            # llama.cpp runs these without a sliding window, which is exact only up to the window's
            # size.
            context = min(context, window)
        writer.add_context_length(context)
        writer.add_block_count(config.num_hidden_layers)
        writer.add_embedding_length(config.hidden_size)
        writer.add_feed_forward_length(config.intermediate_size)
        writer.add_head_count(config.num_attention_heads)
        writer.add_head_count_kv(config.num_key_value_heads)
        writer.add_key_length(self._head)
        writer.add_value_length(self._head)
        writer.add_layer_norm_rms_eps(config.rms_norm_eps)
        if config.model_type in ("mixtral", "qwen3_moe"):
            writer.add_expert_count(config.num_local_experts)
            writer.add_expert_used_count(config.num_experts_per_tok)
        if config.model_type == "qwen3_moe":
            all_sparse = not config.mlp_only_layers and config.decoder_sparse_step == 1
            _require(config.norm_topk_prob and all_sparse, "another kind of routing")
            writer.add_expert_feed_forward_length(config.moe_intermediate_size)

    def _add_rope(self) -> None:
        config, writer, rope = self._config, self._writer, self._config.rope_parameters
        if self._arch == "gemma3":
            local, rope = rope["sliding_attention"], rope["full_attention"]
            usual = local["rope_type"] == "default" and local["rope_theta"] == 10_000
            _require(usual, "other local rotary embeddings")
        kind = rope["rope_type"]
        _require(rope.get("partial_rotary_factor", 1) == 1, "partial rotary embeddings")
        writer.add_rope_dimension_count(self._head)
        writer.add_rope_freq_base(rope["rope_theta"])
        if kind == "llama3" and self._arch == "llama":
            plain = rope["rope_theta"] ** -(torch.arange(0, self._head, 2) / self._head)
            factors = plain / ROPE_INIT_FUNCTIONS[kind](config)[0]
            self._extra.append(_Entry("rope_freqs.weight", (len(factors),), lambda: factors))
        elif kind != "default":
            known = {
                "rope_type",
                "type",
                "rope_theta",
                "factor",
                "original_max_position_embeddings",
            }
            _require(kind in ("linear", "yarn") and rope.keys() <= known, f"{kind} rotary scaling")
            writer.add_rope_scaling_type(gguf.RopeScalingType(kind))
            writer.add_rope_scaling_factor(rope["factor"])
            if kind == "yarn":
                writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])

    def _add_gemma(self) -> None:
        config, writer = self._config, self._writer
        period, largest = _GEMMAS[self._arch]
        full = [(n + 1) % period == 0 for n in range(config.num_hidden_layers)]
        usual = full == [kind == "full_attention" for kind in config.layer_types]
        _require(usual, "another pattern of sliding windows")
        width = config.hidden_size // config.num_attention_heads
        scalar = width if config.num_hidden_layers == largest else self._head
        _require(config.query_pre_attn_scalar == scalar, "another scale of attention")
        writer.add_sliding_window(config.sliding_window)
        caps = (config.attn_logit_softcapping, config.final_logit_softcapping)
        _require(all(caps) if self._arch == "gemma2" else not any(caps), "other caps on its logits")
        if self._arch == "gemma2":
            writer.add_attn_logit_softcapping(caps[0])
            writer.add_final_logit_softcapping(caps[1])

    def _entries(self, tensors: list[StoredTensor]) -> list[_Entry]:
        parts = _PARTS | (_SANDWICH if self._arch in _GEMMAS else {})
        groups: dict[str, dict[int, StoredTensor]] = defaultdict(dict)
        for tensor in tensors:
            steps = tensor.name.split(".")
            if steps[-1] == "inv_freq" or any(map(NON_TEXT_MODULES.match, steps)):
                continue
            found, expert = (
                _NAME.fullmatch(_EXPERT.sub("", tensor.name)),
                _EXPERT.search(tensor.name),
            )
            if found is None or found["part"] not in parts:
                raise UnsupportedError(f"it has the tensor {tensor.name}")
            if not (self._tied and found["part"] == "lm_head"):
                layer = f"blk.{found['layer']}." if found["layer"] else ""
                name = f"{layer}{parts[found['part']]}.{found['kind']}"
                groups[name][int(expert[1]) if expert else 0] = tensor
        return [self._entry(name, [some[n] for n in sorted(some)]) for name, some in groups.items()]

    def _entry(self, name: str, tensors: list[StoredTensor]) -> _Entry:
        shape = (len(tensors), *tensors[0].shape) if "_exps" in name else tensors[0].shape

        def read() -> Tensor:
            values = torch.cat([piece for tensor in tensors for piece in tensor.pieces()])
            if self._gemma and name.endswith("norm.weight"):
                return values.float() + 1  # Gemma stores a norm's difference from 1.
            if self._arch == "llama" and re.search(r"\.attn_[qk]\.", name):
                # llama.cpp rotates neighbouring features of a head, and transformers its halves.
                values = values.view(shape[0] // self._head, 2, self._head // 2, -1).transpose(1, 2)
            return values.reshape(shape)

        return _Entry(name, shape, read)


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise UnsupportedError(f"unlike the rest of its family it has {otherwise}")


def _packed(entry: _Entry, stored: gguf.GGMLQuantizationType) -> np.ndarray:
    """Return a tensor's bytes, converted in runs of rows so that it is never whole in float32."""
    rows = entry.read().reshape(-1, entry.shape[-1]).split(_ROWS_AT_ONCE)
    if stored == gguf.GGMLQuantizationType.F16 and any(some.half().isinf().any() for some in rows):
        raise InputError(f"{entry.name} overflows in float16. Use --quantize bf16.")
    return np.concatenate([gguf.quantize(some.float().numpy(), stored).view("u1") for some in rows])
