"""Fine-tune flan-t5-small to name a Python function from its docstring. In stock fp16 its loss is NaN."""

import importlib
import inspect
import sys
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import TensorBoardLogger
from torch.utils.data import DataLoader
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from example_projects import common  # Imports lightning_amp_guard, which must happen before the CLI reads the YAML.


class Docstrings(L.LightningDataModule):
    """The first line of each public function's docstring in some standard modules, paired with the function's name."""

    def __init__(self, tokenizer: str, modules: list[str], batch_size: int):
        super().__init__()
        self.tokenizer, self.batch_size = AutoTokenizer.from_pretrained(tokenizer), batch_size
        self.pairs = [
            (f"Name the Python function: {inspect.getdoc(function).splitlines()[0]}", f"{module}.{name}")
            for module in modules
            for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine)
            if function.__doc__ and not name.startswith("_")
        ]

    def collate(self, pairs):
        prompts, names = map(list, zip(*pairs, strict=True))
        batch = dict(self.tokenizer(prompts, text_target=names, padding=True, return_tensors="pt"))
        batch["labels"][batch["labels"] == self.tokenizer.pad_token_id] = -100
        return batch

    def train_dataloader(self):
        return DataLoader(self.pairs, self.batch_size, shuffle=True, collate_fn=self.collate)


class FineTuner(L.LightningModule):
    def __init__(self, name: str, learning_rate: float):
        super().__init__()
        self.learning_rate = learning_rate
        self.model = AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).train()

    def training_step(self, batch, batch_idx):
        loss = self.model(**batch).loss
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.learning_rate)


class CLI(LightningCLI):
    """A plain LightningCLI does for guarded16. This one adds the other examples' flags, and stock fp16 on a CPU."""

    def add_arguments_to_parser(self, parser):
        parser.link_arguments("model.name", "data.tokenizer")
        parser.add_argument("--precision", choices=common.PRECISIONS, help="overrides trainer.precision")
        parser.add_argument("--steps", type=int, help="overrides trainer.max_steps")
        parser.add_argument("--output", default=str(common.OUTPUTS / "flan_t5"), help="where logs go")
        parser.add_argument("--save", type=str, help="a file for the final weights and the plan, for serve.py")

    def instantiate_trainer(self):
        self.precision = self.config.precision or self.config.trainer.precision
        return super().instantiate_trainer(
            **common.hardware(self.precision),
            max_steps=self.config.steps or self.config.trainer.max_steps,
            logger=TensorBoardLogger(self.config.output, name=self.precision, default_hp_metric=False),
        )


def main(argv=None):
    common.start()
    parser = {"description": __doc__, "default_config_files": [str(Path(__file__).with_name("config.yaml"))]}
    cli = CLI(FineTuner, Docstrings, args=argv, parser_kwargs=parser, run=False)
    with common.numerics(cli.precision):
        cli.trainer.fit(cli.model, cli.datamodule)
    if cli.config.save:
        cli.trainer.save_checkpoint(cli.config.save, weights_only=True)
    return cli.trainer


if __name__ == "__main__":
    main()
