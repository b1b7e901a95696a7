"""Install thalweg as a user would, outside the checkout, and use it there: ``make package``.

The wheel and the git URL each get a clean environment with no extra. The second then gets the
extras one at a time, each by the command that its error gives. The URL installs the last commit.
The wheel's is set back to transformers 4, which must read the fine-tuned model as 5 does.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TINY = ROOT / "tests/formats/v1/model"
TUNE = f"import thalweg.finetune as f; f.finetune({str(TINY)!r}, {{}}, max_steps=1, samples=0)"
# Without the library, empty files stand for what it saves.
READ_SAVED = """
import contextlib, pathlib, thalweg.finetune
pathlib.Path("saved").mkdir(exist_ok=True)
for name in ("state.json", "dataset_info.json"):
    pathlib.Path("saved", name).touch()
with contextlib.suppress(ImportError):
    import datasets
    datasets.Dataset.from_json("rows.jsonl").save_to_disk("saved")
thalweg.finetune.preview("tuned", "saved")
"""
# A use of each extra. One that another brings along comes before it.
USES = {
    "trainer": "import thalweg.integrations.transformers",
    "lora": TUNE.format("'rows.jsonl', out='lora', optimizer='lora'"),
    "qlora": TUNE.format("'rows.jsonl', out='qlora', optimizer='lora', load_in_4bit=True"),
    "gguf": "from thalweg.finetune import export; export('tuned', 'tuned.gguf')",
    "datasets": READ_SAVED,
    **{
        name: TUNE.format(f"'rows.jsonl', out='{name}-run', report_to=['{name}']")
        for name in ("tensorboard", "wandb", "mlflow")
    },
    "trl": "import thalweg.integrations.trl",
    "lightning": "import thalweg.integrations.lightning",
    "deepxde": "import thalweg.integrations.deepxde",
    "flower": "import thalweg.integrations.flower",
    "faiss": (
        "import numpy; from thalweg.neighbors import DenoisedNeighbors;"
        "DenoisedNeighbors(backend='faiss').fit(numpy.random.rand(50, 9)).kneighbors()"
    ),
    "policy": "from thalweg.policy import lunar_lander; lunar_lander().make().reset()",
}
# thalweg takes these libraries' objects and never imports them, so no error names the extra.
HOSTS = {"graph": "networkx", "diffusion": "diffusers"}
# What llama.cpp's converter and many servers have.
OLDER_TRANSFORMERS = "transformers==4.57.*"
READ_MODEL = """
import json, torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("tuned")
model = transformers.AutoModelForCausalLM.from_pretrained("tuned", dtype=torch.float32)
chat = [{"role": "user", "content": "Double 21,  s'il vous pla\u00eet.\\n" * 8}]
ids = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True)["input_ids"]
logits = model(torch.tensor([ids])).logits[0, -1].tolist()
stops = model.generation_config.eos_token_id
print(json.dumps(dict(version=transformers.__version__, ids=ids, stops=stops, logits=logits)))
"""


class Environment:
    """A new virtual environment, whose commands run in its own folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)

    def attempt(self, program: str, *arguments: str) -> subprocess.CompletedProcess[str]:
        """Run one of the environment's programs."""
        hidden = ("PYTHONPATH", "THALWEG_DATA")
        variables = {name: value for name, value in os.environ.items() if name not in hidden}
        variables |= {"DDE_BACKEND": "pytorch", "FLWR_TELEMETRY_ENABLED": "0"}
        variables |= {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false"}
        variables |= {"MLFLOW_DISABLE_TELEMETRY": "true"}
        command = [self.folder / "bin" / program, *arguments]
        return subprocess.run(
            command, cwd=self.folder, env=variables, capture_output=True, text=True
        )

    def run(self, program: str, *arguments: str) -> str:
        """Return a program's output, or stop with its errors."""
        done = self.attempt(program, *arguments)
        if done.returncode:
            sys.exit(f"{program} {' '.join(arguments)} failed:\n{done.stdout}{done.stderr}")
        return done.stdout

    def install(self, what: str) -> None:
        """Install the development versions."""
        self.run("pip", "install", "--no-compile", "-c", str(ROOT / "constraints.txt"), what)


def use(environment: Environment) -> None:
    """Fine-tune a real model, and check a paper."""
    rows = ({"prompt": f"Double {n}.", "completion": f"Twice {n}: {2 * n}"} for n in range(40))
    (environment.folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    options = ("--out", "tuned", "--max-steps", "6", "--samples", "1", "--json")
    record = json.loads(environment.run("thalweg", "finetune", MODEL, "rows.jsonl", *options))
    before, after = record["eval_loss_before"], record["eval_loss_after"]
    options = ("--report", "verify.html", "--json")
    (paper,) = json.loads(environment.run("thalweg", "verify", "safedpo", *options))["papers"]
    verdicts = [claim["verdict"] for claim in paper["claims"]]
    print(f"{environment.folder.name}: loss {before:.2f} to {after:.2f}; {verdicts}", flush=True)
    if after >= before or "not tested" in verdicts:
        sys.exit("The loss must fall, and every claim must be tested.")


def read_with_older_transformers(environment: Environment) -> None:
    """See transformers 4 get the same tokens and logits from the result as the pinned version."""
    new = json.loads(environment.run("python", "-c", READ_MODEL))
    environment.run("pip", "uninstall", "--yes", "thalweg")
    environment.run("pip", "install", "--no-compile", OLDER_TRANSFORMERS)
    old = json.loads(environment.run("python", "-c", READ_MODEL))
    gap = max(abs(a - b) for a, b in zip(old["logits"], new["logits"], strict=True))
    print(f"transformers {old['version']} and {new['version']}: logits {gap:.1e} apart", flush=True)
    if old["version"] == new["version"]:
        sys.exit("The older transformers was not installed.")
    if gap > 1e-3 or (old["ids"], old["stops"]) != (new["ids"], new["stops"]):
        sys.exit("Both must read the same tokens, stop tokens and logits from the result.")


def add_extras(environment: Environment) -> None:
    """See each use fail with an install command, run that command, and see the use work."""
    for extra, code in USES.items():
        refusal = environment.attempt("python", "-c", code).stderr
        advice = re.search(rf'pip install "(thalweg\[{extra}\])"', refusal)
        if advice is None:
            sys.exit(f"Without the extra {extra}, no install command was given:\n{refusal}")
        environment.install(advice[1])
        environment.run("python", "-c", code)
        print(f"{extra}: refused without, and works with", flush=True)
    for extra, host in HOSTS.items():
        environment.install(f"thalweg[{extra}]")
        environment.run("python", "-c", f"import {host}")
    environment.run("pip", "check")


def main() -> None:
    """Build, install twice, and use."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        # By way of the source archive, so that a file which that one lacks is missed here too.
        build = [sys.executable, "-m", "build", "--outdir", scratch, ROOT]
        subprocess.run(build, check=True, stdout=subprocess.DEVNULL)
        sources = {"wheel": next(scratch.glob("*.whl")), "git": f"git+{ROOT.as_uri()}"}
        for kind, source in sources.items():
            environment = Environment(scratch / kind)
            environment.install(str(source))
            use(environment)
            last = read_with_older_transformers if kind == "wheel" else add_extras
            last(environment)


if __name__ == "__main__":
    main()
