"""``thalweg export``."""

import shlex
from pathlib import Path
from typing import Annotated, Any

from typer import Argument

from thalweg.cli import _options as shared
from thalweg.cli._options import option
from thalweg.cli._run_options import as_argument, with_run_options
from thalweg.cli._terminal import print_fields, print_json, running
from thalweg.finetune import export
from thalweg.finetune.options import EXPORT_OPTIONS

_HELP = {
    "memory": "For an unfinished run: the memory budget, as for finetune.",
    "force": "Write over an existing GGUF file and its Modelfile.",
}


@with_run_options(EXPORT_OPTIONS, _HELP)
def command(
    model: Annotated[str, Argument(help="A hub name, a folder, an adapter or an unfinished run.")],
    out: Annotated[str, Argument(help="A file that ends in .gguf, or else a new folder.")],
    *,
    quantize: Annotated[
        str | None,
        option(
            "f32, f16, bf16 or q8_0; with llama.cpp on the PATH also q4_k_m and the like. "
            "[default: the model's dtype]",
            "TYPE",
        ),
    ] = None,
    base: Annotated[
        str | None, option("For an unfinished run: its base model, if that has moved.", "MODEL")
    ] = None,
    as_json: shared.AsJson = False,
    **options: Any,
) -> None:
    """Write a model as GGUF for llama.cpp and Ollama, or as an ordinary transformers folder.

    A GGUF file has the chat template and the stop tokens, and gets an Ollama Modelfile beside it.
    An adapter is merged, and an unfinished run gives the weights of its last checkpoint.

    \b
    Examples:
      thalweg export tuned tuned.gguf --quantize q8_0
      thalweg export unfinished-run snapshot
    """  # noqa: D301 (click keeps the lines after a backspace character as they are)
    with running(resumes=False):
        found = export(model, out, quantize=quantize, base=base, **options)
    if as_json:
        print_json(found)
        return
    size, path = f"{found['bytes'] / 2**20:,.0f} MiB", as_argument(found["out"])
    fields = {"Model": f"{found['out']} ({', '.join(filter(None, (found['type'], size)))})"}
    if found["step"] is not None:
        fields["Weights"] = f"those after step {found['step']:,} of an unfinished run"
    if found["modelfile"] is None:
        fields["Talk to it"] = shlex.join(["thalweg", "chat", path])
    else:
        create = ["ollama", "create", Path(path).stem, "-f", as_argument(found["modelfile"])]
        fields["llama.cpp"] = shlex.join(["llama-server", "-m", path])
        fields["Ollama"] = shlex.join(create)
    print_fields(fields)
