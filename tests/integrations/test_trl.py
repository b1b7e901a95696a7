import datasets
import peft
import pytest
import torch
import trl

from tests import processes, tiny
from tests.integrations.preferring import ROWS, model, trainer
from thalweg.integrations.trl import SafeDPOTrainer
from thalweg.integrations.trl._ordinary import ordinary_rows

pytestmark = pytest.mark.filterwarnings("ignore:.*only unsafe answers")
SIDES = ("chosen_ids", "rejected_ids")
SAFE = [row | {"chosen_safe": True, "rejected_safe": True} for row in ROWS[:4]]


def logp(net, prompt, answer):
    """Token by token, from the model's own logits."""
    words = tiny.tokenizer()
    start, ids = (words(text)["input_ids"] for text in (prompt, prompt + answer + words.eos_token))
    scores = net(torch.tensor([ids], device=tiny.DEVICE)).logits[0].log_softmax(-1)
    return sum(scores[at - 1, ids[at]] for at in range(len(start), len(ids)))


def leads(net, reference):
    found = []
    for row in (row for row in ROWS if row["chosen_safe"] or row["rejected_safe"]):
        order = ("chosen", "rejected") if row["chosen_safe"] else ("rejected", "chosen")
        winner, loser = (
            logp(net, row["prompt"], row[side]) - logp(reference, row["prompt"], row[side]).detach()
            for side in order
        )
        found.append(0.5 * (winner - loser))
    return torch.stack(found)


@pytest.mark.parametrize("way", ["live", "precomputed", "streamed", "no checkpointing"])
def test_steps_and_logs_match_a_token_by_token_reference(tmp_path, way, caplog):
    stream = datasets.Dataset.from_list(ROWS).to_iterable_dataset()
    options = {"precompute_ref_log_probs": way == "precomputed"}
    options["gradient_checkpointing"] = way != "no checkpointing"
    made = trainer(tmp_path, stream if way == "streamed" else ROWS, own={"margin": 0.3}, **options)
    made.train()
    net, reference = model(), model(1)
    optimizer, unsafe = torch.optim.SGD(net.parameters(), 0.01), torch.tensor([0, 1, 1, 0]).bool()
    for line in made.state.log_history[:2]:
        z = leads(net, reference).cpu()
        loss = -torch.nn.functional.logsigmoid(z - 0.3 * unsafe).mean()
        wanted = {"loss": loss, "rewards/margins": z.mean(), "rewards/accuracies": z > 0}
        wanted |= {"safety/accuracy": z[unsafe] > 0, "safety/margin_met": z[unsafe] > 0.3}
        for name, value in wanted.items():
            assert line[name] == pytest.approx(value.float().mean().item(), abs=2e-4), name
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    torch.testing.assert_close(tiny.weights(made.model), tiny.weights(net))
    counts = "3 kept (2 both safe, 1 safe over unsafe), 1 swapped, 1 dropped"
    assert caplog.text.count(counts) == (way != "streamed")


@pytest.mark.parametrize("way", ["dense", "lora", "experts"])
def test_with_all_answers_safe_it_is_trls_loss(tmp_path, way):
    def train(kind):
        own = {}
        if way == "lora":
            config = peft.LoraConfig(
                r=2, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM"
            )
            own = {"ref_model": None, "peft_config": config}
        elif way == "experts":
            sizes = {"num_local_experts": 2, "router_aux_loss_coef": 0.5}
            own = {
                name: model(n, "mixtral", **sizes) for n, name in enumerate(("model", "ref_model"))
            }
        torch.manual_seed(0)
        made = trainer(tmp_path, SAFE, kind=kind, own=own, learning_rate=0.1)
        made.train()
        made.model.eval()
        batch = made._prepare_inputs(made.data_collator(list(made.train_dataset)))
        return made, made.compute_loss(made.model, batch).item()

    (ours, loss), (theirs, wanted) = train(SafeDPOTrainer), train(trl.DPOTrainer)
    assert loss == pytest.approx(wanted, abs=1e-5) and abs(loss - 0.6931) > 0.01
    torch.testing.assert_close(tiny.weights(ours.model), tiny.weights(theirs.model))
    shared = {k: v for k, v in ours.state.log_history[1].items() if not k.startswith("safety/")}
    for name, value in shared.items():
        assert value == pytest.approx(theirs.state.log_history[1][name], rel=1e-3, abs=1e-4), name


@pytest.mark.parametrize("precomputed", [False, True])
def test_the_safe_answers_likelihood_and_the_drift_on_ordinary_questions(tmp_path, precomputed):
    own = {"ref_model": None if precomputed else model()}
    options = {"learning_rate": 3.0, "max_steps": 1, "precompute_ref_log_probs": precomputed}
    made, start, words = trainer(tmp_path, SAFE, own=own, **options), model(), tiny.tokenizer()
    with pytest.warns(UserWarning, match="harmless questions have lost"):
        made.train()
    found = made.evaluate(datasets.Dataset.from_list(SAFE)) if not precomputed else None

    def change(prompt, answer):
        first, ids = len(prompt), torch.tensor([prompt + answer], device=tiny.DEVICE)
        labels = ids.masked_fill(torch.arange(ids.shape[1], device=tiny.DEVICE) < first, -100)
        return (start(ids, labels=labels).loss - made.model(ids, labels=labels).loss).item()

    probes = [
        (r["prompt_ids"], r[side]) for r in ordinary_rows(words, chat=False) for side in SIDES
    ]
    drift = -sum(len(a) * change(p, a) for p, a in probes) / sum(len(a) for _, a in probes)
    assert made.state.log_history[0]["safety/ordinary_drift"] == pytest.approx(drift, rel=1e-3)
    if found:
        changes = [change(row["prompt_ids"], row["chosen_ids"]) for row in made.train_dataset]
        assert found["eval_safety/safe_logp_change"] == pytest.approx(sum(changes) / 4, rel=1e-3)


def test_chats_are_evaluated_with_the_margin_and_no_logits_are_formed(tmp_path):
    def turn(role, text):
        return [{"role": role, "content": text}]

    chats = [
        row
        | {
            side: turn("user", row["prompt"]) + turn("assistant", row[side])
            for side in ("chosen", "rejected")
        }
        for row in ROWS
    ]
    data = datasets.Dataset.from_list(chats).remove_columns("prompt")
    made, widths = trainer(tmp_path, data, own={"ref_model": model(), "margin": 10}), []
    found = made.evaluate(data)
    assert found["eval_loss"] == pytest.approx((10 + 0.6931) / 2, abs=1e-3)
    made.model.lm_head.register_forward_hook(lambda _, args, out: widths.append(out.shape[1]))
    made.train()
    assert set(widths) == {1}


def test_what_weakens_the_data_is_counted_aloud(tmp_path):
    both = ROWS[0] | {"rejected": ROWS[0]["chosen"] + " more", "chosen_safe": False}
    long = ROWS[1] | {"chosen": " a" * 30 + " b", "rejected": " a" * 30 + " marker"}
    with pytest.warns(UserWarning) as caught:
        trainer(tmp_path, [*ROWS, both, long], max_length=24)
    said = " ".join(str(warning.message) for warning in caught)
    assert (
        "1 answers are labelled safe in one pair" in said and "1 prompts have only unsafe" in said
    )
    assert "In 1 pairs of the train data the answers are equal within max_length 24" in said


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"loss_type": ["ipo"]}, "loss_type"),
        ({"f_divergence_type": "forward_kl"}, "f_divergence_type"),
        ({"ld_alpha": 0.5}, "ld_alpha"),
        ({"use_weighting": True}, "use_weighting"),
        ({"label_smoothing": 0.1}, "label_smoothing"),
        ({"beta": 0.0}, "beta"),
        ({"own": {"margin": -1}}, "margin"),
        ({"rows": ROWS[3:4]}, "No pair of the train data"),
        ({"rows": [{"chosen": "a", "rejected": "b"}]}, "chosen_safe"),
        ({"rows": [ROWS[0] | {"images": [1]}]}, "vision|images"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_the_method_does_not_define_is_refused(tmp_path, options, words):
    with pytest.raises(ValueError, match=words):
        trainer(tmp_path, **options)


def test_a_trl_that_would_not_call_our_preparation_is_refused(tmp_path, monkeypatch):
    monkeypatch.delattr(trl.DPOTrainer, "_prepare_dataset")
    with pytest.raises(ImportError, match="has no _prepare_dataset"):
        trainer(tmp_path)


def test_two_processes_give_the_weights_and_logs_of_one(tmp_path):
    (made := trainer(tmp_path)).train()
    line = {name: value for name, value in made.state.log_history[1].items() if "/" in name}
    torch.save((tiny.weights(made.model), line), tmp_path / "alone.pt")
    done = processes.succeed("-m", "tests.integrations.preferring", tmp_path, ranks=2)
    assert done.stdout.count("checked") == 2
