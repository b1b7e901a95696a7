"""Tiny random checkpoints of many families, as transformers saves them."""

import re

import torch
import transformers

from tests import tiny

EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_NET = {"layer_types": ["linear_attention", "full_attention"]}
DELTA_NET |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
DELTA_NET |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
MAMBA = {"mamba_n_heads": 8, "mamba_d_head": 8, "mamba_d_state": 4, "mamba_chunk_size": 8}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
LATENT |= {"v_head_dim": 8, "num_key_value_heads": 4}
GROUPS = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
# None takes a common setting away.
TEXT = {
    "llama": {},
    "mistral": {},
    "qwen2": {},
    "qwen3": {},
    "gemma2": {},
    "gemma3_text": {},
    "phi3": {},
    "olmo2": {},
    "granite": {},
    "cohere": {},
    "smollm3": {},
    "gpt2": {"head_dim": None},
    "gpt_neox": {"head_dim": None, "rotary_pct": 0.5},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 32},
    "bloom": {},
    "falcon": {"head_dim": None},
    "mixtral": {"num_local_experts": 4, "output_router_logits": True},
    "qwen3_moe": EXPERTS | {"num_experts": 4},
    "deepseek_v3": EXPERTS | LATENT | GROUPS,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 64},
    "qwen3_5_text": DELTA_NET,
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {"state_size": 4},
    "falcon_h1": MAMBA | {"mamba_d_ssm": 64},
}
GEMMA4 = {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 8}
GEMMA4 |= {"vocab_size_per_layer_input": 320, "hidden_size_per_layer_input": 4}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
TOWER |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 4}
# The text model's settings, and the vision tower's.
MULTIMODAL = {
    "gemma3": ({}, TOWER),
    "gemma4": (
        GEMMA4,
        TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
    ),
    "mistral3": ({"model_type": "mistral"}, TOWER | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_5": (
        DELTA_NET,
        {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
        | {"out_hidden_size": 32, "patch_size": 4, "num_position_embeddings": 4},
    ),
}
NON_TEXT_MODULES = re.compile("vision|visual|multi_modal")


def save(folder, family, dtype=torch.bfloat16, **options):
    words = tiny.tokenizer()
    common = {"vocab_size": len(words) + 8, "hidden_size": 32, "intermediate_size": 64}
    common |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    common |= {"head_dim": 8, "max_position_embeddings": 256, "initializer_range": 0.1}
    common |= dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), words.eos_token_id)
    if family in MULTIMODAL:
        text, tower = MULTIMODAL[family]
        settings = {"text_config": common | text, "vision_config": dict(tower)} | options
        auto = transformers.AutoModelForImageTextToText
    else:
        given = common | TEXT.get(family, {}) | options
        settings = {key: value for key, value in given.items() if value is not None}
        auto = transformers.AutoModelForCausalLM
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = auto.from_config(transformers.AutoConfig.for_model(family, **settings), dtype=dtype)
    model.save_pretrained(folder)
    words.save_pretrained(folder)
    return folder
