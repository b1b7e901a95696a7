"""With the real models and schedulers of diffusers."""

import diffusers
import pytest
import torch
from torch.utils.data import DataLoader

from tests import tiny
from tests.diffusion.reference import climbed, images, unet
from thalweg.diffusion import WildDataset, denoising_loss, worst_case

X = images(3, (1, 4, 4), torch.float32).to(tiny.DEVICE)


def written_out(model, scheduler, prediction):
    def loss_fn(x):
        t = torch.randint(len(scheduler.betas), (len(x),), device=x.device)
        noise, kept = torch.randn_like(x), (1 - scheduler.betas.to(x)).cumprod(0)[t]
        a, b = kept.sqrt().view(-1, 1, 1, 1), (1 - kept).sqrt().view(-1, 1, 1, 1)
        target = {"epsilon": noise, "sample": x, "v_prediction": a * noise - b * x}[prediction]
        return (model(a * x + b * noise, t).sample - target).square().sum((1, 2, 3))

    return loss_fn


@pytest.mark.parametrize(
    ("name", "prediction"),
    [("DDPM", "epsilon"), ("DDPM", "v_prediction"), ("DDIM", "sample"), ("PNDM", "epsilon")],
)
def test_the_loss_and_its_twins_match_the_formula(name, prediction):
    scheduler = getattr(diffusers, f"{name}Scheduler")(200, prediction_type=prediction)
    scheduler.set_timesteps(10)
    model = unet()
    ours, theirs = denoising_loss(model, scheduler), written_out(model, scheduler, prediction)
    torch.testing.assert_close(*[(torch.manual_seed(1), loss(X))[1] for loss in (ours, theirs)])
    twins = worst_case(ours, X, steps=2, radius=0.2, clamp=(-1, 1))
    torch.testing.assert_close(twins, climbed(theirs, X, steps=2, radius=0.2), atol=1e-4, rtol=0)


def test_a_conditional_unet_with_checkpointing_trains_on_dicts_and_finds_its_twins_harder():
    model, scheduler = unet(num_class_embeds=3), diffusers.DDPMScheduler()
    model.enable_gradient_checkpointing()
    rows = [{"image": x, "label": label} for label, x in enumerate(X)]
    labels = lambda batch: {"class_labels": batch["label"].to(tiny.DEVICE)}  # noqa: E731
    loss_fn = denoising_loss(model, scheduler, key="image", condition=labels)
    data = WildDataset(rows, loss_fn, model=model, key="image", epochs=2, radius=0.2)
    for epoch in range(2):
        data.set_epoch(epoch)
        (batch,) = DataLoader(data, 3)
        loss_fn(batch).mean().backward()
    assert model.class_embedding.weight.grad.any() and 0.1 < data.shift <= 0.2
    harder = batch | {"image": worst_case(loss_fn, batch, key="image", radius=0.05, seed=3)}
    before, after = [(torch.manual_seed(3), loss_fn(one))[1] for one in (batch, harder)]
    assert (after > before).all()


def test_a_bfloat16_model_takes_float32_data_and_the_least_noise_survives():
    seen, model = [], unet().bfloat16()
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    loss_fn = denoising_loss(model, diffusers.DDPMScheduler(1))
    assert worst_case(loss_fn, X, steps=1, radius=0.1).dtype == torch.float32
    assert loss_fn(0 * X.bfloat16()).dtype == torch.float32 and seen[-1].all()


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("FlowMatchEulerDiscrete", {}, "Flow matching and EDM need a hand-written loss_fn"),
        ("EDMEuler", {}, "hand-written loss_fn"),
        ("UniPCMultistep", {"use_flow_sigmas": True}, "Flow matching"),
        ("EulerDiscrete", {}, r"DDPMScheduler\.from_config"),
        ("DPMSolverMultistep", {}, r"DDPMScheduler\.from_config"),
        ("PNDM", {"prediction_type": "v_prediction"}, r"DDPMScheduler\.from_config"),
        ("DDPM", {"prediction_type": "flow"}, "prediction_type must be one of"),
    ],
)
def test_a_scheduler_whose_noise_is_another_is_refused(name, options, message):
    with pytest.raises(ValueError, match=message):
        denoising_loss(torch.nn.Identity(), getattr(diffusers, f"{name}Scheduler")(**options))


def test_an_output_that_would_broadcast_is_refused():
    with pytest.raises(ValueError, match="also predicts a variance"):
        denoising_loss(unet(out_channels=2), diffusers.DDPMScheduler())(X)
