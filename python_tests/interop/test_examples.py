"""Each example runs, and its fused form gives what its plain form gives."""

import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch

from examples import attribute_tasks, maml


@pytest.mark.parametrize(
    ("name", "library"),
    [
        ("own_protonet", "torch"),
        ("maml", "torch"),
        ("with_easyfsl", "easyfsl"),
        ("with_metric_learning", "pytorch_metric_learning"),
    ],
)
def test_all_forms_print_the_same_figures(name, library, capsys):
    pytest.importorskip(library)
    runpy.run_path(maml.__file__.replace("maml.py", f"{name}.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    plain, *fused = ([float(x) for x in re.findall(r"\d+\.\d+", line)] for line in lines)
    assert fused and min(plain) > 0
    assert all(figures == pytest.approx(plain, rel=2e-3) for figures in fused)


def test_meta_gradient_has_its_second_order_term():
    torch.manual_seed(0)
    scale, task = (1 + 0.1 * torch.randn(3, 8)).requires_grad_(), maml.random_task(8, 2)
    fused = maml.meta_gradient(maml.fused_logits, scale, task, second_order=True)
    torch.testing.assert_close(fused, maml.meta_gradient(maml.plain_logits, scale, task, True))
    first_order = maml.meta_gradient(maml.fused_logits, scale, task, second_order=False)
    assert (fused - first_order).norm() > 0.01 * fused.norm()


def test_default_head_finds_the_attribute_in_uncentred_features(tmp_path):
    rng = np.random.default_rng(0)
    codes = rng.integers(8, size=(3, 1600))
    signal = np.concatenate([rng.normal(size=(8, 6))[code] for code in codes], 1)
    features = 30 + signal + 0.7 * rng.normal(size=signal.shape)
    columns = dict(zip("abc", codes.astype(str), strict=True))
    np.savez(tmp_path / "x.npz", features=features, id=np.arange(1600), **columns)
    options = "--columns a,b,c --raw --steps 300 --tasks 300 --seeds 1"
    table = attribute_tasks.main([str(tmp_path / "x.npz"), "protonet", "leadnet", *options.split()])
    (ours, uneven, _, purity), (theirs, their_uneven, *_) = table["leadnet"], table["protonet"]
    assert ours > theirs + 4 and uneven > their_uneven + 4 and purity > 0.9


def test_no_other_library_is_imported_unless_used():
    others = "easyfsl", "pytorch_metric_learning", "learn2learn", "torchvision", "safetensors"
    code = f"import sys, leadnet_ext.interop.learn2learn; print(set(sys.modules) & set({others}))"
    result = subprocess.run(
        [sys.executable, "-c", code], capture_output=True, text=True, check=True
    )
    assert result.stdout == "set()\n"
