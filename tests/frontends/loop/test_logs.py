"""What `AmpGuard` writes, to a folder and under Fabric."""

import json

import lightning as L
import lightning_fabric
import pytest
import torch
from lightning.fabric.loggers import TensorBoardLogger

from lightning_amp_guard import AmpGuard, GuardedPrecision
from tests.callbacks.support import events
from tests.frontends.loop.support import Gan, Net, left_behind, squared_error, train
from tests.models import Regressor, assert_identical, batches, fit

HEAT_MAP, LOSS_SCALE, INCIDENTS = "amp_guard/headroom_map", "amp_guard/loss_scale_log2", "amp_guard/incidents"


def tags(folder):
    found = events(folder).Tags()
    names = {tag for kind in ("scalars", "images", "histograms", "tensors") for tag in found[kind]}
    return {"/".join(tag.split("/")[:2]) for tag in names if tag.startswith(("amp_guard", "custom"))}


def messages(folder):
    return [json.loads(line)["message"] for line in (folder / "amp_guard/incidents.jsonl").read_text().splitlines()]


def test_a_folder_gets_the_views_that_a_trainer_writes(tmp_path):
    guard, _, _ = train(Net(), batches(hot=[3]), log_dir=tmp_path / "loop")
    fit(Regressor(), batches(hot=[3]), logger=L.pytorch.loggers.TensorBoardLogger(tmp_path, "trainer", ""))
    assert tags(tmp_path / "loop") == tags(tmp_path / "trainer") > {HEAT_MAP, LOSS_SCALE, INCIDENTS}
    assert messages(tmp_path / "loop") == list(map(str, guard.incidents))


def test_each_optimizer_has_its_own_curve(tmp_path):
    gan = Gan()
    with gan.guard(log_dir=tmp_path, init_scale=2.0**20) as guard:
        gan.train(batches(12), guard)
    curves = [events(tmp_path).Scalars(LOSS_SCALE + suffix) for suffix in ("", "/optimizer_1")]
    wanted = [track["scaler"]["scale"] for track in guard.state_dict()["optimizers"].values()]
    assert [2 ** curve[-1].value for curve in curves] == wanted


def test_nothing_is_written_unless_asked_for(tmp_path):
    assert train(Net(), batches(hot=[3]))[0].incidents
    assert not list(tmp_path.iterdir())


def test_a_folder_that_cannot_be_written_costs_warnings_only(tmp_path):
    (tmp_path / "file").write_text("in the way")
    with pytest.warns(UserWarning, match="writing to .* failed"):
        _, results, _ = train(Net(), batches(hot=[3]), log_dir=tmp_path / "file")
    assert all(result.ok for result in results)


def under_fabric(loader, checkpoint=None, **options):
    fabric, bare = L.Fabric(accelerator="cpu", **options), Net()
    model, optimizer = fabric.setup(bare, torch.optim.Adam(bare.parameters(), 1e-2))
    with AmpGuard(model, fabric=fabric) as guard:
        state = {"model": model, "optimizer": optimizer, "guard": guard}
        if checkpoint:
            torch.set_rng_state(fabric.load(checkpoint, state)["rng"])
        for batch in loader:
            guard.backward(squared_error(model), batch, optimizer=optimizer)
            optimizer.step()
        fabric.save("last.ckpt", state | {"rng": torch.get_rng_state()})
    return guard, left_behind(bare, optimizer)


def test_fabric_trains_as_a_plain_loop_and_its_loggers_get_the_views(tmp_path):
    logger = TensorBoardLogger(tmp_path, "run", "")
    guard, state = under_fabric(batches(hot=[3]), loggers=logger)
    logger.finalize("success")
    plain, _, wanted = train(Net(), batches(hot=[3]), log_dir=tmp_path / "plain")
    assert_identical(state, wanted)
    assert guard.incidents == plain.incidents
    assert tags(tmp_path / "run") == tags(tmp_path / "plain")
    assert messages(tmp_path / "run") == messages(tmp_path / "plain")


def test_fabric_saves_and_loads_the_guard():
    data = list(batches(hot=[1, 6]))
    unbroken, wanted = under_fabric(data)
    under_fabric(data[:4])
    resumed, got = under_fabric(data[4:], "last.ckpt")
    assert_identical(got, wanted)
    assert (resumed.plan, resumed.incidents) == (unbroken.plan, unbroken.incidents)


@pytest.mark.parametrize("fabric", [L.Fabric, lightning_fabric.Fabric])
@pytest.mark.parametrize("as_plugin", [False, True])
def test_fabric_refuses_the_plugin_and_says_what_to_use(fabric, as_plugin):
    with pytest.raises(ValueError, match=r"for a Trainer.*AmpGuard\(model, fabric=fabric\)"):
        fabric(accelerator="cpu", **{"plugins": GuardedPrecision()} if as_plugin else {"precision": "guarded16"})


def test_fabric_must_be_passed_and_have_no_precision():
    with pytest.raises(ValueError, match="set up by Fabric"):
        AmpGuard(L.Fabric(accelerator="cpu").setup(Net()))
    fabric = L.Fabric(accelerator="cpu", precision="bf16-mixed")
    with pytest.raises(ValueError, match="Build Fabric with no precision"):
        AmpGuard(fabric.setup(Net()), fabric=fabric)
