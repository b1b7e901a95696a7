"""peft adapter folders: load one as MODEL, and write the trained one."""

import re
import shutil
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from thalweg.errors import InputError
from thalweg.finetune._model._changes import changes_of, note_token_rows
from thalweg.finetune._model._lora import import_peft, merge_adapters
from thalweg.finetune._model._origin import ADAPTER_CONFIG, Origin
from thalweg.finetune._model._source import NON_TEXT_MODULES, TOKENIZER_FILES

_PLAIN_LORA = re.compile(r"\.lora_[AB]\.weight$|\.trainable_tokens_delta$")
_PREFIX = "base_model.model."


def load_adapter(model: Any, origin: Origin, *, merge: bool) -> None:
    """Put an adapter on its base model, and either merge it or leave it to be trained further."""
    peft = import_peft()
    config = peft.PeftConfig.from_pretrained(origin.name, revision=origin.revision)
    tensors = peft.load_peft_weights(origin.name, device="cpu", revision=origin.revision)
    if config.is_prompt_learning:
        raise InputError(f"{origin}: is a learned prompt, which cannot be merged into the weights.")
    _refuse_towers(origin, tensors)
    config.base_model_name_or_path, config.inference_mode = None, False
    with torch.random.fork_rng(devices=[]):
        wrapper = peft.get_peft_model(model, config)
    found = peft.set_peft_model_state_dict(wrapper, tensors)
    # peft only warns of these, and the model would then silently be the base model.
    if strays := found.unexpected_keys + [key for key in found.missing_keys if ".lora_" in key]:
        raise InputError(
            f"{origin}: does not fit its base model: {len(strays)} tensors, such as {strays[0]}, "
            f"are in only one of them. Check base_model_name_or_path in {ADAPTER_CONFIG}."
        )
    _merge_token_rows(model, config)
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    adapts_ends = any(type(end).__module__.startswith("peft.") for end in ends)
    if adapts_ends and getattr(model.config, "tie_word_embeddings", False):
        raise InputError(
            f"{origin}: adapts the embedding or the head, which are tied in its base model. "
            "Merge it with peft, save that with tie_word_embeddings=False, and give that folder."
        )
    changes = changes_of(model)
    changes.wrapper = wrapper.eval()
    if merge:
        merge_adapters(wrapper, seed=0)
        model.requires_grad_(True)
        changes.inexact, changes.adapter = True, None
        return
    variants = any(getattr(module, "lora_variant", None) for module in model.modules())
    if adapts_ends or variants or not all(map(_PLAIN_LORA.search, tensors)):
        raise InputError(
            f"{origin}: is more than plain LoRA on the layers, so it can only be merged. Drop "
            "--optimizer lora and --load-in-4bit, or merge it first with thalweg export."
        )


def _refuse_towers(origin: Origin, tensors: dict[str, torch.Tensor]) -> None:
    for name, tensor in tensors.items():
        in_tower = any(map(NON_TEXT_MODULES.match, name.split(".")))
        if in_tower and ".lora_A." not in name and tensor.any():
            raise InputError(
                f"{origin}: was trained on images or sound too ({name}), and the result would lose "
                "that. Merge it with peft's merge_and_unload, and give that folder."
            )


def _merge_token_rows(model: Any, config: Any) -> None:
    """Write the adapter's rows for single tokens into the vocabulary matrices."""
    kind, merged = import_peft().utils.other.TrainableTokensWrapper, []
    for name, module in list(model.named_modules()):
        if isinstance(module, kind):
            tokens = list(module.token_adapter.token_indices["default"])
            layer = module.unload_and_optionally_merge_module(True, False, None)
            model.set_submodule(name, layer)
            merged.append((layer.weight.requires_grad_(False), tokens))
    for table, tokens in merged:
        note_token_rows(model, table, tokens)
        config.trainable_token_indices = None


def write_adapter(folder: Path, model: Any, base: Origin) -> None:
    """Write the trained adapter, if there is one, with the parent folder's tokenizer files."""
    changes = changes_of(model)
    if changes.adapter is None:
        return
    config, tensors = changes.adapter
    rows = {name: sorted(tokens) for name, tokens in changes.token_rows.items()}
    for name, tokens in rows.items():
        key = f"{_PREFIX}{name}.token_adapter.trainable_tokens_delta"
        tensors[key] = model.get_submodule(name).weight.detach()[tokens]
    config.trainable_token_indices = rows or None
    config.base_model_name_or_path = base.absolute
    config.revision, config.task_type, config.inference_mode = base.revision, "CAUSAL_LM", True
    folder.mkdir(exist_ok=True)
    config.save_pretrained(folder)
    weights = folder / "adapter_model.safetensors"
    stored = {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}
    save_file(stored, weights, {"format": "pt"})
    shutil.copymode(folder / ADAPTER_CONFIG, weights)
    for name in (*TOKENIZER_FILES, "generation_config.json"):
        if (folder.parent / name).is_file():
            shutil.copyfile(folder.parent / name, folder / name)
