import pytest
import torch
from torch.testing import assert_close
from torch.utils.data import DataLoader

pytest.importorskip("easyfsl")

from easyfsl.datasets import WrapFewShotDataset
from easyfsl.methods import SimpleShot

from leadnet_ext.data import SmallClassesError
from leadnet_ext.interop.easyfsl import LeadNetClassifier, TaskSampler
from leadnet_ext.nn import LeadNetHead, ProtoNetHead

LABELS = torch.tensor([2, 2, 0, 0, 1, 1])


def test_prototype_classifier_equals_simpleshot_with_its_gradients():
    torch.manual_seed(0)
    backbone, support, query = torch.nn.Linear(4, 6), torch.randn(6, 4), torch.randn(5, 4)
    options = {"use_softmax": True, "feature_centering": torch.ones(6), "feature_normalization": 2}
    ours = LeadNetClassifier(backbone, ProtoNetHead(6, temperature=1.0), **options)
    results = []
    for classifier in (ours, SimpleShot(backbone, **options)):
        classifier.process_support_set(support, LABELS)
        scores = classifier(query)
        results.append((scores, torch.autograd.grad(scores[:, 0].sum(), backbone.weight)))
    assert_close(*results)
    assert not ours.is_transductive()


def test_a_view_lasts_for_one_support_set():
    torch.manual_seed(0)
    head, (support, view, query) = LeadNetHead(4, 3), torch.randn(3, 6, 4)
    classifier = LeadNetClassifier(None, head).eval()
    with pytest.raises(RuntimeError, match="process_support_set"):
        classifier(query)
    for given in (view, None):
        classifier.process_support_set(support, LABELS, given)
        assert_close(classifier(query), head(support, LABELS, query, support_view=given))


def dataset():
    """Each image holds its own class and row number."""
    classes = [-3, 7, 35, 42, 10**9] * 6
    return WrapFewShotDataset([(torch.tensor([y, row]), y) for row, y in enumerate(classes)])


def test_sampler_yields_the_librarys_tuples():
    sampler = TaskSampler(dataset(), n_way=3, n_shot=2, n_query=4, n_tasks=5)
    loader = DataLoader(dataset(), batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)
    tasks = list(loader)
    assert len(tasks) == len(loader) == 5
    for support, support_labels, query, query_labels, true_classes in tasks:
        assert len(set(true_classes)) == 3
        assert support[:, 0].tolist() == [true_classes[y] for y in support_labels]
        assert query[:, 0].tolist() == [true_classes[y] for y in query_labels]
        assert len(torch.cat([support, query])[:, 1].unique()) == 18


def test_each_pass_is_new_and_follows_the_seed():
    first, second = (TaskSampler(dataset(), 3, 2, 4, 5, seed=1) for _ in range(2))
    passes = list(first), list(first)
    second.epoch = 1
    assert passes[0] != passes[1] == list(second)


def test_a_class_that_is_too_small_is_named():
    small = WrapFewShotDataset([(torch.ones(1), y) for y in [0, 0, 1, 1, 42]])
    with pytest.raises(SmallClassesError, match="'42'"):
        TaskSampler(small, 2, 1, 1, 1)
    assert sorted(*TaskSampler(small, 2, 1, 1, 1, skip_small=True)) == [0, 1, 2, 3]
