"""A fused head in easyfsl's own evaluation loop, beside the classifier that it replaces."""

import torch
from easyfsl.datasets import FeaturesDataset
from easyfsl.methods import FewShotClassifier, SimpleShot
from easyfsl.utils import evaluate
from torch.utils.data import DataLoader

from leadnet_ext.interop.easyfsl import LeadNetClassifier, TaskSampler
from leadnet_ext.nn import ProtoNetHead


def plain_classifier(dim: int) -> FewShotClassifier:
    return SimpleShot()


def fused_classifier(dim: int) -> FewShotClassifier:
    return LeadNetClassifier(None, ProtoNetHead(dim))  # or any backbone, and a LeadNetHead


def tasks(dim: int, n_way: int, n_tasks: int) -> DataLoader:
    """5-shot tasks on 100 classes of random features."""
    torch.manual_seed(0)
    labels = torch.arange(100).repeat(20)
    features = torch.randn(100, dim)[labels] + 3 * torch.randn(len(labels), dim)
    dataset = FeaturesDataset(labels.tolist(), features, list(map(str, range(100))))
    sampler = TaskSampler(dataset, n_way, n_shot=5, n_query=15, n_tasks=n_tasks, seed=0)
    return DataLoader(dataset, batch_sampler=sampler, collate_fn=sampler.episodic_collate_fn)


def accuracy(classifier: FewShotClassifier) -> float:
    return evaluate(classifier, tasks(64, 5, 20), device="cpu", use_tqdm=False)


if __name__ == "__main__":
    for form in (plain_classifier, fused_classifier):
        print(f"{form.__name__}: accuracy {accuracy(form(64)):.2%}")
