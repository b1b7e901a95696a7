"""``thalweg evolve`` against a real server: llama.cpp's ``llama-server`` on loopback.

    THALWEG_GGUF=FOLDER python benchmarks/mles_server.py [programs] [pictures]

``llama-server`` must be on the PATH. Make FOLDER's three files with llama.cpp's own tools, from
copies of HuggingFaceTB/SmolLM2-1.7B-Instruct and HuggingFaceTB/SmolVLM-256M-Instruct:

    python convert_hf_to_gguf.py SMOLLM2 --outtype bf16 --outfile lm-bf16.gguf
    llama-quantize lm-bf16.gguf lm.gguf Q4_0
    python convert_hf_to_gguf.py SMOLVLM --outtype q8_0 --outfile vlm.gguf
    python convert_hf_to_gguf.py SMOLVLM --outtype q8_0 --outfile mmproj-vlm.gguf --mmproj

Models this small say little of the paper's claim. The run shows that the command, its cap and its
pictures work with a real server, so it reports counts and no times. The prices are made up, to put
the server's own token counts through the cap.
"""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from _measure import Rows, run_parts

TASK = (
    "Keep a pole upright on a cart. obs = cart position, cart velocity, pole angle, pole angular "
    "velocity. Return 0 to push the cart left, or 1 to push it right. Write only the function act, "
    "in fewer than ten lines, with no class and no training."
)
START = "def act(obs, memory):\n    x, speed, angle, spin = obs\n    return int(angle > 0.0)\n"
COMMAND = [sys.executable, "-m", "thalweg", "evolve", "CartPole-v1", "--description", TASK]
COMMAND += ["--provider", "openai", "--model", "local", "--price", "1", "1", "--max-spend", "1"]
COMMAND += ["--max-tokens", "160", "--concurrency", "1", "--population", "1", "--json"]


@contextlib.contextmanager
def serving(**files: str) -> Iterator[str]:
    """Run the server on one thread and a free port, and yield its base URL once it listens."""
    if "THALWEG_GGUF" not in os.environ:
        sys.exit(__doc__)
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["llama-server", "--host", "127.0.0.1", "--port", str(port), "--offline"]
    command += ["--threads", "1", "--parallel", "1", "--ctx-size", "4096"]
    for option, name in files.items():
        command += [f"--{option}", str(Path(os.environ["THALWEG_GGUF"], name))]
    with (
        tempfile.NamedTemporaryFile("r") as log,
        subprocess.Popen([*command, "--log-file", log.name]) as server,
    ):
        try:
            while "server is listening" not in Path(log.name).read_text(errors="replace"):
                if server.poll() is not None:
                    sys.exit("llama-server did not start.")
                time.sleep(0.2)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            server.terminate()


def search(name: str, url: str, proposals: int) -> dict[str, Any]:
    """Run the command as a user would: again with --no-pictures, if it says so."""
    env = os.environ | {"OPENAI_API_KEY": "none", "NO_PROXY": "127.0.0.1"}
    with tempfile.TemporaryDirectory() as scratch:
        (start := Path(scratch, "start.py")).write_text(START)
        command = [*COMMAND, "--base-url", url, "--start", start, "--out", Path(scratch, "run")]
        command += ["--proposals", str(proposals)]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        if refused := not done.stdout and "add --no-pictures" in done.stderr:
            print(done.stderr, file=sys.stderr)
            command.append("--no-pictures")
            done = subprocess.run(command, env=env, capture_output=True, text=True)
        print(done.stderr, file=sys.stderr)
        lines = Path(scratch, "run/journal.jsonl").read_text().splitlines()[1:]
    result, entries = json.loads(done.stdout), list(map(json.loads, lines))
    for entry in entries:
        if entry["event"] == "reply":
            print(f"Reply {entry['id']}:\n{entry['text']}\n", file=sys.stderr)
    made = [one for one in entries if one["event"] == "candidate" and one["operator"] != "initial"]
    statuses = Counter(one["status"] for one in made)
    return {
        "": name,
        "resumed with --no-pictures": "yes" if refused else "no",
        "replies": len(made),
        "with a picture": sum(one["operator"].endswith("_m") for one in made),
        "valid": statuses.pop("ok", 0),
        "duplicate": statuses.pop("duplicate", 0),
        "no program": statuses.pop("no_code", 0),
        "failed": statuses.total(),
        "test return of the start": result["start"]["test_score"],
        "of the best": result["best"]["test_score"],
        "stop_reason": result["stop_reason"],
        "unbilled": result["unbilled"],
    }


def programs() -> Rows:
    """Search with a model that takes text only."""
    with serving(model="lm.gguf") as url:
        return [search("SmolLM2-1.7B-Instruct, Q4_0", url, proposals=8)]


def pictures() -> Rows:
    """Search with a model that takes pictures."""
    with serving(model="vlm.gguf", mmproj="mmproj-vlm.gguf") as url:
        return [search("SmolVLM-256M-Instruct, Q8_0", url, proposals=4)]


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"
    run_parts("mles_server", {"programs": programs, "pictures": pictures}, ("openai",))
