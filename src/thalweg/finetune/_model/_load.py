"""Inspect a model without its weights, and then load them."""

import contextlib
import copy
import dataclasses
import json
import math
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
)

from thalweg._io import Source
from thalweg.errors import InputError, ThalwegError
from thalweg.finetune._config import DTYPES, FinetuneConfig, flag
from thalweg.finetune._model import _quantised
from thalweg.finetune._model._adapter import load_adapter
from thalweg.finetune._model._changes import PlainWeights, changes_of
from thalweg.finetune._model._lora import import_peft
from thalweg.finetune._model._origin import Origin, Origins
from thalweg.finetune._model._source import NON_TEXT_MODULES, refuse_pointers
from thalweg.finetune._notices import Notices
from thalweg.lm import causal_lm_logps


@dataclass(frozen=True)
class ModelInfo:
    """A model's config and tokenizer, and its modules on the ``meta`` device (``skeleton``)."""

    config: Any
    tokenizer: Any
    skeleton: Any
    dtype: str | None
    stop_ids: list[int]
    origins: Origins

    @property
    def quantisation(self) -> str | None:
        """The method by which the checkpoint is quantised, if it is."""
        return _quantised.quantisation_of(self.config)

    @property
    def is_plain(self) -> bool:
        """Whether the checkpoint's tensors are the model's: it is no adapter, and not quantised."""
        return self.origins.adapter is None and self.quantisation is None

    @property
    def vocabulary(self) -> int:
        """The number of embeddings."""
        return len(self.skeleton.get_input_embeddings().weight)

    @property
    def position_limit(self) -> int | None:
        """The model's maximum sequence length, if its config gives one."""
        config = self.config.get_text_config()
        names = ("max_position_embeddings", "max_seq_len", "max_sequence_length")
        limits = (getattr(config, name, None) for name in names)
        return next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)


@contextlib.contextmanager
def loading(name: str, what: str) -> Iterator[None]:
    try:
        yield
    except (ThalwegError, MemoryError):
        raise
    except Exception as error:  # The hub, the parsers and each architecture raise their own kinds.
        reason = " ".join(str(error).split("\n\n")[0].split("Model type should be")[0].split())
        raise InputError(f"{name}: cannot load {what}: {reason[:400]}") from error


def _find(settings: FinetuneConfig) -> Origins:
    name, path = settings.model, Path(settings.model)
    if path.is_dir() and settings.revision is not None:
        raise InputError(f"--revision is for a model on the hub, and {name} is a folder.")
    if path.exists() or name.startswith((".", "/")):
        origins = Origins.of(settings) if path.is_dir() else None
        if origins and (origins.adapter or (path / "config.json").is_file()):
            return origins
        hint = "Give one, or a hub name."
        if (path / "checkpoint" / "state.pt").is_file():
            hint = "Its run is unfinished: resume it, or use thalweg export to get a model from it."
        raise InputError(f"{name}: is not a folder with a config.json. {hint}")
    return Origins.of(settings, download=True)


def _load_config(settings: FinetuneConfig, base: Origin) -> Any:
    with loading(base.name, "the model's configuration"):
        trust = settings.trust_remote_code
        return AutoConfig.from_pretrained(
            base.name, revision=base.revision, trust_remote_code=trust
        )


def fit_to_model(settings: FinetuneConfig) -> FinetuneConfig:
    """For ``lora``, return the options with MODEL's own rank, alpha and 4-bit setting."""
    if not settings.trains_adapters:
        return settings
    own = (origins := _find(settings)).adapter_config
    found: dict[str, Any] = {"lora_rank": own.get("r"), "lora_alpha": own.get("lora_alpha")}
    found = {name: value for name, value in found.items() if value is not None}
    for name, value in found.items():
        if settings.is_given(name) and getattr(settings, name) != value:
            raise InputError(
                f"{settings.model}: is an adapter with {flag(name)} {value}, and is trained as it "
                f"is. Drop {flag(name)}, or merge it first with thalweg export."
            )
    return keep_4bit(dataclasses.replace(settings, **found), _load_config(settings, origins.base))


def keep_4bit(settings: FinetuneConfig, config: Any) -> FinetuneConfig:
    """Return options under which a 4-bit checkpoint is held as it is, and not dequantised."""
    in_4bit = settings.load_in_4bit or _quantised.quantisation_of(config) == _quantised.BNB_4BIT
    return dataclasses.replace(settings, load_in_4bit=in_4bit)


def inspect_model(settings: FinetuneConfig) -> ModelInfo:
    """Read everything but the weights, and refuse a model that cannot be trained."""
    origins, trust = _find(settings), {"trust_remote_code": settings.trust_remote_code}
    name = origins.base.name
    if origins.adapter is not None:
        import_peft()
    config = _load_config(settings, origins.base)
    method = _quantised.quantisation_of(config)
    _quantised.check_quantisation(name, method, in_4bit=settings.load_in_4bit)
    if config.is_encoder_decoder:
        raise InputError(f"{name}: is an encoder-decoder; only causal language models are trained.")
    stored = str(getattr(config, "dtype", None)).removeprefix("torch.")
    with loading(name, "it as a causal language model"), torch.device("meta"):
        skeleton = auto_class(config).from_config(copy.deepcopy(config), **trust)
        _keep_language_model(skeleton)
    tokenizer = _load_tokenizer(origins.tokenizer, config, trust)
    _choose_template(tokenizer, settings.chat_template)
    dtype = settings.dtype or (stored if stored in DTYPES else None)
    if method is not None:
        dtype = dtype or "bfloat16"
    stop_ids = [i for i in _stop_ids(origins, config) if 0 <= i < len(tokenizer)]
    if tokenizer.eos_token_id is None:
        if not stop_ids:
            raise InputError(f"{name}: names no end token. Set eos_token in its tokenizer.")
        tokenizer.eos_token = tokenizer.convert_ids_to_tokens(stop_ids[0])
    return ModelInfo(config, tokenizer, skeleton, dtype, stop_ids, origins)


def _load_tokenizer(origin: Origin, config: Any, trust: dict[str, bool]) -> Any:
    with loading(origin.name, "the tokenizer"):
        tokenizer = AutoTokenizer.from_pretrained(
            origin.name, revision=origin.revision, config=config, **trust
        )
        if _is_blank(tokenizer):
            raise InputError(f"{origin}: has no tokenizer files. Save the tokenizer beside it.")
        # A multimodal model may keep its template with its processor alone.
        if not tokenizer.chat_template and (file := origin.fetch("chat_template.json")):
            tokenizer.chat_template = json.loads(file.read_bytes()).get("chat_template")
    return tokenizer


def auto_class(config: Any) -> Any:
    """Return the class that loads a causal language model, or else a multimodal model with one."""
    own_code = "AutoModelForCausalLM" in (getattr(config, "auto_map", None) or {})
    causal = own_code or type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    multimodal = not causal and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return AutoModelForImageTextToText if multimodal else AutoModelForCausalLM


def _keep_language_model(model: Any) -> None:
    """Remove the vision and audio modules. The export copies them from the source checkpoint."""
    if model.config.get_text_config() is model.config:
        return
    for parent in (model, model.base_model):
        for name, _ in list(parent.named_children()):
            if NON_TEXT_MODULES.match(name):
                setattr(parent, name, None)


def _is_blank(tokenizer: Any) -> bool:
    """Return whether this is the empty tokenizer that transformers builds for missing files.

    It has special tokens and at most one other. It turns any text into nothing, or into the unknown
    token, which a model would learn to a perfect loss.
    """
    size = tokenizer.vocab_size
    return size - sum(i < size for i in set(tokenizer.all_special_ids)) < 2


def _choose_template(tokenizer: Any, choice: str | None) -> None:
    if choice is not None:
        plain = choice == "plain"
        tokenizer.chat_template = None if plain else "".join(Source(Path(choice)).blocks())


def _stop_ids(origins: Origins, config: Any) -> list[int]:
    ids = None
    for origin in filter(None, (origins.base, origins.adapter)):
        with contextlib.suppress(OSError):
            ids = GenerationConfig.from_pretrained(
                origin.name, revision=origin.revision
            ).eos_token_id
    if ids is None:
        ids = getattr(config.get_text_config(), "eos_token_id", None)
    return [ids] if isinstance(ids, int) else list(ids or [])


def choose_device(name: str | None, local_rank: int) -> torch.device:
    """Return the device to train on: by default this process's accelerator, or else the CPU."""
    available = torch.accelerator.is_available()
    accelerator = torch.accelerator.current_accelerator() if available else None
    try:
        device = torch.device(name or accelerator or "cpu")
    except RuntimeError:
        raise InputError(f"--device {name!r} is not a device. Use cpu, cuda or cuda:1.") from None
    if device.type == "cpu":
        return device
    index = local_rank if device.index is None else device.index
    present = accelerator is not None and accelerator.type == device.type
    if not present or index >= torch.accelerator.device_count():
        raise InputError(f"--device {device.type}:{index} is not available here. Try --device cpu.")
    return torch.device(device.type, index)


def load_model(
    settings: FinetuneConfig,
    info: ModelInfo,
    device: torch.device,
    notify: Notices,
    *,
    towers: bool = False,
) -> Any:
    """Load the weights, with dropout off so that a step depends on its rows alone.

    With ``towers`` a multimodal model stays whole, as it is in a run folder of version 1. An
    adapter is merged, unless it is to be trained or its base model is held in 4 bits.
    """
    base, method, in_4bit = info.origins.base, info.quantisation, settings.load_in_4bit
    with loading(base.name, "the weights"):
        refuse_pointers(base)
        model, found = auto_class(info.config).from_pretrained(
            base.name,
            revision=base.revision,
            dtype=getattr(torch, info.dtype) if info.dtype else "auto",
            trust_remote_code=settings.trust_remote_code,
            output_loading_info=True,
            **_quantised.loading_options(method, device, in_4bit=in_4bit),
        )
        _quantised.finish_loading(model, method, in_4bit=in_4bit)
    changes = changes_of(model)
    changes.quantised_source, changes.inexact = method is not None, in_4bit
    if method is not None and not in_4bit:
        notify(f"{base} is quantised with {method}, and is dequantised to {info.dtype}.")
    if (adapter := info.origins.adapter) is not None:
        with loading(adapter.name, "the adapter"):
            load_adapter(model, adapter, merge=not (settings.trains_adapters or in_4bit))
    ready_to_train(model, notify, towers=towers)
    if missing := sorted(PlainWeights(model).held.keys() & set(found["missing_keys"])):
        raise InputError(
            f"{base}: the checkpoint lacks {len(missing)} of the model's weights, such "
            f"as {missing[0]}, which would start from noise. Use a causal language model's."
        )
    return model.to(device)


def ready_to_train(model: Any, notify: Notices, *, towers: bool) -> Any:
    """Switch off dropout and the router loss and, unless ``towers``, drop non-text modules."""
    if not towers:
        _keep_language_model(model)
    config = model.config.get_text_config()
    if getattr(config, "output_router_logits", False):
        # That loss averages over a micro-batch, padding included, so it would depend on the memory.
        config.output_router_logits = False
        notify("The router's auxiliary loss (output_router_logits) is not part of the training.")
    if getattr(config, "rescale_every", 0):
        config.rescale_every = 0  # Or RWKV would divide its weights in place, for inference.
    return model.eval()


def check_passes(model: Any, name: str, notify: Notices) -> None:
    """Check thalweg's forward pass against the model's own, and that attention is causal."""
    vocabulary = len(model.get_input_embeddings().weight)
    ids = _some_tokens(model)
    labels, other = ids.clone(), ids.clone()
    labels[:, 4:], other[:, 4:] = -100, (ids[:, 4:] + 1) % vocabulary
    with torch.no_grad(), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        first, second = (-float(causal_lm_logps(model, row, labels)) / 3 for row in (ids, other))
    for warning in caught:
        if issubclass(warning.category, UserWarning):
            notify(str(warning.message))
    if not math.isfinite(first):
        raise InputError(f"{name}: its loss is not finite before training. Try --dtype float32.")
    if overflows_in_float16(model):
        raise InputError(f"{name}: overflows when it runs in float16. Pass --dtype bfloat16.")
    # Rows are padded on the right with no mask, which is only right for a causal model.
    rough = not ids.is_cpu and model.dtype != torch.float32
    if abs(first - second) > (1e-2 if rough else 1e-5) * max(1.0, first):
        raise InputError(f"{name}: lets tokens see later ones, so it is not a causal model.")


def _some_tokens(model: Any) -> torch.Tensor:
    vocabulary = len(model.get_input_embeddings().weight)
    return (torch.arange(8, device=model.device)[None] * 5 + 3) % vocabulary


@torch.no_grad()
def overflows_in_float16(model: Any) -> bool:
    """Return whether a float16 model overflows when run as a server would, with no upcasting."""
    if model.dtype != torch.float16:
        return False
    return not model(input_ids=_some_tokens(model), use_cache=False).logits.isfinite().all()
