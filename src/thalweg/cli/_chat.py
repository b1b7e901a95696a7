"""``thalweg chat``."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated, Any

from thalweg._checks import check_integer, check_number
from thalweg.cli import _options as shared
from thalweg.cli._options import option
from thalweg.cli._run_options import with_run_options
from thalweg.cli._terminal import ERR, OUT, running, safe
from thalweg.errors import InputError
from thalweg.finetune.options import model_config

if TYPE_CHECKING:
    from thalweg.finetune.internal import Chat

_OPTIONS = ("revision", "load_in_4bit", "dtype", "device", "chat_template", "trust_remote_code")
_HELP = {
    "load_in_4bit": "Load the layers' weights in 4 bits.",
    "dtype": "float32, bfloat16 or float16. [default: the checkpoint's]",
}


@with_run_options(_OPTIONS, _HELP)
def command(
    model: shared.Model,
    *,
    system: Annotated[str | None, option("The system message.", "TEXT")] = None,
    temperature: Annotated[
        float | None,
        option("The sampling temperature; 0 is greedy decoding. [default: the model's]", "X"),
    ] = None,
    max_new_tokens: Annotated[int, option("The most tokens in an answer.", "N")] = 1024,
    history: Annotated[bool, option("Show the model the earlier turns.")] = True,
    **options: Any,
) -> None:
    """Talk to a model in the terminal, through its own chat template.

    Each line is a message, from the keyboard or from a pipe. /clear starts a new chat, and /exit or
    Ctrl-D ends it. On a terminal, Ctrl-C stops an answer.

    \b
    Examples:
      thalweg chat tuned
      thalweg chat tuned --temperature 0 --no-history < questions.txt
    """  # noqa: D301 (click keeps the lines after a backspace character as they are)
    with running(resumes=False):
        if temperature is not None:
            check_number("--temperature", temperature)
        check_integer("--max-new-tokens", max_new_tokens, least=1)
        config, typed = model_config(model, **options), sys.stdin.isatty()
        from thalweg.finetune.internal import Chat

        chat = Chat(config, system=system, temperature=temperature, max_new_tokens=max_new_tokens)
        for line in filter(None, map(str.strip, _typed_lines() if typed else _piped_lines())):
            if line == "/exit":
                break
            if line == "/clear" or not history:
                chat.turns.clear()
            if line != "/clear":
                _answer(chat, line, typed=typed)


def _answer(chat: "Chat", question: str, *, typed: bool) -> None:
    remark = None
    try:
        if not chat.answer(question, lambda text: OUT.print(safe(text), end="")):
            remark = "The answer was cut short, by --max-new-tokens or by the model's own limit."
    except (KeyboardInterrupt, InputError) as error:
        if not typed:
            raise
        remark = str(error) or "Stopped."
    OUT.print("\n" if typed else "")
    if remark:
        ERR.print(safe(remark, "yellow"))


def _typed_lines() -> Iterator[str]:
    with contextlib.suppress(ImportError):
        importlib.import_module("readline")  # It gives input() its line editing.
    ERR.print("/clear starts a new chat, and /exit or Ctrl-D ends it.")
    while True:
        try:
            yield input(">>> ")
        except EOFError:
            ERR.print()
            return


def _piped_lines() -> Iterator[str]:
    try:
        for line in sys.stdin:
            yield line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(f"The input is not valid {sys.stdin.encoding}. Convert it.") from error
