"""Evaluation and training, end to end, beside the loop that few-shot code usually has."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from PIL import Image
from torchvision import transforms

from leadnet_ext.data import (
    Augmentation,
    EpisodeSampler,
    cache_rows,
    choose_preprocessing,
    open_dataset,
)
from leadnet_ext.models import Conv4, LeadNet, ResNet12
from leadnet_ext.nn import LeadNetHead
from leadnet_ext.training import EpisodicTrainer, Inputs, Runtime, Schedule, evaluate

from .baselines import literal_authors_head
from .plain_heads import literal_default_loss
from .test_data import write_jpegs
from .test_heads import authors_state

EPISODES = 10_000


@pytest.fixture(
    scope="module", params=[(2000, 28), pytest.param((12_000, 84), marks=pytest.mark.full)], ids=str
)
def folder(request, tmp_path_factory):
    """The larger set has the size of miniImageNet's test split."""
    return write_jpegs(tmp_path_factory.mktemp("images"), *request.param)


def test_evaluation(timed, device, folder, tmp_path):
    """From JPEG files, with a cold cache, to accuracy. The target is 50×."""
    data = open_dataset(folder)
    prep = choose_preprocessing(data, mean=[0.5], std=[0.25])
    backbone = Conv4(prep.input_shape)
    model = LeadNet(backbone, LeadNetHead(backbone.out_features, 4))
    model.to(device, memory_format=torch.channels_last).eval()
    sampler, numbers = EpisodeSampler(data.labels, 5, 5, 15), itertools.count()
    transform = transforms.Compose(
        [transforms.ToTensor(), transforms.Normalize(prep.mean, prep.std)]
    )

    def ours():
        store = cache_rows(open_dataset(folder), prep, cache_dir=tmp_path)
        return evaluate(model, Inputs(store, prep), sampler, EPISODES)

    @torch.no_grad()
    def one_episode():
        e = sampler.batch(next(numbers))
        rows = torch.cat([e.support[0], e.query[0]]).tolist()
        images = torch.stack([transform(Image.open(data.ids[row])) for row in rows])
        images, e = images.to(device, memory_format=torch.channels_last), e.to(device)
        scores = model(images[:25], e.support_labels[0], images[25:], n_way=5)
        return (scores.argmax(-1) == e.query_labels[0]).float().mean().item()

    timed(
        {"fused": ours, "usual loop": lambda: [one_episode() for _ in range(10)]},
        op="evaluation",
        mode=f"{EPISODES:,} episodes",
        shape=f"Conv4, {len(data):,} images of {prep.size} px",
        rounds=1,
        per={"usual loop": 10 / EPISODES},
    )


@pytest.mark.parametrize("size", [32, pytest.param(84, marks=pytest.mark.full)])
def test_one_shot_step(timed, device, tmp_path, size):
    """Views of the support against a copy of the episode, 85 images for 160. Target: 1.8×."""
    data = open_dataset(write_jpegs(tmp_path / "images", 400, size))
    prep = choose_preprocessing(data, mean=[0.5], std=[0.25])
    inputs = Inputs(cache_rows(data, prep, cache_dir=tmp_path / "cache"), prep, Augmentation())
    model = LeadNet(ResNet12(), LeadNetHead.authors(640, 64))
    model.to(device, memory_format=torch.channels_last)
    sampler, state = EpisodeSampler(data.labels, 5, 1, 15), authors_state(model.head)
    schedule = Schedule(steps=1, optimizer="sgd", lr=1e-5)
    optimizer = torch.optim.SGD(
        model.parameters(), schedule.lr, 0.9, weight_decay=5e-4, nesterov=True
    )
    transform = transforms.Compose(
        [
            transforms.RandomResizedCrop(size, (0.7, 1)),
            transforms.ToTensor(),
            transforms.Normalize(prep.mean, prep.std),
        ]
    )

    def ours():
        runtime = Runtime(device=str(device), precision="float32")
        EpisodicTrainer(model, inputs, sampler, schedule, runtime=runtime).fit()

    def usual():
        e = sampler.batch(0)
        images = [Image.open(data.ids[row]) for row in torch.cat([e.support[0], e.query[0]])]
        batch, e = torch.stack([transform(image) for image in images * 2]), e.to(device)
        features = model.backbone(batch.to(device, memory_format=torch.channels_last))
        support, query, view, _ = features.split([5, 75, 5, 75])
        logits = literal_authors_head(state, support, e.support_labels[0], query, view, 0.5)
        optimizer.zero_grad()
        F.cross_entropy(logits, e.query_labels[0]).backward()
        optimizer.step()

    timed(
        {"fused": ours, "usual loop": usual},
        op="ResNet-12 training",
        mode="1-shot step, float32",
        shape=f"{size} px",
        rounds=1 if size > 32 and device.type == "cpu" else 3,
    )


@pytest.mark.parametrize(
    ("backbone", "size", "preset"),
    [
        ("Conv4", 28, "default"),
        pytest.param("Conv4", 84, "default", marks=pytest.mark.full),
        pytest.param("ResNet-12", 32, "authors", marks=pytest.mark.full),
    ],
)
def test_whole_step(timed, device, backbone, size, preset):
    """A 5-way 5-shot step in which only the head differs."""
    encoder = Conv4((3, size, size)) if backbone == "Conv4" else ResNet12()
    dim = encoder.out_features
    head = LeadNetHead(dim, 4) if preset == "default" else LeadNetHead.authors(dim, 64)
    model = LeadNet(encoder, head).to(device, memory_format=torch.channels_last)
    images = torch.randn(100, 3, size, size, device=device).to(memory_format=torch.channels_last)
    labels, answers = (torch.arange(count, device=device) % 5 for count in (25, 75))
    optimizer = torch.optim.SGD(model.parameters(), 1e-6, 0.9)

    def fused(support, query):
        return head.loss(support, labels, query, answers, n_way=5)

    def literal(support, query):
        if preset == "default":
            return literal_default_loss(head, support[None], labels, query[None], answers, 5)
        logits = literal_authors_head(authors_state(head), support, labels, query, dropout_p=0.5)
        return F.cross_entropy(logits, answers)

    def step(loss):
        def run():
            optimizer.zero_grad()
            loss(*encoder(images).split([25, 75])).backward()
            optimizer.step()

        return run

    forms = {"fused": step(fused), "literal head": step(literal)}
    forms["no head"] = step(lambda support, query: support.mean() + query.mean())
    shape = f"{backbone}, {size} px, {preset} head"
    timed(forms, op="whole training step", mode="5-way 5-shot", shape=shape, rounds=9)
