"""Every template that TRL ships, and small files in the forms that data sets really have.

In the chats below, a word that starts with Y must be trained and one that starts with N must not.
"""

import re
from pathlib import Path

import pytest
import transformers

from tests import tiny
from tests.finetune.templates import SHIPPED, Masker, chat, shipped, stops_of, tokenizer_of
from thalweg.finetune import preview
from thalweg.finetune._data._marks import BadRowError, SkipRowError

CASES = Path(__file__).parent / "cases"
SCHEMA = {"type": "object", "properties": {"k": {"type": "string", "description": "A key."}}}
TOOLS = [{"name": f"f{n}", "description": "Nd0", "parameters": SCHEMA} for n in (1, 2, 3)]
# These show no tool calls at all, and those show only a chat's first.
NO_CALLS = re.compile(
    r"(cohere2?|deepseek_r1_distill(_v2)?|deepseekv3_v3)$|(gemma3?|idefics.|lfm2(_v3)?|llama3"
    r"|cohere2?|llama3_1_v2|llava_next|mistral(_v.)?|olmo3_think.*|phi.*|qwen2(_5_vl|_base)?"
    r"|smol.*)(_training)?$"
)
ONE_CALL = re.compile(r"deepseekv3$|(deepseek_r1_distill(_v2)?|deepseekv3(_v3)?)_training")


def calls(*numbers, **more):
    made = [{"id": f"call0000{n}", "name": f"f{n}", "arguments": {"k": f"Yv{n}"}} for n in numbers]
    results = [
        {"role": "tool", "content": f"Nt{n}", "tool_call_id": f"call0000{n}"} for n in numbers
    ]
    return [{"role": "assistant", "tool_calls": made, **more}, *results]


def trained_words(mask, messages, **fields):
    runs = mask(messages, **fields)
    stops = tuple(mask.tokenizer.convert_ids_to_tokens(mask.encoder.stop_ids))
    assert all(run.endswith(stops) for run in runs)
    assert not re.search("[\ufdd0-\ufddf]", "".join(mask.texts))
    assert set(re.findall(r"N[ut]\d", str(messages))) <= set(re.findall(r"N\w\d", str(mask.texts)))
    return sorted(re.findall(r"[YN][a-z]\d", "".join(runs)))


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.jinja")))
def test_all_that_should_be_trained_is_and_nothing_else(name):
    mask, plain = shipped(name), chat("Nu1", "Na1", "Nu2", "Ya2", "Nu3", "Ya3")
    plain[1]["weight"] = 0
    assert trained_words(mask, plain) == ["Ya2", "Ya3"]
    if not name.startswith(("idefics", "llava", "smolvlm")):  # These take only lists of parts.
        assert mask.text.startswith(
            mask.tokenizer.apply_chat_template(plain, tokenize=False).rstrip()
        )

    thinking = chat("Nu1", "Ya1", "Nu2", "Ya2 </think> Ya3", "Nu3", "<think>\nYr4\n</think>\n\nYa4")
    thinking[1]["reasoning_content"] = "Yr1"
    assert trained_words(mask, thinking) == ["Ya1", "Ya2", "Ya3", "Ya4", "Yr1", "Yr4"]

    using = [*chat("Nu1"), *calls(1, 2), *calls(3), {"role": "assistant", "content": "Ya1"}]
    if NO_CALLS.match(name) or ONE_CALL.match(name):
        with pytest.raises((BadRowError, SkipRowError), match=r"tool call.*--chat-template"):
            mask(using, tools=TOOLS)
    else:
        assert trained_words(mask, using, tools=TOOLS) == ["Ya1", "Yv1", "Yv2", "Yv3"]
        stops = mask.tokenizer.convert_ids_to_tokens(mask.encoder.stop_ids)
        assert set(stops) == set(stops_of(name))


def test_text_beside_a_call_is_trained_or_counted():
    using = [*chat("Nu1"), *calls(1, content="Ya1", reasoning_content="Yr1")]
    for name in ("qwen3", "gptoss", "gemma4", "glm4moe"):
        assert trained_words(shipped(name), using, tools=TOOLS) == ["Ya1", "Yr1", "Yv1"], name
    assert trained_words(mask := shipped("llama3_1"), using, tools=TOOLS) == ["Yv1"]
    assert "the chat template leaves out text beside a tool call" in mask.remarks


def test_a_system_text_that_only_a_prompt_shows_is_kept():
    last = "{% if loop.last and system %}{{ system[0].content }} {% endif %}"
    template = (
        "{% set system = messages | selectattr('role', '==', 'system') | list %}"
        f"{{% for m in messages %}}{{% if m.role == 'user' %}}[INST] {last}{{{{ m.content }}}}"
        "[/INST]{% elif m.role == 'assistant' %}{{ m.content + eos_token }}{% endif %}{% endfor %}"
    )
    mask = Masker(tiny.tokenizer(template))
    assert mask(chat("Q", "A"), system="S") == ["A<|endoftext|>"]
    assert mask.text == "[INST] S Q[/INST]A<|endoftext|>"


def test_the_forms_of_other_tools_give_the_same_calls():
    mask, use = shipped("qwen2_5"), {"name": "f1", "arguments": {"k": "Yv1"}}
    wanted = mask([*chat("Q"), *calls(1, content="Wait.")]), mask.text
    parts = [
        {"type": "text", "text": "Wait."},
        {"type": "tool_use", "name": "f1", "input": {"k": "Yv1"}},
    ]
    anthropic = chat("Q", parts, [{"type": "tool_result", "content": "Nt1"}])
    swift = [*chat("Q", "Wait."), {"role": "tool_call", "content": str(use)}]
    for messages in (anthropic, [*swift, {"role": "tool_response", "content": "Nt1"}]):
        assert (mask(messages), mask.text) == wanted


@pytest.fixture(scope="module")
def look(tmp_path_factory):
    def look(case, template="qwen2_5", **options):
        folder = tmp_path_factory.getbasetemp() / f"template-{template}"
        if not folder.exists():
            words = tokenizer_of(template)
            stops = words.convert_tokens_to_ids(stops_of(template))
            sizes = {"vocab_size": len(words), "eos_token_id": stops, "num_hidden_layers": 1}
            transformers.LlamaConfig(**sizes, max_position_embeddings=4096).save_pretrained(folder)
            words.save_pretrained(folder)
        (path,) = CASES.glob(f"{case}-*")
        return preview(folder, path, eval_rows=0, **options)

    return look


END = "<|im_end|>"
FINAL = "<|channel|>final<|message|>{}<|return|>"
THOUGHT = "<|channel|>analysis<|message|>{}<|end|><|start|>assistant" + FINAL
TIDE = '<tool_call>\n{"name": "tide", "arguments": {"port": "Brest"}}\n</tool_call><|im_end|>'
HARMONY = ' to=functions.tide<|channel|>commentary json<|message|>{{"port": "{}"}}<|call|>'
GEMMA = '<|tool_call>call:tide{{port:<|"|>{}<|"|>}}<tool_call|><|tool_response>'
GLM = "\n<think></think>\n<tool_call>tide\n<arg_key>port</arg_key>\n<arg_value>Brest</arg_value>\n"


@pytest.mark.parametrize(
    ("case", "template", "trained", "once"),
    [
        ("01a", "gptoss", [THOUGHT.format("Ten over two.", 5)], ()),
        ("01b", "gptoss", [THOUGHT.format("Ten over two.", 5)], ["<|message|>4<|end|>"]),
        ("01c", "gptoss", [THOUGHT.format("Ten over two.", 5), THOUGHT.format("A guess.", 4)], ()),
        (
            "02a",
            "deepseek_r1_distill",
            ["<think>\nFour each, times three.\n</think>\n\nTwelve.<｜end▁of▁sentence｜>"],
            (),
        ),
        (
            "02c",
            "qwen3",
            ["Write </think> after it." + END, "<think>\n\n</think>\n\nWelcome." + END],
            (),
        ),
        ("03a", "qwen2_5", ["4" + END], ["5" + END]),
        ("03d", "qwen3", ["<think>\nFive and six make eleven.\n</think>\n\n11" + END], ()),
        ("05a", "qwen2_5", ["Portugal." + END, "Lisbon." + END], ["west of Spain", "Be short."]),
        ("05c", "qwen2_5", ["Blue." + END], ()),
        ("05d", "qwen2_5", [TIDE, "High." + END], ["Ydesc"]),
        ("05f", "qwen2_5", [TIDE, "No idea." + END], ["Ydesc"]),
        ("05g", "qwen2_5", ["Hello" + END], ["Be short.", "Answer in French."]),
        ("06a", "qwen2_5", ["Cod." + END], ["<|im_start|>user", "<|im_start|>assistant"]),
        (
            "06c",
            "qwen2_5",
            [TIDE.replace('"port": "Brest"', ""), "Two." + END],
            ["<tools>", "<tool_response>"],
        ),
        ("07a", "gptoss", [HARMONY.format("Brest"), HARMONY.format("Cork")], ()),
        (
            "07b",
            "gemma4",
            [
                *(GEMMA.format("Brest"), "Checking.<turn|>", GEMMA.format("Cork")),
                *("High tide, then low tide.<turn|>", "Welcome.<turn|>"),
            ],
            (),
        ),
        ("07c", "glm4moe", [GLM + "</tool_call><|observation|>"], ()),
        ("08b", "gemma4_v10", [GEMMA.format("Brest"), "High.<turn|>"], ["Ydesc"]),
        (
            "08b",
            "gptoss",
            [HARMONY.format("Brest"), FINAL.format("High.")],
            ["Ydesc"],
        ),
        ("08c", "qwen2_5", ["Plum." + END, "Brick." + END], ["Name a fruit."]),
        ("08d", "qwen2_5", ["Plum." + END], ["Name a fruit."]),
        ("08e", "laguna", ["<think>\nTen over two.\n</think>\n5\n</assistant>"], ()),
        (
            "08h",
            "qwen2_5",
            [TIDE, TIDE.replace("tide", "timer").replace('"port": "Brest"', '"minutes": 5')],
            ['"description": "tide"'],
        ),
        ("09a", "qwen2_5", ["Hello" + END] * 2, ["user\nHi<"]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_files_as_data_sets_have_them(look, caplog, case, template, trained, once):
    examples = look(case, template)["examples"]
    assert [run for example in examples for run in example["trained"]] == trained
    assert all(examples[0]["text"].count(text) == 1 for text in once)
    assert "does not use" not in caplog.text and "leaves out" not in caplog.text


def test_a_completion_that_repeats_its_prompt_has_it_once(look):
    (example,) = look("04a", completion_column="chosen")["examples"]
    assert example["trained"] == ["Plum." + END] and example["text"].count("Name a fruit.") == 1


def test_a_bad_answer_is_counted_and_an_image_is_refused(look):
    assert look("05c")["skipped"] == {"label is false": 1}
    with pytest.raises(ValueError, match="line 1: has 'images', and only text is trained"):
        look("05h")


def test_a_template_that_prints_a_calls_id_after_its_result(look):
    (example,) = look("08a", chat_template=CASES / "id-after-result.jinja")["examples"]
    call = '[C]{"name": "tide", "arguments": {"port": "Brest"}}'
    assert [run.strip() for run in example["trained"]] == [call + END, "It is high." + END]
