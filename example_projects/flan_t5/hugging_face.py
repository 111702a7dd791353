"""Fine-tune flan-t5-small under Hugging Face's Trainer. In stock fp16 it logs a loss of 0, and learns nothing."""

import sys
from pathlib import Path

import torch
from transformers import AutoModelForSeq2SeqLM, Trainer, TrainingArguments

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from example_projects import common
from example_projects.flan_t5.train import Docstrings
from lightning_amp_guard import guard_trainer

NAME = "google/flan-t5-small"


def main(argv=None):
    args = common.command_line(__doc__, name="flan_t5", steps=4).parse_args(argv)
    common.start()
    data = Docstrings(NAME, ["math", "statistics"], batch_size=2)
    settings = TrainingArguments(
        str(args.output / "hugging_face" / args.precision),
        fp16=args.precision != "32-true",
        max_steps=args.steps,
        per_device_train_batch_size=data.batch_size,
        learning_rate=3e-4,
        logging_steps=1,
        report_to="tensorboard",
        save_strategy="no",
        remove_unused_columns=False,
        disable_tqdm=True,
        use_cpu=not torch.cuda.is_available(),
    )
    model = AutoModelForSeq2SeqLM.from_pretrained(NAME, dtype=torch.float32)
    trainer = Trainer(model, settings, data_collator=data.collate, train_dataset=data.pairs)

    if args.precision == "guarded16":
        guard_trainer(trainer)  # The one line.
    elif args.precision == "16-mixed" and settings.use_cpu:  # Accelerate would train in fp32. This is what CUDA gets.
        trainer.accelerator.native_amp, trainer.accelerator.scaler = True, torch.amp.GradScaler("cpu")

    with common.numerics(args.precision):
        trainer.train()
    return trainer


if __name__ == "__main__":
    main()
