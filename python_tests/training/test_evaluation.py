from collections import Counter

import numpy as np
import pytest
import torch
from torch import nn

from leadnet_ext.data import EpisodeSampler
from leadnet_ext.models import LeadNet
from leadnet_ext.nn import LeadNetHead, ProtoNetHead
from leadnet_ext.training import evaluate
from python_tests.training import toy


@pytest.mark.parametrize("build", [LeadNetHead, LeadNetHead.authors])
def test_every_figure_equals_that_of_a_loop_over_episodes(build):
    x, labels = toy.features()
    x, count = x.double(), 130
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Linear(16, 12), nn.BatchNorm1d(12))
    model = LeadNet(backbone, build(12, 3)).double()
    plain = LeadNet(backbone, ProtoNetHead(12)).double()
    sampler = EpisodeSampler(labels, 4, 2, 20, rows=torch.arange(100, 600), seed=3)
    result = evaluate(model, x, sampler, count)
    assert backbone.training

    percents = []
    for module, scores in ((model, result.leadnet), (plain, result.protonet)):
        module.eval()
        accuracies, pairs, chosen = [], [Counter(), Counter()], np.zeros((2, 3), int)
        for index in range(count):
            e = sampler.episodes(index, 1)
            details = module.details(x[e.support[0]], e.support_labels[0], x[e.query[0]])
            true, predicted = (
                e.classes[0][e.query_labels[0]],
                e.classes[0][details.scores.argmax(-1)],
            )
            accuracies.append(100 * (true == predicted).double().mean().item())
            pairs[e.column].update(
                zip(map(str, true.tolist()), map(str, predicted.tolist()), strict=True)
            )
            chosen[int(e.column), details.v.mean(0).argmax()] += 1
        percents.append(np.array(accuracies))
        assert scores.accuracy.mean == pytest.approx(np.mean(accuracies))
        assert scores.accuracy.ci95 == pytest.approx(1.96 * np.std(accuracies, ddof=1) / count**0.5)
        for column, found in enumerate(scores.attributes.values()):
            assert {(t, p): n for t, p, n in found.confusions} == pairs[column]
            assert found.n_episodes == chosen[column].sum()
            assert found.chosen == (chosen[column].tolist() if module is model else [])
            queries = sum(n for (true, _), n in pairs[column].items() if true == "2")
            assert found.class_accuracy["2"] == pytest.approx(
                100 * pairs[column]["2", "2"] / queries
            )
    assert result.gain.mean == pytest.approx(np.mean(percents[0] - percents[1]))


def test_each_row_is_encoded_once_and_rows_of_other_splits_never():
    x, labels = toy.features()
    backbone, seen = nn.Linear(16, 8), []
    backbone.register_forward_hook(lambda _, args, out: seen.append(args[0]))
    sampler = EpisodeSampler(labels, 5, 5, 5, rows=torch.arange(300))
    evaluate(LeadNet(backbone, LeadNetHead(8, 2)), x, sampler, 500)
    assert torch.equal(torch.cat(seen), x[:300])


def test_views_are_seeded():
    inputs, labels = toy.image_inputs()
    model = LeadNet(nn.Conv2d(3, 8, 8), LeadNetHead(8, 2))
    sampler = EpisodeSampler(labels, 3, 1, 5)
    first, again = (evaluate(model, inputs, sampler, 100) for _ in range(2))
    assert first == again != evaluate(model, inputs, sampler, 100, view=False)


def test_a_model_that_gives_nan_has_no_accuracy():
    x, labels = toy.features()
    x[5] = torch.nan
    with pytest.raises(FloatingPointError, match="not finite"):
        evaluate(LeadNet(None, LeadNetHead(16, 2)), x, EpisodeSampler(labels, 5, 5, 15), 200)
