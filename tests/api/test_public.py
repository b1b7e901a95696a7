import inspect
import json
import tomllib

import pytest
import torch

from tests.api import listing
from tests.processes import ROOT
from thalweg.cli._terminal import print_json
from thalweg.distributed import EControl, majority_vote
from thalweg.multiloss import backward
from thalweg.optim import ABSignSGD, LayerwiseSignSGD

# A second spelling of an option, and the one that the house uses.
SYNONYMS = {
    "learning_rate": "lr",
    "wd": "weight_decay",
    "group": "process_group",
    "rng": "seed",
    "overwrite": "force",
    "output": "out",
    "output_dir": "out",
    "delimiter": "separator",
    "sep": "separator",
    "on_progress": "on_step",
    "callback": "on_step",
    "tolerance": "tol",
    "confidence": "level",
}


def test_the_public_api_is_the_listed_one():
    assert list(listing.lines()) == listing.SAVED.read_text().splitlines(), (
        "A released name, argument, default or flag must keep working. If this change only adds, "
        "list it with: python -m tests.api.listing"
    )


def test_every_export_is_documented():
    assert not [name for name, value in listing.exports() if not inspect.getdoc(value)]


def test_an_option_has_one_name_everywhere():
    for line in listing.lines():
        for other, house in SYNONYMS.items():
            spellings = (f"({other}=", f" {other}=", f" {other},", f" --{other.replace('_', '-')}:")
            assert not any(one in line for one in spellings), f"{line}: say {house}"


def test_a_flag_has_one_type_in_every_command():
    kinds = {}
    for name, command in listing.commands():
        for one in command.params:
            if one.param_type_name == "option":
                kind = one.type.name.replace("path", "text")
                assert kinds.setdefault(one.opts[0], kind) == kind, f"{name} {one.opts[0]}"
    assert "--seed" in kinds


def test_all_holds_every_extra_that_an_error_names():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    (everything,) = extras["all"]
    included = set(everything.removeprefix("thalweg[").removesuffix("]").split(","))
    assert included == extras.keys() - {"all", "dev", "docs", "peers", "gpu"}
    source = "".join(path.read_text() for path in (ROOT / "src").rglob("*.py"))
    named = {part.partition('"')[0] for part in source.split('extra="')[1:]}
    assert {"lora", "policy"} <= named <= included


@pytest.mark.parametrize(
    "use",
    [
        ABSignSGD,
        LayerwiseSignSGD,
        lambda model: EControl(model.parameters(), lr=0.1),
        lambda model: majority_vote(model.weight),
        lambda model: backward([model.weight.sum(), model.bias.sum()], model.parameters()),
    ],
    ids=["absignsgd", "layerwise", "econtrol", "vote", "harmonic"],
)
def test_nothing_trains_alone_in_silence_under_a_launcher(use, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="no process group"):
        use(torch.nn.Linear(2, 2))


def test_json_output_is_strict(capsys):
    print_json({"loss": [float("nan"), float("-inf"), 0.1], "label": "NaN"})
    assert json.loads(capsys.readouterr().out) == {"loss": [None, None, 0.1], "label": "NaN"}
