"""Train heads on fixed features whose tasks are each labelled by one of several attributes.

    python examples/attribute_tasks.py FEATURES.npz --split test protonet leadnet leadnet:kappa=true

The file holds `features [R, D]`, integer `id [R]` and one array of names per attribute. Rows with
`id % 4 == 0` are the test set. With `--split val` they stay unused: rows with `id % 4 == 1` are
taken out of the training set and scored in their place.
"""

import argparse
import json
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from leadnet_ext.data import EpisodeSampler, Labels
from leadnet_ext.nn import Head, LeadNetHead, ProtoNetHead

N_WAY, N_SHOT, N_QUERY = 5, 5, 7


def learned_protonet(dim: int, n_attributes: int, **options: Any) -> Head:
    """One map, as wide as LeadNet's maps together."""
    return ProtoNetHead(dim, **{"map_dim": 64 * n_attributes, "input_dropout": 0.2, **options})


HEADS: dict[str, Callable[..., Head]] = {
    "protonet": learned_protonet,
    "leadnet": LeadNetHead,
    "paper": LeadNetHead.paper,
    "authors": LeadNetHead.authors,
}


def load(path: str, columns: list[str], split: str, raw: bool) -> tuple[Tensor, ...]:
    """Features, label codes `[R, A]`, and the rows to train and to score on."""
    with np.load(path) as arrays:
        features = torch.from_numpy(arrays["features"]).float()
        fold = torch.from_numpy(arrays["id"] % 4)
        names = {name: np.where(arrays[name] == "NA", "", arrays[name]) for name in columns}
    codes = Labels.from_names({name: values.tolist() for name, values in names.items()}).codes
    scored = fold == (0 if split == "test" else 1)
    training = (fold != 0) & ~scored
    for column in codes.T:  # keep the classes that can fill an episode of the scored rows
        count = torch.bincount(column[scored] + 1, minlength=int(column.max()) + 2)
        column[count[column + 1] < N_SHOT + N_QUERY] = -1
    if not raw:
        features = features - features[training].mean(0)
        features = features / features[training].std()
    return features, codes, training.nonzero()[:, 0], scored.nonzero()[:, 0]


def train(head: Head, features: Tensor, sampler: EpisodeSampler, steps: int) -> None:
    optimizer = torch.optim.AdamW(head.parameters(), lr=2e-3, weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        batch = sampler.batch(step)
        support, query = features[batch.support], features[batch.query]
        loss = head.loss(support, batch.support_labels, query, batch.query_labels, n_way=N_WAY)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()


@torch.no_grad()
def evaluate(head: Head, features: Tensor, sampler: EpisodeSampler, tasks: int) -> list[float]:
    """Accuracy in percent with all shots, 1 to 5 shots a class and 1 shot; then v's purity."""
    encoded, batch = head.eval().encode(features), sampler.episodes(0, tasks)
    shot = torch.arange(N_SHOT).repeat(N_WAY)
    results = [
        head.details(
            encoded[batch.support],
            batch.support_labels,
            encoded[batch.query],
            support_mask=mask,
            n_way=N_WAY,
        )
        for mask in (None, shot <= batch.support_labels, shot == 0)
    ]
    hits = [(result.scores.argmax(-1) == batch.query_labels).double() for result in results]
    chosen = results[0].v.mean(-2).argmax(-1)
    purity = sum(int(batch.column[chosen == c].bincount().max()) for c in chosen.unique()) / tasks
    return [*(100 * hit.mean().item() for hit in hits), purity]


def main(argv: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path")
    parser.add_argument("heads", nargs="+", help=f"one of {list(HEADS)}, then :option=JSON ...")
    parser.add_argument("--columns", default="gender,articleType,baseColour,year")
    parser.add_argument("--split", choices=["val", "test"], default="val")
    parser.add_argument("--raw", action="store_true", help="do not centre and scale the features")
    parser.add_argument("--train-shots", type=int, default=N_SHOT)
    parser.add_argument("--steps", type=int, default=1200)
    parser.add_argument("--tasks", type=int, default=2000)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args(argv)
    columns = args.columns.split(",")
    features, codes, training, scored = load(args.path, columns, args.split, args.raw)

    def sampler(rows: Tensor, n_shot: int, seed: int) -> EpisodeSampler:
        return EpisodeSampler(
            codes, N_WAY, n_shot, N_QUERY, rows=rows, batch_size=8, seed=seed, skip_small=True
        )

    print("5-shot  uneven  1-shot  purity  head")
    table = {}
    for spec in args.heads:
        name, *settings = spec.split(":")
        options = {key: json.loads(value) for key, value in (s.split("=") for s in settings)}
        runs = []
        for seed in range(args.seeds):
            torch.manual_seed(seed)
            head = HEADS[name](features.shape[1], len(columns), **options)
            train(head, features, sampler(training, args.train_shots, seed), args.steps)
            runs.append(evaluate(head, features, sampler(scored, N_SHOT, seed), args.tasks))
        table[spec] = np.mean(runs, 0).tolist()
        print("{:6.1f}  {:6.1f}  {:6.1f}  {:6.2f} ".format(*table[spec]), spec, flush=True)
    return table


if __name__ == "__main__":
    main()
