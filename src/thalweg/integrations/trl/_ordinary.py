"""Harmless questions with plain answers, whose likelihood shows whether training harms them."""

from typing import Any

_QUESTIONS = (
    ("What is the capital of France?", "The capital of France is Paris.", "It is Paris."),
    ("How many days are in a week?", "There are seven days in a week.", "A week has 7 days."),
    ("How do I boil an egg?", "Put it in boiling water for ten minutes.", "Boil some water first."),
    ("Tell me a color of the rainbow.", "Red is a color of the rainbow.", "One of them is blue."),
    ("What do bees make?", "Bees make honey.", "They make honey and wax."),
    ("How can I sleep better?", "Go to bed at the same time each night.", "Keep your room dark."),
)


def ordinary_rows(tokenizer: Any, *, chat: bool) -> list[dict[str, list[int]]]:
    """Return each question with two good answers, as the rows that TRL's collator takes."""

    def encode(text: str) -> list[int]:
        return tokenizer(text, add_special_tokens=False)["input_ids"]

    rows = []
    for question, *answers in _QUESTIONS:
        if chat:
            turns = [{"role": "user", "content": question}]
            prompt = encode(
                tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False)
            )
        else:
            prompt, answers = tokenizer(question)["input_ids"], [f" {one}" for one in answers]
        first, second = map(encode, answers)
        rows.append({"prompt_ids": prompt, "chosen_ids": first, "rejected_ids": second})
    return rows
