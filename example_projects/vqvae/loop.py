"""Train the VQ-VAE in a hand-written loop. With autocast and GradScaler its codebook fills with NaN."""

import itertools
import sys
from pathlib import Path

import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from example_projects import common
from example_projects.vqvae.model import VQVAE
from example_projects.vqvae.train import STEPS, evaluate, loader
from lightning_amp_guard import GuardedScaler


def train(model, optimizer, batches, scaler, fp16):
    for step, images in enumerate(batches):
        optimizer.zero_grad()
        with torch.autocast(images.device.type, torch.float16, enabled=fp16):
            loss = model.loss(images, step)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def main(argv=None):
    options = common.command_line(__doc__, name="vqvae_loop", steps=STEPS).parse_args(argv)
    common.start()
    model = VQVAE().to(common.device())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    batches = itertools.islice(common.endless(loader()), options.steps)
    fp16 = options.precision != "32-true"
    with common.numerics(options.precision):
        if options.precision == "guarded16":
            with GuardedScaler(model, log_dir=options.output) as scaler:  # The one line that differs.
                train(model, optimizer, batches, scaler, fp16)
        else:
            train(model, optimizer, batches, torch.amp.GradScaler(common.device().type, enabled=fp16), fp16)
    print(evaluate(model.cpu())[1])
    return model


if __name__ == "__main__":
    main()
