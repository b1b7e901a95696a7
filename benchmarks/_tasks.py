"""Small fine-tuning tasks of unlike kinds, each as a file to train on and a file to score."""

import gzip
import json
import random
from pathlib import Path
from typing import Any

from _arms import splits
from _measure import data_file

_NAMES = [
    "Ada",
    "Bilal",
    "Chen",
    "Dora",
    "Emil",
    "Fatima",
    "Goran",
    "Hana",
    "Ivo",
    "Jun",
    "Kofi",
    "Lena",
    "Mats",
    "Nia",
    "Omar",
    "Pia",
]
_CITIES = [
    "Lyon",
    "Porto",
    "Osaka",
    "Quito",
    "Accra",
    "Turku",
    "Perth",
    "Cork",
    "Graz",
    "Pune",
    "Tunis",
    "Lima",
]
_JOBS = [
    "baker",
    "pilot",
    "nurse",
    "welder",
    "teacher",
    "farmer",
    "dentist",
    "tailor",
    "chemist",
    "judge",
]
_SENTENCES = (
    "{name} is a {age}-year-old {job} from {city}.",
    "In {city} I met {name}, {age}, who works as a {job}.",
    "At {age}, {name} left home to be a {job} in {city}.",
    "The {job} {name} has lived in {city} for years and just turned {age}.",
)


def _extraction(count: int) -> list[dict[str, Any]]:
    choose, rows = random.Random(0), []
    for _ in range(count):
        facts = {"name": choose.choice(_NAMES), "age": choose.randint(19, 70)}
        facts |= {"job": choose.choice(_JOBS), "city": choose.choice(_CITIES)}
        prompt = choose.choice(_SENTENCES).format(**facts)
        rows.append({"prompt": prompt, "completion": json.dumps(facts)})
    return rows


def _chats(count: int) -> list[dict[str, Any]]:
    """Four short speeches in a row from Tiny Shakespeare, as a user's and an assistant's turns."""
    play = gzip.decompress(data_file("tinyshakespeare/input.txt.gz").read_bytes()).decode()
    speeches = [speech.partition(":\n")[2].replace("\n", " ") for speech in play.split("\n\n")]
    scenes = [speeches[at : at + 4] for at in range(0, len(speeches) - 4, 4)]
    scenes = [scene for scene in scenes if all(0 < len(speech) < 90 for speech in scene)]
    roles = ("user", "assistant") * 2
    return [
        {"messages": [{"role": r, "content": s} for r, s in zip(roles, scene, strict=True)]}
        for scene in random.Random(0).sample(scenes, count)
    ]


def write_task(folder: str, task: str, scored: int) -> tuple[Path, Path]:
    """Write a task's training rows, and ``scored`` others."""
    if task in ("prose", "gsm8k"):
        parts = splits(task)
        train, others = parts["train"], parts["test"] + parts["validation"]
    else:
        rows = _extraction(60 + scored) if task == "extraction" else _chats(60 + scored)
        train, others = rows[:60], rows[60:]
    paths = Path(folder, "train.jsonl"), Path(folder, "scored.jsonl")
    for path, rows in zip(paths, (train, others[:scored]), strict=True):
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return paths
