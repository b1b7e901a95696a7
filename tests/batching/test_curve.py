import gzip
import json
import warnings

import pytest
from hypothesis import given
from hypothesis import strategies as st

from thalweg.batching import Curve, Plan
from thalweg.batching._pilots import read_pilots

pytestmark = pytest.mark.filterwarnings("error")

PLAN = Plan([4] * 30)
WANDB = (
    '"Step","a - train/global_step","a - eval/loss","a - eval/loss__MIN","a - eval/loss__MAX",'
    '"my b - train/global_step","my b - eval/loss","my b - eval/loss__MIN"\n'
    '"0","10","3.5","0","9","","",""\n"1","10","","","","5","1.5","0"\n"2","20","2.25","0","9",,,\n'
)
ROWS = [
    {"step": 10, "loss": 3.5, "lr": 0.5},
    {"step": 15, "loss": None},
    {"step": 20, "loss": 2.25},
]
FILES = {
    "wandb.csv": (WANDB, {"column": "A"}),
    "column.csv": ("\ufeff" + WANDB, {"column": "a - eval/loss"}),
    "axis.csv": ("Step,trainer/global_step,r - _step,r - nll\n0,10,0,3.5\n1,20,1,2.25\n", {}),
    "board.csv": ("Wall time,Step,Value\n1.7e9,10,3.5\n1.8e9,20,2.25", {}),
    "restart.csv": ("step,loss\n10,9\n20,9\n\n10,3.5\n20,2.25\n20,NA\n", {}),
    "german.txt": (" STEP ;Loss\r\n10;3,5\r\n20;2,25\r\n", {}),
    "long.csv": ("run,step,loss\n007,10,3.5\n7,10,9\n007,20,2.25\n", {"column": "007"}),
    "own.tsv": ("it\tstep\tloss\n10\t99\t3.5\n20\t99\t2.25\n", {"step_column": "It"}),
    "mlflow.csv": (
        "key,value,step,timestamp\nloss,3.5,10,17\nlr,0.1,10,17\nloss,2.25,20,18\nlr,0.1,20,18\n",
        {},
    ),
    "runs.csv": (
        "run_id,key,value,step\na,loss,3.5,10\nb,loss,9,10\na,loss,2.25,20\n",
        {"column": "a"},
    ),
    "closed.csv": ("step,train/loss,train/train_loss\n10,3.5,\n20,2.25,\n20,,3\n", {}),
    "pasted.csv": ("\nGlobal Step,NLL,Learning Rate\n10,3.5,1\n20,2.25,1\n```\n", {}),
    "savetxt.txt": ("# step loss\n10 3.5\n20 2.25\n", {}),
    "metrics.jsonl": ("\n".join(map(json.dumps, ROWS)), {}),
    "trainer_state.json": (json.dumps({"log_history": ROWS}, indent=1), {}),
}


def read(path, text, **options):
    path.write_bytes(text if isinstance(text, bytes) else text.encode())
    curve = Curve.from_csv(path, PLAN, **options)
    return curve.steps.tolist(), curve.losses.tolist()


@pytest.mark.parametrize("name", FILES)
def test_every_export_gives_the_same_curve(tmp_path, name):
    text, options = FILES[name]
    assert read(tmp_path / name, text, **options) == ([10, 20], [3.5, 2.25])
    packed = gzip.compress(text.encode("utf-16"))
    assert read(tmp_path / f"{name}.gz", packed, **options) == ([10, 20], [3.5, 2.25])


def test_each_run_has_its_own_steps(tmp_path):
    assert read(tmp_path / "a.csv", WANDB, column="my b") == ([5], [1.5])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Step,a - loss,a - loss__MIN\n1,2,2\n", "counts calls to log"),
        ("step,loss\n1,2\n2,NaN\n3,inf\n", "left out 2 losses .* line 3"),
    ],
)
def test_a_guess_is_warned_of(tmp_path, text, words):
    with pytest.warns(UserWarning, match=words):
        assert read(tmp_path / "a.csv", text) == ([1], [2])


@pytest.mark.parametrize(
    ("text", "options", "words"),
    [
        (WANDB, {}, "several losses: 'a - eval/loss', 'my b - eval/loss'. Choose"),
        (WANDB, {"column": "eval/loss"}, "several losses"),
        (WANDB, {"column": "c"}, "no column 'c'"),
        ("run,step,loss\na,1,2\nb,1,3\n", {}, "several losses"),
        ("step,loss\n4096,2\n", {}, "beyond the plan's 30.*tokens"),
        ("step,loss\n1,2\n1.5,2\n", {}, "line 3: 'step' must be a whole"),
        ("step,loss\n,2\n", {}, "line 2: 'step'"),
        ("step,loss\n1,two\n", {}, "line 2: in 'loss', 'two'"),
        ("step;loss\n1;2,125\n", {}, "--decimal"),
        ("step,loss\n1,\n", {}, "no finite loss"),
        ("key,value,step\nlr,0.1,1\n", {}, "no column of losses"),
        ("step,lr\n1,2\n", {}, "no column of losses"),
        ("epoch,loss\n1,2\n", {}, "--step-column"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_log_is_refused_by_name(tmp_path, text, options, words):
    with pytest.raises(ValueError, match=f"a.csv.*{words}"):
        read(tmp_path / "a.csv", text, **options)


@given(data=st.data(), name=st.sampled_from(list(FILES)))
def test_a_damaged_log_is_read_or_refused_by_name(tmp_path, data, name):
    text, options = FILES[name]
    at = data.draw(st.integers(0, len(text)))
    damage = data.draw(st.text('0e-.,;"\n[{ a', max_size=3))
    try:
        with warnings.catch_warnings(action="ignore"):
            steps, _ = read(tmp_path / name, text[:at] + damage + text[at + 2 :], **options)
        assert steps == sorted(set(steps))
    except ValueError as error:
        assert name in str(error)


def test_pilots_take_their_plans_from_their_logs_against_one_peak(tmp_path):
    (a := tmp_path / "a.csv").write_text("step,loss,lr,batch_size\n1,3,0.1,4\n2,2,0.2,8\n3,1,0.1,8")
    (b := tmp_path / "b.csv").write_text("step,loss,learning_rate\n1,3,0.4\n3,2,0.2\n")
    found = read_pilots([str(a), str(b)], ["auto", "4, 16@2"], [])
    first, second = (curve.plan for curve in found.curves.values())
    assert found.peak_lr == 0.4 and first == Plan([4, 8, 8], [0.25, 0.5, 0.25])
    assert second.stages == [(0, 4), (8, 16)]
    assert second.lr_factors.tolist() == pytest.approx([1, 0.75, 0.5])
    cases = {"--pilot-batch: a size": [], "below the last": ["4,8@3"], "3 pilots": ["4"] * 3}
    for words, batches in cases.items():
        with pytest.raises(ValueError, match=words):
            read_pilots([str(a), str(b)], batches, [])
