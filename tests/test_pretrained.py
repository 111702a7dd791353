"""Real pretrained models. Run with `make test-pretrained`."""

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

from lightning_amp_guard import Plan, cuda_numerics, diagnose
from tests.models import count_updates, fit, fit_plain

pytestmark = [pytest.mark.pretrained, pytest.mark.filterwarnings("default")]

FLAN = "google/flan-t5-small"
PAIRS = [("Where is the station?", "Wo ist der Bahnhof?"), ("The soup is too hot.", "Die Suppe ist zu heiß.")] * 3


class Tuned(L.LightningModule):
    def __init__(self, net):
        super().__init__()
        self.net = net.train()
        self.losses = []

    def training_step(self, batch, batch_idx):
        loss = (
            self.net(**batch).loss if isinstance(batch, dict) else F.cross_entropy(self.net(batch[0]).logits, batch[1])
        )
        self.losses.append(loss.detach())
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1e-4)


def test_flan_t5_is_repaired_and_generates_as_in_fp32_with_the_saved_plan():
    transformers = pytest.importorskip("transformers")
    tokenizer = transformers.AutoTokenizer.from_pretrained(FLAN)

    def collate(pairs):
        prompts = [f"translate English to German: {english}" for english, _ in pairs]
        return dict(tokenizer(prompts, text_target=[german for _, german in pairs], padding=True, return_tensors="pt"))

    def build():
        torch.manual_seed(0)
        return Tuned(transformers.AutoModelForSeq2SeqLM.from_pretrained(FLAN, dtype=torch.float32))

    loader = DataLoader(PAIRS, 2, collate_fn=collate)
    assert torch.stack(fit_plain(build(), loader).model.losses).isnan().all()
    trainer = fit(build(), loader)
    plugin = trainer.precision_plugin
    assert torch.stack(trainer.model.losses).isfinite().all()
    assert plugin.half_flop_share >= 0.95
    assert sum(incident.replays for incident in plugin.incidents) <= 12
    plugin.plan.save("plan.json")

    model, batch = build().eval(), collate(PAIRS[:2])

    def generate():
        tokens = model.net.generate(batch["input_ids"], attention_mask=batch["attention_mask"], max_new_tokens=12)
        return tokenizer.batch_decode(tokens, skip_special_tokens=True)

    wanted = generate()
    with cuda_numerics(), torch.autocast("cpu", torch.float16):
        assert generate() == ["", ""]
        with Plan.load("plan.json").apply(model):
            assert generate() == wanted != ["", ""]


def test_diagnose_finds_the_overflow_of_flan_t5_and_its_fix_cures_it():
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(FLAN, dtype=torch.float32)
    prompts, answers = [f"translate English to German: {text}" for text, _ in PAIRS[:2]], [t for _, t in PAIRS[:2]]
    batch = transformers.AutoTokenizer.from_pretrained(FLAN)(
        prompts, text_target=answers, padding=True, return_tensors="pt"
    )

    def half_loss():
        with cuda_numerics(), torch.autocast("cpu", torch.float16):
            return model(**batch).loss.item()

    wanted = pytest.approx(model(**batch).loss.item(), rel=0.02)
    report = diagnose(model, lambda batch: model(**batch), batch)
    (incident,) = report.incidents
    assert (incident.cause, incident.module.rpartition(".")[2]) == ("overflow", "wo")
    assert report.half_flop_share >= 0.95
    assert half_loss() != wanted
    exec(report.fix, {"model": model})
    assert half_loss() == wanted


def test_resnet_50_raises_no_alarm():
    transformers = pytest.importorskip("transformers")
    model = Tuned(transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50"))
    torch.manual_seed(0)
    images = F.interpolate(torch.randn(24, 3, 8, 8), size=64, mode="bilinear")
    trainer = fit(model, DataLoader(TensorDataset(images, torch.randint(10, (24,))), 8), {"init_scale": 64})
    assert not trainer.precision_plugin.incidents
    assert count_updates(trainer) == [(3, 0)]
