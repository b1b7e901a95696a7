"""A small language model with much to learn, on which a long run takes a minute.

It is a 3-layer Llama with a tied vocabulary of 1,024 tokens, pretrained for 1,000 AdamW steps on
Tiny Shakespeare and the questions of GSM8K's test set.
"""

import gzip
import json
import lzma
from pathlib import Path

import torch
import transformers
from _measure import data_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

END = "<|endoftext|>"
STEPS, ROWS, LENGTH = 1000, 12, 128


def pretrain(folder: Path) -> Path:
    """Save the model with its tokenizer, unless the folder has it already."""
    if (folder / "config.json").exists():
        return folder
    with lzma.open(data_file("gsm8k/test.jsonl.xz"), "rt", encoding="utf-8") as file:
        texts = [json.loads(line)["question"] for line in file]
    texts.append(gzip.decompress(data_file("tinyshakespeare/input.txt.gz").read_bytes()).decode())
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder, alphabet = decoders.ByteLevel(), pre_tokenizers.ByteLevel.alphabet()
    options = {"initial_alphabet": alphabet, "special_tokens": [END], "show_progress": False}
    core.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=1024, **options))
    tokens = torch.tensor(core.encode(END.join(texts)).ids).unfold(0, LENGTH, 1)

    torch.manual_seed(0)
    sizes = {"hidden_size": 112, "intermediate_size": 320, "num_hidden_layers": 3}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 1024}
    config = transformers.LlamaConfig(
        **sizes, tie_word_embeddings=True, bos_token_id=0, eos_token_id=0
    )
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.95), fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, 30, STEPS)
    for _ in range(STEPS):
        ids = tokens[torch.randint(len(tokens), (ROWS,))]
        model(ids, labels=ids).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=END)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder
