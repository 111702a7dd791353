"""Each example fails in stock mixed precision and recovers under the guard, in the way that its README describes."""

import re
import shlex
import subprocess
import sys

import pytest
import torch
from PIL import Image

from example_projects.bert_qa import train as bert_qa
from example_projects.common import skipped_updates
from example_projects.half_lstm import train as half_lstm
from example_projects.rotary import train as rotary
from example_projects.vit import train as vit
from example_projects.vqvae import demo
from example_projects.vqvae import loop as vqvae_loop
from example_projects.vqvae import train as vqvae
from example_projects.wgan_gp import loop as wgan_gp_loop
from example_projects.wgan_gp import train as wgan_gp
from tests.processes import python, shares_the_server

pytestmark = pytest.mark.long


def collapse():
    return pytest.warns(UserWarning, match="the loss scale has collapsed")


def assert_repaired(trainer, cause, module):
    first, *_ = incidents = trainer.precision_plugin.incidents
    assert (first.cause, first.module) == (cause, module)
    assert all(incident.repaired for incident in incidents)
    assert all(tensor.isfinite().all() for tensor in trainer.lightning_module.state_dict().values())


def test_demo(tmp_path, capsys):
    with collapse():
        demo.main(["--steps", "60", "--output", str(tmp_path)])
    *_, stock, guarded, _, _, _, command = capsys.readouterr().out.splitlines()

    assert re.fullmatch(r"Stock fp16 +squared error nan, .* 59 of 60 updates skipped", stock)
    error, *codes = re.fullmatch(
        r"Guarded +squared error (.+), codes in use (\d+)/128 and (\d+)/128, 0 of .*", guarded
    ).groups()
    assert float(error) < 0.2
    assert min(map(int, codes)) > 64

    with Image.open(tmp_path / "reconstructions.png") as sheet:
        assert sheet.width > 3 * 320
    assert shlex.split(command) == [sys.executable, "-m", "tensorboard.main", "--logdir", str(tmp_path.resolve())]
    assert {path.parts[-3] for path in tmp_path.glob("*/*/events.out.tfevents.*")} == {"16-mixed", "guarded16"}


def test_vqvae(run):
    assert run(vqvae, "16-mixed", 3).lightning_module.residual_quantizer.codebook.isnan().any()

    trainer = run(vqvae, "guarded16", 3)
    assert_repaired(trainer, "overflow", "quantizer")
    assert trainer.precision_plugin.half_flop_share > 0.9


def test_vqvae_in_a_loop(run, tmp_path):
    assert run(vqvae_loop, "16-mixed", 3).residual_quantizer.codebook.isnan().any()
    assert all(tensor.isfinite().all() for tensor in run(vqvae_loop, "guarded16", 3).state_dict().values())
    assert "fp16 overflow in quantizer" in (tmp_path / "amp_guard" / "incidents.jsonl").read_text()


def test_wgan_gp_in_a_loop(run, tmp_path):
    assert run(wgan_gp_loop, "16-mixed", 40)[0] == 0
    assert run(wgan_gp_loop, "32-true", 40) == [20, 20]
    assert min(run(wgan_gp_loop, "guarded16", 40)) > 10
    assert "fp16 overflow in critic.3" in (tmp_path / "amp_guard" / "incidents.jsonl").read_text()


def test_vit(run):
    with pytest.raises(RuntimeError, match="dtype"):
        run(vit, "16-mixed", 2)

    trainer = run(vit, "guarded16", 60)
    assert_repaired(trainer, "dtype", "layers.0.feed_forward")
    assert not trainer.precision_plugin.training_plan
    assert trainer.callback_metrics["val_accuracy"] > 0.5


def test_rotary(run):
    stock = run(rotary, "bf16-mixed", 130).callback_metrics
    assert stock["loss"].isfinite() and stock["late_accuracy"] < 0.6

    trainer = run(rotary, "guarded-bf16", 130)
    assert_repaired(trainer, "rounding", "rotary")
    assert trainer.callback_metrics["late_accuracy"] > 0.85


def test_wgan_gp(run):
    with collapse():
        trainer = run(wgan_gp, "16-mixed", 40)
    assert skipped_updates(trainer) == 20
    assert trainer.callback_metrics["penalty"] > 0.5

    trainer = run(wgan_gp, "guarded16", 40)
    assert_repaired(trainer, "overflow", "critic.3")
    assert trainer.precision_plugin.scaler.get_scale() >= 256
    assert trainer.callback_metrics["penalty"] < 0.2


def test_half_lstm(run):
    with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
        run(half_lstm, "16-mixed", 2)

    trainer = run(half_lstm, "guarded16", 80)
    assert_repaired(trainer, "dtype", "lstm")
    for weight in trainer.lightning_module.parameters():
        assert weight.dtype == (torch.float32 if weight.requires_grad else torch.float16)
    assert trainer.callback_metrics["val_accuracy"] > 0.5


def test_bert_qa_loses_most_updates_in_stock_fp16(run):
    assert skipped_updates(run(bert_qa, "16-mixed", 10, "--devices", "1")) > 5


@shares_the_server
def test_bert_qa_recovers_on_two_processes(tmp_path):
    # Lightning starts the second process from the command line, so this one has to run as a script.
    script = python(bert_qa.__file__, "--steps", "10", "--output", tmp_path, timeout=300)
    assert script.returncode == 0, script.stderr
    assert "fp16 overflow in pointer" in script.stderr
    assert script.stdout.endswith("skipped updates 0\n")


@pytest.mark.parametrize(
    ("example", "flags"),
    [(vqvae, []), (vit, []), (rotary, []), (wgan_gp, []), (half_lstm, []), (bert_qa, ["--devices", "1"])],
    ids=["vqvae", "vit", "rotary", "wgan_gp", "half_lstm", "bert_qa"],
)
def test_nothing_fails_in_fp32(run, example, flags):
    trainer = run(example, "32-true", 4, *flags)
    assert all(value.isfinite() for value in trainer.callback_metrics.values())


@pytest.mark.pretrained
@pytest.mark.filterwarnings("ignore::DeprecationWarning:(lightning|jsonargparse)")  # LightningCLI lags its parser.
def test_flan_t5(run):
    from example_projects.flan_t5 import train as flan_t5

    assert run(flan_t5, "16-mixed", 1).callback_metrics["loss"].isnan()

    trainer = run(flan_t5, "guarded16", 1, "--save", "tuned.ckpt")
    assert_repaired(trainer, "overflow", "model.encoder.block.2.layer.1.DenseReluDense.wo")
    assert trainer.callback_metrics["loss"].isfinite()
    assert trainer.precision_plugin.half_flop_share > 0.9

    serve = [sys.executable, flan_t5.__file__.replace("train.py", "serve.py"), "tuned.ckpt"]
    in_fp32, in_fp16 = subprocess.run(serve, capture_output=True, encoding="utf-8", check=True).stdout.splitlines()
    assert in_fp32.removeprefix("fp32: ") == in_fp16.removeprefix("fp16: ") != "['', '']"


@pytest.mark.pretrained
def test_flan_t5_under_a_hugging_face_trainer(run):
    from example_projects.flan_t5 import hugging_face

    assert run(hugging_face, "16-mixed", 1).state.log_history[0]["loss"] == 0
    assert 1 < run(hugging_face, "guarded16", 1).state.log_history[0]["loss"] < 10
