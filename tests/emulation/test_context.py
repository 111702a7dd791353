import threading
from contextlib import ExitStack

import pytest
import torch
from torch import nn

from lightning_amp_guard._emulation import cuda_numerics, fft
from tests.processes import python, shares_the_server


def is_emulating():
    with torch.autocast("cpu", torch.float16):
        return torch.ones(1, dtype=torch.float16).exp().dtype == torch.float32


def kernel_table(keys):
    names = [name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::")]
    return {
        (name, line) for name in names for line in torch._C._dispatch_dump(name).splitlines() if line.startswith(keys)
    }


def process_state():
    fast_path = torch.backends.mha.get_fastpath_enabled.__code__
    return kernel_table(("CPU", "Auto")), fast_path, torch.compiler.config.cache_key_tag


def test_nothing_is_left_after_an_exception():
    before = process_state()
    with pytest.raises(KeyError), cuda_numerics():
        assert is_emulating()
        raise KeyError
    assert not is_emulating()
    assert process_state() == before


def test_nothing_is_left_after_a_failed_entry(monkeypatch):
    monkeypatch.setattr(fft, "install", lambda overrides: 1 / 0)
    with pytest.raises(ZeroDivisionError), cuda_numerics():
        pass
    assert not is_emulating()
    monkeypatch.undo()
    with cuda_numerics():
        assert is_emulating()


def test_it_lasts_until_the_last_exit_in_any_order():
    with ExitStack() as first, ExitStack() as second:
        first.enter_context(cuda_numerics())
        second.enter_context(cuda_numerics())
        first.close()
        assert is_emulating()
    assert not is_emulating()


def test_it_covers_other_threads():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(is_emulating()))
    with cuda_numerics():
        thread.start()
        thread.join()
    assert seen == [True]


def test_no_cuda_kernel_is_replaced():
    keys = ("CUDA", "AutogradCUDA", "AutocastCUDA", "Autograd[", "Composite")
    before = kernel_table(keys)
    with cuda_numerics():
        assert kernel_table(keys) == before


def test_the_fast_path_switch_keeps_its_identity_and_its_setting():
    switch = torch.backends.mha.get_fastpath_enabled
    with cuda_numerics():
        # Dynamo only traces through the function object that it saw first.
        assert torch.backends.mha.get_fastpath_enabled is switch
        torch.backends.mha.set_fastpath_enabled(False)
        disabled = switch()
        torch.backends.mha.set_fastpath_enabled(True)
        assert (disabled, switch()) == (False, True)


def test_fp32_is_bit_identical():
    def results():
        torch.manual_seed(0)
        stem = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.GroupNorm(2, 4), nn.Linear(6, 8))
        model = nn.Sequential(stem, nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.LSTM(8, 6))
        x = torch.randn(3, 2, 8)
        loss = torch.fft.rfft(model(x)[0]).abs().log_softmax(-1).sum()
        loss.backward()
        with torch.no_grad():
            return loss, model.eval()(x), model.state_dict(), [parameter.grad for parameter in model.parameters()]

    with cuda_numerics():
        got = results()
    torch.testing.assert_close(got, results(), rtol=0, atol=0)


@shares_the_server
def test_the_import_changes_nothing_and_the_first_entry_is_silent():
    # The dispatcher warns about replaced kernels once a process, so only a fresh one can tell.
    script = """
import warnings, torch
from lightning_amp_guard._emulation import cuda_numerics
assert "inactive" not in torch._C._dispatch_dump("aten::mm").replace("Meta (inactive)", "")
warnings.simplefilter("error")
with cuda_numerics():
    pass
"""
    result = python("-c", script)
    assert (result.returncode, result.stderr) == (0, "")
