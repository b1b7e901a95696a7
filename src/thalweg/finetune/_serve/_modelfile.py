"""Ollama's Modelfile, with the chat template put into Go's template language.

The template is inferred by rendering a few chats, and is written only if it reproduces them.
"""

import json
import re
from typing import Any

from thalweg.finetune._notices import Notify

_SYSTEM, _ASK, _ANSWER, _ASK_AGAIN = (f"Zq{x}7" for x in "abcd")


def modelfile(gguf_name: str, tokenizer: Any, stops: list[int], notify: Notify) -> str:
    """Return the Modelfile for a GGUF file in the same folder."""
    path = f"./{gguf_name}"
    lines = [f"FROM {_quoted(path) if re.search(r'[^A-Za-z0-9./_-]', path) else path}"]
    if tokenizer.chat_template:
        if template := _go_template(tokenizer):
            lines.append(f'TEMPLATE """{template}"""')
        else:
            notify(
                "The Modelfile has no TEMPLATE, since the chat template does more than put text "
                "around each turn. Ollama will choose one; llama.cpp uses the model's own."
            )
    lines += [f"PARAMETER stop {_quoted(stop)}" for stop in tokenizer.convert_ids_to_tokens(stops)]
    return "\n".join(lines) + "\n"


def adds_start_token(tokenizer: Any) -> bool:
    """Whether a server should put the start token in front: text gets one, and so does a chat."""
    if tokenizer.bos_token is None or tokenizer("a")["input_ids"][:1] != [tokenizer.bos_token_id]:
        return False
    chat = _render(tokenizer, [_ASK]) if tokenizer.chat_template else ""
    return not chat or chat.startswith(tokenizer.bos_token)


def _render(tokenizer: Any, turns: list[str], *, system: bool = False) -> str:
    messages = [{"role": "system", "content": _SYSTEM}] if system else []
    messages += [{"role": ("user", "assistant")[n % 2], "content": t} for n, t in enumerate(turns)]
    try:
        return tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    except Exception:  # A template is a program, and may raise anything.
        return ""


def _go_template(tokenizer: Any) -> str | None:
    words = "|".join((_SYSTEM, _ASK, _ANSWER, _ASK_AGAIN))
    parts = re.split(words, _render(tokenizer, [_ASK, _ANSWER, _ASK_AGAIN]))
    if len(parts) != 4:
        return None
    head, asked, answered, prompt = parts
    for rounds in (0, 2):
        ours = head + (_ASK + asked + _ANSWER + answered) * rounds + _ASK + prompt
        if ours != _render(tokenizer, [_ASK, _ANSWER] * rounds + [_ASK]):
            return None
    # Ollama adds the start token itself.
    start = tokenizer.bos_token if adds_start_token(tokenizer) else ""
    opening = _literal(head.removeprefix(start))
    with_system = _render(tokenizer, [_ASK, _ANSWER, _ASK_AGAIN], system=True)
    before, *between = re.split(words, with_system)
    if between[1:] == parts[1:]:
        given = _literal(before.removeprefix(start)) + "{{ .System }}" + _literal(between[0])
        opening = "{{ if .System }}" + given + "{{ else }}" + opening + "{{ end }}"
    elif with_system:
        return None
    last = "eq (len (slice $.Messages $i)) 1"
    user = f"{{{{ if {last} }}}}{_literal(prompt)}{{{{ else }}}}{_literal(asked)}{{{{ end }}}}"
    user = _literal(asked) if prompt == asked else user
    assistant = f"{{{{ if not ({last}) }}}}{_literal(answered)}{{{{ end }}}}"
    return (
        opening + "{{ range $i, $_ := .Messages }}"
        '{{ if eq .Role "user" }}{{ .Content }}' + user
        + '{{ else if eq .Role "assistant" }}{{ .Content }}' + assistant + "{{ end }}{{ end }}"
    )  # fmt: skip


def _literal(text: str) -> str:
    """Return an action that prints this text, whatever braces and quotes it has."""
    return f"{{{{ {_quoted(text)} }}}}" if text else ""


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)
