"""Generate in fp16 from a checkpoint that `train.py --save` wrote, and compare the text with that of fp32."""

import argparse
import contextlib

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

from lightning_amp_guard import Plan, cuda_numerics

NAME = "google/flan-t5-small"
PROMPTS = [
    "Name the Python function: Return the square root of x.",
    "translate English to German: Where is the station?",
]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint")
    checkpoint = parser.parse_args().checkpoint

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = AutoTokenizer.from_pretrained(NAME)
    inputs = tokenizer(PROMPTS, padding=True, return_tensors="pt").to(device)
    model = AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.float32).to(device)
    weights = torch.load(checkpoint, map_location="cpu", weights_only=True)["state_dict"]
    model.load_state_dict({name.removeprefix("model."): value for name, value in weights.items()})

    def generate():
        return tokenizer.batch_decode(model.generate(**inputs, max_new_tokens=12), skip_special_tokens=True)

    print("fp32:", generate())
    # The plan's paths start at the LightningModule, which holds the network as `model`.
    Plan.load(checkpoint).below("model").apply(model)
    model.half()
    with cuda_numerics() if device == "cpu" else contextlib.nullcontext():
        print("fp16:", generate())


if __name__ == "__main__":
    main()
