"""The model card. It is meant to be shared, so it has none of the user's rows, names or paths."""

from typing import Any

import yaml
from huggingface_hub import metadata_load

from thalweg.finetune._model._origin import Origin, Origins

# The settings that may leave this machine: numbers, and words from a fixed list.
_SHARED = (
    *("optimizer", "lr", "lr_scheduler", "warmup", "weight_decay", "batch_size", "epochs"),
    *("max_steps", "minutes", "seesaw", "max_length", "embeddings", "replay", "dtype", "seed"),
)
_FOR_LORA = ("lora_rank", "lora_alpha", "load_in_4bit")
_FOR_PAIRS = ("beta", "margin", "plain_dpo")
_LICENCE = ("license", "license_name", "license_link")


def shared_settings(settings: dict[str, Any], *, paired: bool) -> dict[str, Any]:
    """Return the settings that a card or a tracker may show, which name no files."""
    names = _SHARED + (_FOR_PAIRS if paired else ())
    names += _FOR_LORA if settings["optimizer"] == "lora" else ()
    return {name: settings[name] for name in names if settings.get(name) is not None}


def model_card(record: dict[str, Any], origins: Origins) -> str:
    """Return the card of a finished run, with the metadata that the hub reads."""
    theirs = _metadata(origins.base)
    given = origins.adapter or origins.base
    bases = [origin.name for origin in (given, origins.base) if not origin.is_local]
    if not bases and "thalweg" in (theirs.get("tags") or []):
        bases = [name for name in [theirs.get("base_model")] if isinstance(name, str)]
    licence = {key: theirs[key] for key in _LICENCE if isinstance(theirs.get(key), str)}
    if not (link := licence.pop("license_link", "")).startswith("http") and link and bases:
        link = f"https://huggingface.co/{bases[-1]}/blob/main/{link}"
    metadata = {"library_name": "transformers", "pipeline_tag": "text-generation"}
    metadata |= {"base_model": bases[0]} if bases else {}
    metadata |= licence | ({"license_link": link} if link.startswith("http") else {})
    front = yaml.safe_dump(metadata | {"tags": ["thalweg"]}, sort_keys=False)
    source = f"`{bases[0]}`" if bases else "a local model"
    data, terms = record["data"], licence.get("license_name") or licence.get("license")
    settings = shared_settings(record["settings"], paired="pairs" in data)
    lines = [
        f"---\n{front}---\n",
        f"# A fine-tuned version of {source}\n",
        f"It was trained with thalweg {record['thalweg']} for {record['steps']:,} steps, on "
        f"{data['train_rows']:,} rows of {data['format']} data.\n",
        f"Its base model's licence, `{terms}`, applies to it too.\n"
        if terms
        else "Its base model's card states no licence. Check its terms before sharing.\n",
        "## Losses\n",
        "| | Before | After |\n|---|---|---|",
        _losses(f"{data['eval_rows']:,} held-out rows", record, "eval_loss"),
        _losses("General English text", record, "general_loss"),
        "\n## Settings\n",
        "| Setting | Value |\n|---|---|",
        *(f"| `{name}` | {value} |" for name, value in settings.items()),
    ]
    return "\n".join(lines) + "\n"


def _losses(title: str, record: dict[str, Any], name: str) -> str:
    values = (record[f"{name}_before"], record[f"{name}_after"])
    cells = " | ".join("not measured" if value is None else f"{value:.4f}" for value in values)
    return f"| {title} | {cells} |"


def _metadata(origin: Origin) -> dict[str, Any]:
    """Return the front matter of a model's own card, if it has a readable one."""
    if (path := origin.fetch("README.md")) is None:
        return {}
    try:
        return metadata_load(path) or {}
    except (OSError, ValueError, yaml.YAMLError):
        return {}
