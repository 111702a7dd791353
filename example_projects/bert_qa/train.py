"""Train a BERT-style question answerer on two processes. In stock fp16 one yes-or-no question spoils a whole update."""

import sys
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader

sys.path.insert(0, str(Path(__file__).resolve().parents[2]))
from example_projects import common
from example_projects.bert_qa.questions import LENGTH, SPAN, WORDS, questions


class Pointer(nn.Module):
    """Scores each token as the start and as the end of the answer."""

    def __init__(self, dim):
        super().__init__()
        self.linear = nn.Linear(dim, 2)

    def forward(self, hidden, may_answer):
        logits = self.linear(hidden)
        penalty = (1 - may_answer.type_as(logits)) * -1e30
        return (logits + penalty[:, :, None]).unbind(2)


class Answerer(L.LightningModule):
    def __init__(self, dim=64, heads=2, depth=2):
        super().__init__()
        self.word_embedding = nn.Embedding(len(WORDS), dim)
        self.position_embedding = nn.Embedding(LENGTH, dim)
        layer = nn.TransformerEncoderLayer(dim, heads, 2 * dim, dropout=0.0, activation="gelu", batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, depth)
        self.kind_classifier = nn.Linear(dim, 3)
        self.pointer = Pointer(dim)

    def forward(self, batch):
        hidden = self.encoder(self.word_embedding(batch["tokens"]) + self.position_embedding.weight)
        return self.kind_classifier(hidden[:, 0]), *self.pointer(hidden, batch["may_answer"])

    def training_step(self, batch, batch_idx):
        kind, start, end = self(batch)
        span_loss = F.cross_entropy(start, batch["start"], reduction="none")
        span_loss = span_loss + F.cross_entropy(end, batch["end"], reduction="none")
        loss = F.cross_entropy(kind, batch["kind"]) + (span_loss * (batch["kind"] == SPAN)).mean()
        self.log("loss", loss, sync_dist=True)
        return loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=2e-3)


@torch.no_grad()
def exact_match(model, held_out):
    """The share of questions with a span for an answer to which the model gives just that span."""
    batch = torch.utils.data.default_collate([question for question in held_out if question["kind"] == SPAN])
    _, start, end = model.eval()(batch)
    return ((start.argmax(1) == batch["start"]) & (end.argmax(1) == batch["end"])).float().mean()


def main(argv=None):
    parser = common.command_line(__doc__, name="bert_qa", steps=200)
    parser.add_argument("--devices", type=int, default=2, help="processes to train on (default: %(default)s)")
    options = parser.parse_args(argv)
    common.start()
    model, held_out = Answerer(), questions(500)
    loader = DataLoader(questions(10_240), batch_size=16, shuffle=True)
    # With more than one device, Lightning chooses DDP and starts this script again for each further process.
    trainer = common.fit(model, loader, accumulate_grad_batches=2, **vars(options))
    if trainer.is_global_zero:
        print(f"exact match {exact_match(model, held_out):.1%}, skipped updates {common.skipped_updates(trainer)}")
    return trainer


if __name__ == "__main__":
    main()
