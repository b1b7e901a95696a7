"""A run's options as a YAML file, whose keys are the flags."""

import difflib
import typing
from pathlib import Path
from typing import Any

import yaml

from thalweg._io import Source
from thalweg.finetune._config import FIELDS, FinetuneConfig
from thalweg.finetune._data._given import InMemory

# A flag from one of these groups also overrides the rest of its group in the file.
_ALTERNATIVES = (("epochs", "max_steps", "minutes", "plan"), ("data", "demo"))
# These give consent for one invocation, so they are not saved for the file's next user.
_NOT_SAVED = ("force", "export_anyway", "trust_remote_code", "push_to_hub", "hub_public")
_SWITCHES = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
# The names that TRL, Axolotl and Unsloth have for our options.
_THEIRS = {
    **dict.fromkeys(("base_model", "model_name", "model_name_or_path"), "model"),
    **dict.fromkeys(("dataset", "datasets", "dataset_name"), "data"),
    **dict.fromkeys(("num_epochs", "num_train_epochs"), "epochs"),
    **dict.fromkeys(("max_seq_length", "sequence_len"), "max_length"),
    **{"learning_rate": "lr", "output_dir": "out", "lora_r": "lora_rank"},
    "per_device_train_batch_size": "batch_size",
}


def with_file(path: Path, flags: dict[str, Any]) -> dict[str, Any]:
    """Return the options in a YAML file, overridden by the flags that were given."""
    saved = read_options(path)
    for group in _ALTERNATIVES:
        if not flags.keys().isdisjoint(group):
            saved = {name: value for name, value in saved.items() if name not in group}
    if "data" in flags:
        saved.pop("data_weights", None)
    return saved | flags


def read_options(path: Path) -> dict[str, Any]:
    """Read a file of options. A value is read by its option's type, so ``1e-4`` is a number."""
    source = Source(path)
    try:
        root = yaml.compose("".join(source.blocks()), yaml.SafeLoader)
    except (yaml.YAMLError, RecursionError) as error:
        mark, problem = getattr(error, "problem_mark", None), getattr(error, "problem", error)
        raise source.error(mark and mark.line + 1, f"is not valid YAML: {problem}.") from error
    if not isinstance(root, yaml.MappingNode):
        raise source.error(None, "must hold options, such as epochs: 2, with one on each line.")
    options: dict[str, Any] = {}
    for key, node in root.value:
        line, name = key.start_mark.line + 1, str(key.value).lstrip("-").replace("-", "_")
        negated = name.startswith("no_") and getattr(FIELDS.get(name[3:]), "type", None) is bool
        name = name.removeprefix("no_") if negated else name
        if name not in FIELDS:
            known = dict(zip(FIELDS, FIELDS, strict=True)) | _THEIRS
            nearest = known[difflib.get_close_matches(name, known, 1, 0)[0]]
            raise source.error(line, f"{key.value} is not an option. Did you mean {nearest}?")
        if name in options:
            raise source.error(line, f"{name} is given twice. Remove one.")
        try:
            value = _value(name, node)
        except ValueError as error:
            raise source.error(line, f"{key.value} must be {error}.") from None
        options[name] = (not value) if negated and value is not None else value
    return {name: value for name, value in options.items() if value is not None}


def _value(name: str, node: yaml.Node) -> Any:
    field = FIELDS[name]
    if isinstance(node, yaml.SequenceNode) and "several" in field.metadata:
        if all(isinstance(item, yaml.ScalarNode) for item in node.value):
            return [item.value for item in node.value]
    elif isinstance(node, yaml.ScalarNode):
        if node.tag.endswith(":null"):
            return None
        return _scalar(node.value, () if "auto" in field.metadata else field.type)
    raise ValueError("a value or a list of values" if "several" in field.metadata else "one value")


def _scalar(text: str, annotation: Any) -> Any:
    kinds = typing.get_args(annotation) or (annotation,)
    if bool in kinds:
        if text.lower() not in _SWITCHES:
            raise ValueError(f"true or false, got {text!r}")
        return _SWITCHES[text.lower()]
    for kind, words in ((float, "a number"), (int, "a whole number")):
        if kind in kinds:
            try:
                return kind(text)
            except ValueError:
                raise ValueError(f"{words}, got {text!r}") from None
    return text


def as_yaml(config: FinetuneConfig) -> str:
    """Return the options that were given, as a YAML file that repeats the run."""
    options, lines = {}, ["# Repeat or vary this run: thalweg finetune --config FILE --out DIR\n"]
    for name in (name for name in FIELDS if config.is_given(name) and name not in _NOT_SAVED):
        value = getattr(config, name)
        if any(
            isinstance(one, InMemory) for one in (value if isinstance(value, list) else [value])
        ):
            lines.append(f"# {name} was passed in Python, so it must be given again.\n")
        else:
            options[name] = f"{value}B" if name == "memory" and isinstance(value, int) else value
    return "".join(lines) + yaml.safe_dump(options, sort_keys=False, allow_unicode=True)
