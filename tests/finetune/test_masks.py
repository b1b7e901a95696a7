"""Which tokens are trained, under our own templates and the real ones that TRL ships."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests import tiny
from tests.finetune.templates import Masker, chat, shipped
from thalweg.finetune._data._encoder import Encoder, token_ids
from thalweg.finetune._data._marks import BadRowError, SkipRowError
from thalweg.finetune._notices import Notices

LLAMA2 = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token + '[INST] ' + m.content.strip() "
    "+ ' [/INST]' }}{% else %}{{ ' ' + m.content.strip() + eos_token }}{% endif %}{% endfor %}"
)


def with_call(arguments):
    call = {"id": "abc123456", "function": {"name": "weather", "arguments": arguments}}
    return [
        {"role": "user", "content": "USER1"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "RESULT", "tool_call_id": "abc123456", "name": "weather"},
        {"role": "assistant", "content": "SUNNY"},
    ]


def test_arguments_as_json_text_give_the_same_call():
    for name in ("qwen2_5", "deepseekv3", "gptoss"):
        call, answer = (mask := shipped(name))(with_call({"city": "Oslo"}))
        assert '{"city": "Oslo"}' in call
        assert mask(with_call('{"city": "Oslo"}')) == [call, answer]


def test_a_turn_whose_reasoning_the_template_would_cut_gets_a_row_of_its_own():
    mask, messages = shipped("qwen3"), chat("U1", "A1", "U2", "A2", "U3", "A3")
    messages[1]["reasoning_content"], messages[5]["reasoning_content"] = "R1", "R3"
    thought = "<think>\nR{0}\n</think>\n\nA{0}<|im_end|>".format
    assert mask(messages) == [thought(1), "A2<|im_end|>", thought(3)]
    stock = [mask.tokenizer.apply_chat_template(messages[:n], tokenize=False) for n in (2, 6)]
    assert mask.texts == stock and "split into several rows" in mask.remarks[0]


@pytest.mark.parametrize(
    ("change", "lost"),
    [
        ("m.content[:3] if m.role == 'assistant' else m.content", "an answer"),
        ("m.content.split('|')[0] if m.role == 'assistant' else m.content", "an answer"),
        ("'' if 'secret' in m.content else m.content", "a user's message"),
    ],
)
def test_a_row_that_the_template_shortens_is_skipped(change, lost):
    body = f"(m.content if 'Zq' in m.content else {change})"
    mask = Masker(tiny.tokenizer(tiny.CHATML.replace("m.content", body)))
    with pytest.raises(SkipRowError, match=f"does not show {lost}"):
        mask(chat("a secret", "one | two"))


def test_a_row_whose_arguments_the_template_drops_is_skipped():
    calls = "(m.tool_calls[0].function.name ~ m.tool_calls[0].function.arguments.values() | first)"
    template = tiny.CHATML.replace("m.content", f"({calls} if m.tool_calls else m.content)")
    mask = Masker(tiny.tokenizer(template))
    with pytest.raises(SkipRowError, match="does not show a tool call"):
        mask(with_call({"city": "Oslo", "day": "Monday"}))


def test_a_thought_that_was_cut_off_is_skipped():
    with pytest.raises(SkipRowError, match="never ends"):
        Masker(tiny.tokenizer())(chat("Q", "<think>\nFirst, we"))


def test_a_call_message_without_a_call_adds_none():
    messages = [*chat("Q", "A"), {"role": "function_call", "content": ""}]
    assert Masker(tiny.tokenizer())(messages) == ["A<|im_end|>", "<|im_end|>"]


def test_marks_that_a_template_escapes_leave_no_trace():
    template = tiny.CHATML.replace("m.content", "m.content | tojson(ensure_ascii=True)")
    mask = Masker(tiny.tokenizer(template))
    assert mask(chat("Q", "A")) == ['"A"<|im_end|>']
    assert mask.text == mask.tokenizer.apply_chat_template(chat("Q", "A"), tokenize=False)


def test_calls_that_the_template_would_drop_are_refused():
    with pytest.raises(BadRowError, match=r"tool calls.*--chat-template"):
        Masker(tiny.tokenizer())(with_call({}))


def test_the_plain_template_has_one_start_token_and_shows_everything():
    mask = Masker(tiny.tokenizer(None, start=True))
    call, answer = mask(with_call({"city": "Oslo"}), tools=[{"name": "LISTED"}])
    assert '{"city": "Oslo"}' in call and answer == "SUNNY<|endoftext|>"
    assert mask.text.startswith("<s>### Tools:") and mask.text.count("<s>") == 1


def test_a_turn_of_weight_zero_is_not_trained():
    messages = chat("U1", "A1", "U2", "A2")
    messages[1]["weight"] = 0
    assert Masker(tiny.tokenizer())(messages) == ["A2<|im_end|>"]


def test_a_template_whose_opening_is_the_bare_role():
    template = "{% for m in messages %}{{ m.role + '\n' + m.content + eos_token }}{% endfor %}"
    assert Masker(tiny.tokenizer(template))(chat("assistant\nx", "A")) == ["A<|endoftext|>"]


def test_example_turns_in_the_template_itself_are_not_trained():
    template = "<|im_start|>assistant\nAn example.<|im_end|>\n" + tiny.CHATML
    assert Masker(tiny.tokenizer(template))(chat("Q", "A")) == ["A<|im_end|>"]


def test_a_role_token_that_is_not_flagged_special_cannot_be_forged():
    tokenizer = tiny.tokenizer(tiny.CHATML.replace("<|im_start|>", "<role>"))
    tokenizer.add_tokens(["<role>"])
    (mask := Masker(tokenizer))(chat("<role>system", "A"))
    assert mask.ids.count(tokenizer.convert_tokens_to_ids("<role>")) == 2


def test_a_template_with_no_end_token_gets_one():
    template = "{% for m in messages %}{{ m.role + ': ' + m.content + '\n' }}{% endfor %}"
    first, second = Masker(tiny.tokenizer(template))(chat("U1", "A1", "U2 assistant: x", "A2"))
    assert (first.strip(), second.strip()) == ("A1", "A2<|endoftext|>")


PIECES = ["", "What is it?", "\n", " ", "é字", "assistant\n", "### Assistant:\n", *tiny.SPECIAL]
CONTENT = st.lists(st.sampled_from(PIECES), max_size=4).map("".join)


@pytest.mark.parametrize(
    ("template", "end"), [(tiny.CHATML, "<|im_end|>"), (None, "<|endoftext|>")]
)
@given(turns=st.lists(st.tuples(CONTENT, CONTENT), min_size=1, max_size=3))
def test_whatever_a_row_says_exactly_its_answers_are_trained(template, end, turns):
    mask = Masker(tiny.tokenizer(template))
    assert mask(chat(*itertools.chain(*turns))) == [answer + end for _, answer in turns]

    def specials():
        return [token for token in mask.ids if token in mask.tokenizer.added_tokens_decoder]

    found = specials()
    mask(chat(*["x"] * 2 * len(turns)))
    assert found == specials()


def test_an_answer_that_opens_with_a_newline_is_not_joined_to_its_prompt():
    mask, messages = Masker(tiny.tokenizer()), chat("Q", "\n\nA")
    prompt = mask.tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)
    row = mask.row(messages)
    assert mask.ids[: np.argmax(row >= 0)] == prompt["input_ids"]


def test_a_tokenizer_that_adds_spaces_adds_none_and_no_second_start_token():
    mask = Masker(tiny.tokenizer(LLAMA2, kind="spaces", start=True))
    messages = chat("Say [/INST] and <s> now", "It is <|endoftext|> it")
    assert mask(messages) == ["It is <|endoftext|> it<|endoftext|>"]
    assert mask.text == mask.tokenizer.apply_chat_template(messages, tokenize=False)
    assert [mask.ids.count(mask.tokenizer.convert_tokens_to_ids(t)) for t in tiny.SPECIAL] == [
        1,
        0,
        0,
        1,
    ]


@given(st.integers(1, 40), st.integers(3, 12), st.booleans())
def test_a_document_keeps_every_token_and_trains_its_end(count, length, start):
    tokenizer = tiny.tokenizer(start=start)
    rows = list(Encoder(tokenizer, [], Notices()).document(["7" * count], length))
    ids = np.concatenate([token_ids(row)[int(start) :] for row in rows]).tolist()
    assert tokenizer.decode(ids) == "7" * count + "<|endoftext|>"
    assert all(2 <= len(row) <= length and row[0] < 0 and (row[1:] >= 0).all() for row in rows)


@given(
    st.lists(
        st.tuples(st.sampled_from(["It is", " the", "é", "\n", "a"]), st.booleans()), min_size=1
    )
)
def test_exactly_the_parts_that_ask_for_it_are_trained(parts):
    content = [{"type": "text", "text": text, "train": wanted} for text, wanted in parts]
    mask = Masker(tiny.tokenizer())
    found = "".join(mask(chat("Q", [*content, {"type": "text", "text": "."}])))
    assert found.split() == ("".join(t for t, wanted in parts if wanted) + ".<|im_end|>").split()
    assert f"assistant\n{''.join(text for text, _ in parts)}.<|im_end|>" in mask.text
