"""The figures of MLES."""

from statistics import median

from . import block, load, span, table

BARE = "bare simulation"


def scoring() -> str:
    """The time to score a program."""
    saved = load("mles", "scoring")
    rows = [
        {"": name, "seconds": row["seconds"], "÷ the bare simulation's": _slower(name)}
        for name, row in saved.named().items()
    ]
    scores = span((row["score"] for row in saved["rows"]), ".6f")
    setting = f"The lander's start program on the paper's 35 seeds. Every way scores {scores}."
    return block(saved.caption(setting, "gymnasium"), table(rows))


def beside_ppo() -> str:
    """``tune`` beside PPO."""
    pole, lander = load("mles", "cartpole"), load("mles", "lander")
    rows = [
        {"": label, "runs": len(saved["rows"][0][key])}
        | {name: row[key] for name, row in saved.named().items()}
        for label, saved, key in (
            ("CartPole-v1: seconds to a return of 500 on 16 seeds", pole, "seconds"),
            ("Its return then, on 100 held-out seeds", pole, "test"),
            ("The bare LunarLander-v3: held-out return after 30 s", lander, "test"),
        )
    ]
    setting = "PPO has the RL Zoo's settings, and both start from nothing. Medians and ranges."
    return block(pole.caption(setting, "stable-baselines3", beside=[lander]), table(rows))


def real_server() -> str:
    """What two small models made of CartPole, through llama.cpp."""
    text, pictured = (load("mles_server", part) for part in ("programs", "pictures"))
    models = text.named() | pictured.named()
    shown = [key for key in text["rows"][0] if key not in ("", "stop_reason", "unbilled")]
    rows = [{"": key} | {name: row[key] for name, row in models.items()} for key in shown]
    setting = (
        "llama.cpp's `llama-server` on loopback, with replies of at most 160 tokens. One search "
        "each on CartPole-v1 with a population of 1, from a program that pushes towards the "
        "pole's lean."
    )
    return block(text.caption(setting, "openai", beside=[pictured]), table(rows))


def result() -> str:
    """The one result on the method's page."""
    return block(
        f"Scoring a program in the sandbox takes {_slower('sandbox'):.1f} times as long as the "
        "simulation alone."
    )


def _slower(name: str) -> float:
    ways = load("mles", "scoring").named()
    return median(ways[name]["seconds"]) / median(ways[BARE]["seconds"])
