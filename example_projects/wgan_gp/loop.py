"""Train the WGAN-GP in a hand-written loop. With autocast and GradScaler its critic never learns."""

import itertools
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from example_projects import common
from example_projects.wgan_gp.model import WGAN
from example_projects.wgan_gp.train import evaluate
from lightning_amp_guard import AmpGuard


def losses(model):
    """One function for each of the model's optimizers."""

    def critic_loss(real):
        fake = model(len(real)).detach()
        return model.critic(fake).mean() - model.critic(real).mean() + 10 * model.gradient_penalty(real, fake)

    def generator_loss(real):
        return -model.critic(model(len(real))).mean()

    return critic_loss, generator_loss


def train_stock(model, optimizers, batches, fp16):
    scalers = [torch.amp.GradScaler(common.device().type, enabled=fp16) for _ in optimizers]
    for real in batches:
        for function, optimizer, scaler in zip(losses(model), optimizers, scalers, strict=True):
            optimizer.zero_grad()
            with torch.autocast(real.device.type, torch.float16, enabled=fp16):
                loss = function(real)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()


def train_guarded(model, optimizers, batches, log_dir):
    with AmpGuard(model, log_dir=log_dir) as guard:
        for real in batches:
            for function, optimizer in zip(losses(model), optimizers, strict=True):
                guard.backward(function, real, optimizer=optimizer)
                optimizer.step()


def main(argv=None):
    options = common.command_line(__doc__, name="wgan_gp_loop", steps=1500).parse_args(argv)
    common.start()
    model, digits = WGAN().to(common.device()), common.digits()[0][:, None]
    optimizers = model.make_optimizers()
    loader = DataLoader(digits, batch_size=32, shuffle=True, drop_last=True)
    batches = itertools.islice(common.endless(loader), options.steps // len(optimizers))
    if options.precision == "guarded16":
        train_guarded(model, optimizers, batches, options.output)
    else:
        with common.numerics(options.precision):
            train_stock(model, optimizers, batches, fp16=options.precision == "16-mixed")
    options.output.mkdir(parents=True, exist_ok=True)
    path = options.output / f"{options.precision}.png"
    made = [int(max((state["step"] for state in optimizer.state.values()), default=0)) for optimizer in optimizers]
    print(f"updates made: {made[0]} by the critic, {made[1]} by the generator")
    print(f"distance to the nearest real digit {evaluate(model.cpu(), digits, path):.2f}; samples are in {path}")
    return made


if __name__ == "__main__":
    main()
