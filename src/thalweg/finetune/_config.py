"""The options of a run. Each is declared here once, for the functions and the commands alike."""

import dataclasses
import inspect
import os
import re
import shlex
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from thalweg._checks import check_choice, check_integer, check_number
from thalweg.errors import InputError
from thalweg.finetune._data._given import as_source, as_sources

# Each optimizer, with the options that only it takes. `_optimizers/` has the rest of each.
OPTIMIZERS = {
    "spectral": (),
    "layerwise": (),
    "absignsgd": ("order",),
    "lora": ("lora_rank", "lora_alpha", "load_in_4bit"),
    "adamw": ("instant",),
}
# What each arm of a comparison sets.
ARMS: dict[str, dict[str, Any]] = {name: {"optimizer": name} for name in OPTIMIZERS}
ARMS["qlora"] = {"optimizer": "lora", "load_in_4bit": True}
DEFAULT_OPTIMIZER = "spectral"
DTYPES = ("float32", "bfloat16", "float16")
TRACKERS = ("tensorboard", "wandb", "mlflow")
_DTYPE_ALIASES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16", "auto": None}
# Enough for every row of the demo, so that none is cut.
_DEMO_LENGTH = 128
_FOR_PAIRS = ("beta", "margin", "plain_dpo")
_VOTERS = ("layerwise", "absignsgd")
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+)\s*([kmgt]?)(i?)(b?)", re.IGNORECASE)


def _option(text: str, metavar: str | None = None, default: Any = None, **rules: Any) -> Any:
    """Declare an option with its help.

    The rules are ``choices``; ``least``, for a whole number; ``positive``, for any number;
    ``auto``, the type of a value that may also be the word auto; ``several``, the type of a list's
    items; ``path``; and ``resume``, which is ``free`` if a resumed run may change the option, and
    ``content`` if its files are compared.
    """
    return dataclasses.field(default=default, metadata={"help": text, "metavar": metavar} | rules)


@dataclass(frozen=True, kw_only=True)
class FinetuneConfig:
    """The options as the user gave them; None means auto. The fields are keys of ``run.json``."""

    model: str = _option(
        "A model's name on the Hugging Face Hub, or its folder.", path=True, resume="content"
    )
    data: str | list[str] | None = _option(  # noqa: RUF009
        "Files, folders, or data sets on the hub.", several=str, path=True, resume="content"
    )
    out: str | None = _option(
        "The output folder, for the model and its checkpoints.", "DIR", path=True, resume="free"
    )
    revision: str | None = _option(
        "A branch, a tag or a commit of MODEL on the hub.", "NAME", resume="content"
    )
    data_weights: list[float] | None = _option(  # noqa: RUF009
        "How many times each DATA is repeated in an epoch, such as 3,1,0.5.",
        "X,X",
        several=float,
        positive=True,
    )
    optimizer: str | None = _option(
        "The optimizer: spectral, layerwise, absignsgd, adamw or lora. auto is spectral.",
        "NAME",
        auto=str,
        choices=OPTIMIZERS,
    )
    memory: str | int | None = _option(
        "The memory budget: auto, lean, or a size such as 24GB or 1300MiB. A smaller budget "
        "trains more slowly.",
        "SIZE",
        auto=str,
        resume="free",
    )
    strategy: str | None = _option(
        "Where the weights are kept: resident (on the device), streamed (offloaded, a layer "
        "at a time) or sharded (FSDP2). auto chooses by --memory.",
        "NAME",
        auto=str,
        choices=("resident", "streamed", "sharded"),
        resume="free",
    )
    lr: float | None = _option(
        "The peak learning rate. auto tries a few on your data.", "RATE", auto=float, positive=True
    )
    lr_scheduler: str = _option(
        "The learning rate schedule: linear, cosine, wsd or constant.",
        "NAME",
        "linear",
        choices=("linear", "cosine", "wsd", "constant"),
    )
    warmup: float = _option(
        "The learning rate warm-up: a number of steps or, if below 1, a fraction of the run.",
        "X",
        0.03,
        positive=False,
    )
    weight_decay: float = _option("Decoupled weight decay.", "X", 0.0, positive=False)
    epochs: float | None = _option(
        "The number of passes over the data. [default: 1]", "N", positive=True
    )
    max_steps: int | None = _option(
        "The number of optimizer steps, in place of --epochs.", "N", least=1
    )
    minutes: float | None = _option(
        "The training time in minutes, in place of --epochs.", "N", positive=True
    )
    batch_size: int | None = _option(
        "The global batch size: rows per step, over all processes. [default: 8, or fewer in a "
        "short run]",
        "N",
        least=1,
    )
    micro_batch_size: int | None = _option(
        "The most rows in one forward pass on one process.", "N", auto=int, least=1, resume="free"
    )
    seesaw: bool = _option(
        "Grow the batch size in place of decaying the learning rate.", default=False
    )
    max_batch_size: int | None = _option(
        "For --seesaw: the largest batch size. [default: 4 times the initial one]", "N", least=1
    )
    plan: str | None = _option(
        "A file from thalweg plan that sets each step's batch size and learning rate.",
        "FILE",
        path=True,
        resume="content",
    )
    max_length: int | None = _option(
        "The maximum sequence length in tokens. [default: the longest row; 1024 for plain text]",
        "N",
        least=2,
    )
    eval_data: str | None = _option(
        "Separate validation data, in place of rows held out from DATA.",
        "FILE",
        path=True,
        resume="content",
    )
    eval_rows: int | None = _option(
        "The number of rows to hold out for validation; 0 for none. [default: 2%, from 4 to 256]",
        "N",
        least=0,
    )
    eval_every: int | None = _option(
        "The number of steps between validations. [default: about ten validations in a run]",
        "STEPS",
        least=1,
    )
    keep: str | None = _option(
        "The weights to keep: best or last. auto is the last, unless others were clearly better.",
        "NAME",
        auto=str,
        choices=("best", "last"),
    )
    patience: int | None = _option(
        "Stop early after this many validations in a row without a new best.", "N", least=1
    )
    replay: float = _option(
        "The fraction of training rows that are the original model's own answers, which "
        "reduces forgetting.",
        "SHARE",
        0.0,
        positive=False,
    )
    reduce: str = _option(
        "How processes combine gradients: mean, or vote (majority vote, for the sign optimizers).",
        "NAME",
        "mean",
        choices=("mean", "vote"),
    )
    embeddings: bool = _option(
        "Train the embeddings, the final norm and the LM head.", default=True
    )
    order: str = _option(
        "For absignsgd: the order in which blocks are updated: depth, cyclic or random.",
        "NAME",
        "depth",
        choices=("depth", "cyclic", "random"),
    )
    lora_rank: int = _option("For lora: the adapters' rank.", "N", 8, least=1)
    lora_alpha: float | None = _option(
        "For lora: the adapters' alpha. [default: twice the rank]", "X", positive=True
    )
    load_in_4bit: bool = _option("For lora: load the layers in 4 bits (QLoRA).", default=False)
    beta: float = _option(
        "DPO's beta: how strongly the model is held to the reference model.",
        "X",
        0.1,
        positive=True,
    )
    margin: float = _option(
        "SafeDPO's margin: how far a safe answer must lead an unsafe one.", "X", 0.0, positive=False
    )
    plain_dpo: bool = _option("Train with plain DPO, and ignore any safety flags.", default=False)
    instant: bool = _option(
        "For adamw: use INSTANT's compressed, approximate backward pass.", default=False
    )
    dtype: str | None = _option(
        "The dtype of the saved model: float32, bfloat16 or float16. [default: the checkpoint's]",
        "NAME",
        choices=DTYPES,
    )
    device: str | None = _option(
        "The device, such as cpu or cuda:1.", "NAME", auto=str, resume="free"
    )
    seed: int = _option("The random seed for shuffling and stochastic rounding.", "N", 0, least=0)
    save_every: float | None = _option(
        "The time between checkpoints; 0 saves after every step. [default: 10]",
        "MINUTES",
        positive=False,
        resume="free",
    )
    prompt_column: str | None = _option("The column of prompts.", "NAME")
    completion_column: str | None = _option("The column of answers.", "NAME")
    text_column: str | None = _option("A column of plain text.", "NAME")
    encoding: str | None = _option("The data's text encoding, such as cp1251.", "NAME")
    chat_template: str | None = _option(
        "A Jinja file to use in place of the model's chat template, or plain for a simple "
        "built-in one.",
        "FILE",
        path=True,
        resume="content",
    )
    samples: int = _option(
        "How many held-out prompts the report shows answers to. 0 also skips the check on "
        "everyday chat prompts.",
        "N",
        3,
        least=0,
        resume="free",
    )
    report_to: list[str] | None = _option(  # noqa: RUF009
        "Experiment trackers, separated by commas: tensorboard, wandb or mlflow.",
        "NAMES",
        several=str,
        choices=TRACKERS,
        resume="free",
    )
    push_to_hub: str | None = _option(
        "Upload the model to this private repository on the hub.", "REPO", resume="free"
    )
    hub_public: bool = _option(
        "Allow the repository of --push-to-hub to be public.", default=False, resume="free"
    )
    demo: bool = _option(
        "Train on docstrings from Python's standard library, in place of DATA.", default=False
    )
    force: bool = _option(
        "Start a new run even if the output folder is not empty.", default=False, resume="free"
    )
    export_anyway: bool = _option(
        "Save the model even if it is clearly worse than before training.",
        default=False,
        resume="free",
    )
    trust_remote_code: bool = _option(
        "Allow the model's own Python code to run.", default=False, resume="free"
    )

    @classmethod
    def from_arguments(cls, **arguments: Any) -> "FinetuneConfig":
        """Build the config from a call's arguments, normalising the spelling of each value."""
        if unknown := sorted(arguments.keys() - FIELDS.keys()):
            raise TypeError(f"got an unexpected keyword argument {unknown[0]!r}")
        values = {name: _parse(f, arguments.get(name, f.default)) for name, f in FIELDS.items()}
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
        return cls(**values)

    def __post_init__(self) -> None:
        for name, field in FIELDS.items():
            if (given := getattr(self, name)) is None:
                continue
            for value in given if "several" in field.metadata else [given]:
                if "choices" in field.metadata:
                    check_choice(flag(name), value, field.metadata["choices"])
                if "positive" in field.metadata:
                    check_number(flag(name), value, positive=field.metadata["positive"])
                if "least" in field.metadata:
                    check_integer(flag(name), value, least=field.metadata["least"])
        _ = self.memory_bytes
        if sum(value is not None for value in (self.epochs, self.max_steps, self.minutes)) > 1:
            raise InputError("Give only one of --epochs, --max-steps and --minutes.")
        if (self.data is None) != self.demo:
            raise InputError("Give either DATA (a file or a folder) or --demo.")
        if self.data_weights and (count := len(self.sources)) != len(self.data_weights):
            raise InputError(f"--data-weights needs one weight for each of the {count} DATA.")
        if self.hub_public and self.push_to_hub is None:
            raise InputError("--hub-public is for --push-to-hub.")
        if self.text_column and (self.prompt_column or self.completion_column):
            raise InputError("Give --text-column, or --prompt-column and --completion-column.")
        if self.replay >= 1:
            raise InputError(f"--replay is a fraction of the rows, below 1; got {self.replay}.")
        if self.plain_dpo and self.is_given("margin"):
            raise InputError(
                "--margin is for unsafe answers, and --plain-dpo ignores safety flags."
            )

    @property
    def sources(self) -> list[str]:
        """The DATA arguments."""
        return [self.data] if isinstance(self.data, str) else self.data or []

    @property
    def trains_adapters(self) -> bool:
        """Whether the optimizer is one that trains an adapter."""
        return "lora_rank" in OPTIMIZERS[self.optimizer or DEFAULT_OPTIMIZER]

    @property
    def memory_bytes(self) -> int | None:
        """The budget, if it was given as a size."""
        if self.memory in (None, "lean"):
            return None
        found = _SIZE.fullmatch(str(self.memory).strip())
        # On the command line, a bare 24 is not 24 bytes.
        if found and (found[2] or found[4] or isinstance(self.memory, int)):
            power = " kmgt".index(found[2].lower() or " ")
            return int(float(found[1]) * (1024 if found[3] else 1000) ** power)
        raise InputError(
            f"--memory must be auto, lean or a size such as 24GB or 1300MiB, got {self.memory!r}."
        )

    def is_given(self, name: str) -> bool:
        """Whether an option differs from its default."""
        return bool(getattr(self, name) != FIELDS[name].default)

    def preference_flags(self) -> list[str]:
        """Return the flags that were given and that only preference data can use."""
        return [flag(name) for name in _FOR_PAIRS if self.is_given(name)]

    def refuse_ignored(self, optimizers: Iterable[str | None] = ()) -> None:
        """Refuse an option that this run, or those of all these optimizers, would ignore."""
        used = set(optimizers) or {self.optimizer}
        for optimizer, own in OPTIMIZERS.items():
            for name in own:
                if optimizer not in used and self.is_given(name):
                    raise InputError(f"{flag(name)} is for --optimizer {optimizer}.")
        if self.reduce == "vote" and used.isdisjoint(_VOTERS):
            raise InputError(f"--reduce vote is for --optimizer {' or '.join(_VOTERS)}.")
        if self.eval_data and self.eval_rows == 0:
            raise InputError("--eval-rows 0 would leave --eval-data unused. Give one of them.")

    def identity(self) -> dict[str, Any]:
        """Return the options whose values must not change when a run resumes."""
        return {n: getattr(self, n) for n, f in FIELDS.items() if "resume" not in f.metadata}

    def command(self) -> str:
        """Return the command line for these options, quoted for a POSIX shell."""
        # A path with a leading dash would be parsed as an option.
        paths = (f"./{p}" if p.startswith("-") else p for p in (self.model, *self.sources))
        words = ["thalweg", "finetune", *paths]
        for name in (n for n in FIELDS if n not in ("model", "data") and self.is_given(n)):
            if isinstance(value := getattr(self, name), bool):
                words.append(flag(name if value else f"no_{name}"))
            elif isinstance(value, list):
                words += [flag(name), ",".join(map(str, value))]
            else:
                in_bytes = name == "memory" and isinstance(value, int)
                words += [flag(name), f"{value}B" if in_bytes else str(value)]
        return shlex.join(words)


FIELDS = {field.name: field for field in dataclasses.fields(FinetuneConfig)}


def flag(name: str) -> str:
    """Return an option's spelling on the command line."""
    return name.upper() if name in ("model", "data") else "--" + name.replace("_", "-")


def spell_out(function: Any, names: Iterable[str]) -> inspect.Signature:
    """Return a function's signature, with these options in place of its ``**options``."""
    signature = inspect.signature(function)
    own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
    for field in (FIELDS[name] for name in names if name not in signature.parameters):
        default = "auto" if "auto" in field.metadata else field.default
        own.append(inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=default))
    return signature.replace(parameters=own)


def _parse(field: dataclasses.Field[Any], value: Any) -> Any:
    if value is not None and field.name in ("data", "eval_data"):
        return as_sources(value) if field.name == "data" else as_source(value)
    if value is not None and "several" in field.metadata:
        items = value.replace(" ", "").split(",") if isinstance(value, str) else value
        try:
            return [field.metadata["several"](item) for item in items] or None
        except (TypeError, ValueError):
            kind = "numbers" if field.metadata["several"] is float else "names"
            raise InputError(
                f"{flag(field.name)} must be a list of {kind}, got {value!r}."
            ) from None
    if "path" in field.metadata and isinstance(value, str | os.PathLike):
        return os.path.expanduser(value)  # noqa: PTH111 (hub names too)
    if "auto" in field.metadata and isinstance(value, str):
        try:
            return None if value == "auto" else field.metadata["auto"](value)
        except ValueError:
            message = f"{flag(field.name)} must be a number or auto, got {value!r}."
            raise InputError(message) from None
    # NumPy's scalars would not go into run.json.
    return value.item() if hasattr(value, "item") else value


def _check_ramp(values: dict[str, Any]) -> None:
    """Refuse options that conflict with --plan or --seesaw. Plan sizes are filled in later."""
    if values["plan"] is not None:
        if not isinstance(values["plan"], str):
            raise InputError("plan must be the path of a file; Plan.to_csv writes one.")
        for name in ("epochs", "max_steps", "minutes", "batch_size", "seesaw"):
            if values[name]:
                raise InputError(
                    f"--plan sets the batch sizes and the number of steps: drop {flag(name)}."
                )
        for name in ("lr_scheduler", "warmup"):
            if values[name] != FIELDS[name].default:
                raise InputError(f"--plan sets the learning rate schedule: drop {flag(name)}.")
    if values["seesaw"] and values["minutes"] is not None:
        raise InputError(
            "--seesaw needs the number of steps: replace --minutes with --epochs or --max-steps."
        )
    if values["max_batch_size"] is not None and not values["seesaw"]:
        raise InputError("--max-batch-size is the cap of --seesaw. Add that, or use --batch-size.")
