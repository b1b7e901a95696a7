"""The options of a run, checked."""

import dataclasses
import os
from dataclasses import dataclass
from typing import Any

from thalweg._checks import check_choice, check_integer, check_number
from thalweg.errors import InputError

OPTIMIZERS = ("layerwise", "absignsgd", "lora", "adamw")
SIGN_OPTIMIZERS = ("layerwise", "absignsgd")
INSTANT_OPTIMIZERS = ("adamw",)
DTYPES = ("float32", "bfloat16", "float16")
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "auto": None}
# Enough for every row of the demo, so that none is cut.
_DEMO_LENGTH = 128
_PATHS = ("model", "data", "out", "eval_data", "chat_template", "plan")
# These do not change the weights, or are compared by content, so a resumed run may change them.
_FREE = {"out", "micro_batch_size", "device", "save_every", "samples", "force", "trust_remote_code"}
BY_CONTENT = {"model", "data", "eval_data", "chat_template", "plan"}
# The defaults of the settings that an older run's identity lacks.
ADDED = {"seesaw": False, "plan": None, "instant": False}
_FOR_PAIRS = {"beta": 0.1, "margin": 10.0, "plain_dpo": False}


def flag(name: str) -> str:
    """Return an option's spelling on the command line."""
    return name.upper() if name in ("model", "data") else "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig:
    """What the user asked for; :func:`thalweg.finetune.finetune` describes each. None is auto."""

    model: str
    data: str | None
    out: str | None
    optimizer: str
    lr: float | None
    epochs: float | None
    max_steps: int | None
    minutes: float | None
    batch_size: int | None
    micro_batch_size: int | None
    seesaw: bool
    max_batch_size: int | None
    plan: str | None
    max_length: int | None
    eval_data: str | None
    eval_rows: int | None
    embeddings: bool
    order: str
    lora_rank: int
    beta: float
    margin: float
    plain_dpo: bool
    instant: bool
    dtype: str | None
    device: str | None
    seed: int
    save_every: float | None
    prompt_column: str | None
    completion_column: str | None
    text_column: str | None
    encoding: str | None
    chat_template: str | None
    samples: int
    demo: bool
    force: bool
    trust_remote_code: bool

    @classmethod
    def from_arguments(cls, arguments: dict[str, Any]) -> "FinetuneConfig":
        """Build from a call's arguments, taking each spelling of a value to one form."""
        values = {field.name: arguments[field.name] for field in dataclasses.fields(cls)}
        for name in _PATHS:
            if isinstance(values[name], str | os.PathLike):
                values[name] = os.path.expanduser(values[name])  # noqa: PTH111 (hub names too)
        for name, kind in (("lr", float), ("micro_batch_size", int), ("device", str)):
            values[name] = _parse(name, values[name], kind)
        if values["dtype"] is not None:
            dtype = str(values["dtype"]).removeprefix("torch.")
            values["dtype"] = _DTYPE_ALIASES.get(dtype, dtype)
        if values["device"] is not None:
            values["device"] = str(values["device"])
        _check_ramp(values)
        if all(values[name] is None for name in ("epochs", "max_steps", "minutes", "plan")):
            by_clock = values["demo"] and not values["seesaw"]
            values.update({"minutes": 2.0} if by_clock else {"epochs": 1})
        if values["demo"] and values["max_length"] is None:
            values["max_length"] = _DEMO_LENGTH
        # NumPy's scalars would not go into run.json.
        return cls(**{k: v.item() if hasattr(v, "item") else v for k, v in values.items()})

    def __post_init__(self) -> None:
        check_choice("--optimizer", self.optimizer, OPTIMIZERS)
        check_choice("--order", self.order, ("depth", "cyclic", "random"))
        if self.dtype is not None:
            check_choice("--dtype", self.dtype, DTYPES)
        for name in ("lr", "epochs", "minutes", "save_every", "beta", "margin"):
            if (value := getattr(self, name)) is not None:
                check_number(flag(name), value, positive=name not in ("save_every", "margin"))
        least = {"max_steps": 1, "batch_size": 1, "micro_batch_size": 1, "max_length": 2}
        least |= {"eval_rows": 0, "lora_rank": 1, "seed": 0, "samples": 0, "max_batch_size": 1}
        for name, bound in least.items():
            if (value := getattr(self, name)) is not None:
                check_integer(flag(name), value, least=bound)
        if sum(value is not None for value in (self.epochs, self.max_steps, self.minutes)) > 1:
            raise InputError("Give only one of --epochs, --max-steps and --minutes.")
        if (self.data is None) != self.demo:
            raise InputError("Give either DATA (a file or a folder) or --demo.")
        if self.text_column and (self.prompt_column or self.completion_column):
            raise InputError("Give --text-column, or --prompt-column and --completion-column.")
        if self.plain_dpo and self.margin != _FOR_PAIRS["margin"]:
            raise InputError("--margin is for unsafe answers, and --plain-dpo knows of none.")
        if self.instant and self.optimizer not in INSTANT_OPTIMIZERS:
            raise InputError(f"--instant is for --optimizer {' or '.join(INSTANT_OPTIMIZERS)}.")

    def preference_flags(self) -> list[str]:
        """Return the flags that were given and that only preference data can use."""
        return [flag(name) for name, usual in _FOR_PAIRS.items() if getattr(self, name) != usual]

    def identity(self) -> dict[str, Any]:
        """Return the settings that must not change when a run resumes."""
        values = dataclasses.asdict(self)
        return {name: value for name, value in values.items() if name not in _FREE | BY_CONTENT}


def _check_ramp(values: dict[str, Any]) -> None:
    """Refuse what a changing batch cannot go with. Later, a plan's own sizes are filled in."""
    if values["plan"] is not None:
        if not isinstance(values["plan"], str):
            raise InputError("plan must be the path of a file; Plan.to_csv writes one.")
        for name in ("epochs", "max_steps", "minutes", "batch_size", "seesaw"):
            if values[name]:
                raise InputError(
                    f"--plan sets the batches and the run's length: drop {flag(name)}."
                )
    if values["seesaw"] and values["minutes"] is not None:
        raise InputError("--seesaw plans ahead, so give --epochs or --max-steps for --minutes.")
    if values["max_batch_size"] is not None and not values["seesaw"]:
        raise InputError("--max-batch-size is the cap of --seesaw. Add that, or use --batch-size.")


def _parse(name: str, value: Any, kind: type) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return None if value == "auto" else kind(value)
    except ValueError:
        raise InputError(f"{flag(name)} must be a number or auto, got {value!r}.") from None
