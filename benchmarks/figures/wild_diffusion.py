"""The figures of WILD-Diffusion."""

from statistics import mean

from . import block, claims, load, paper, pick, span, table

NAME, SCRIPT = "wild-diffusion", "wild_diffusion"


def speed() -> str:
    """A whole run's time."""
    rows = (saved := load(SCRIPT, "time"))["rows"]
    setting = (
        f"A `UNet2DModel` of two levels on {rows[0]['images']} digits for {rows[0]['epochs']} "
        "epochs, on one thread, with the default warm-up, interval and steps."
    )
    return block(saved.caption(setting, "diffusers"), table(pick(rows, "training", "seconds")))


def digits() -> str:
    """The claims, and each arm's scores by seed."""
    forms = {"distance": ".1f", "copies": ".2f", "loss": ".2f"}
    titles = {"distance": "Frechet distance", "copies": "copy rate", "loss": "held-out loss"}
    rows = [
        {"training": name}
        | {titles[k]: ", ".join(format(v, forms[k]) for v in arm.get(k, ())) for k in forms}
        for name, arm in paper(NAME)["figures"]["arms"].items()
    ]
    return block(claims(NAME), table(rows))


def conditional() -> str:
    """The default beside the paper's step, from scratch and from a pretrained model."""
    saved = load(SCRIPT, "conditional")
    setting = (
        "A class-conditional MLP under DDPM's loss, on 50 of scikit-learn's digits; medians and "
        "ranges of two seeds. The pretrained one first learns 5,000 MNIST digits at 8 × 8. The "
        "Frechet distance is to the other digits, on a small classifier's features."
    )
    return block(saved.caption(setting, "diffusers"), table(saved["rows"]))


def fashion() -> str:
    """What a UNet copies of 200 garments."""
    setting = (
        "A `UNet2DModel` of three levels on 200 Fashion-MNIST images at 16 × 16, with "
        "`radius=0.2`, one seed and 500 samples. The Frechet distance is to 5,000 other images, on "
        "a small classifier's features. The distance to the nearest training image is a median RMS."
    )
    saved = load(SCRIPT, "copies")
    names = {"nearest": "to the nearest", "loss": "held-out loss"}
    rows = [
        {names.get(key, key): value for key, value in row.items() if key != "shift"}
        for row in saved["rows"]
    ]
    return block(saved.caption(setting, "diffusers"), table(rows))


def result() -> str:
    """The one result on the method's page."""
    rows = load(SCRIPT, "conditional")["rows"]
    rates = {(row["start"], row["training"]): mean(row["copy rate"]) for row in rows}
    fewer = span(
        (rate / rates[start, "WILD"] for (start, arm), rate in rates.items() if arm == "plain"),
        ".1f",
    )
    return block(
        "Trained on 50 small digits, from scratch or from a pretrained model, an MLP makes "
        f"{fewer} times fewer copies than under plain training."
    )
