"""Whole heads in plain PyTorch, for balanced episodes with labels 0..N-1."""

import torch
import torch.nn.functional as F

from . import baselines


def tuned_default_loss(head, support, labels, query, query_labels, n_way):
    """The default head's loss: one GEMM, then batched products."""
    n_rows, temperature, weight = support.shape[-2], head.temperature, head.maps.weight
    rows = torch.cat([support, query], -2) - support.mean(-2, keepdim=True)
    rows = F.dropout(rows, head.options.input_dropout, head.training)
    mapped = baselines.gemm(rows, weight.flatten(1)).unflatten(-1, weight.shape[1:])
    mapped = (mapped - mapped[:, :n_rows].mean(1, keepdim=True)).transpose(1, 2)
    members = F.one_hot(labels, n_way).to(support.dtype)
    sums, unit = members.T @ mapped[:, :, :n_rows], F.normalize(mapped, dim=-1)
    z = unit @ F.normalize(sums, dim=-1).mT / temperature
    left_out = F.normalize(members @ sums - mapped[:, :, :n_rows], dim=-1)
    own = (unit[:, :, :n_rows] * left_out).sum(-1, keepdim=True) / temperature
    evidence = (own.where(members > 0, z[:, :, :n_rows]).log_softmax(-1) * members).sum((-2, -1))
    log_v = (head.context.log_beta.exp() * evidence * (n_rows > n_way)).log_softmax(-1)
    scores = (z[:, :, n_rows:].log_softmax(-1) + log_v[..., None, None]).logsumexp(1)
    return F.nll_loss(scores.flatten(0, 1), query_labels.repeat(len(scores)))


def literal_default_loss(head, support, labels, query, query_labels, n_way):
    """The same as its equations read: one episode and one attribute at a time."""
    members, losses = F.one_hot(labels, n_way).to(support.dtype), []
    count = members.sum(0)[:, None]
    for rows in torch.cat([support, query], -2):
        mean = rows[: len(labels)].mean(0)
        rows = mean + F.dropout(rows - mean, head.options.input_dropout, head.training)
        log_p, evidence = [], []
        for weight in head.maps.weight.unbind(1):
            mapped = rows @ weight
            mapped = mapped - mapped[: len(labels)].mean(0)
            keys = members.T @ mapped[: len(labels)] / count
            z = F.cosine_similarity(mapped[:, None], keys, dim=-1) / head.temperature
            without = (count * keys)[labels] - mapped[: len(labels)]
            own = F.cosine_similarity(mapped[: len(labels)], without) / head.temperature
            seen = own[:, None].where(members > 0, z[: len(labels)])
            evidence.append(-F.cross_entropy(seen, labels, reduction="sum"))
            log_p.append(z[len(labels) :].log_softmax(-1))
        log_v = (head.context.log_beta.exp() * torch.stack(evidence) * (count[0] > 1)).log_softmax(
            0
        )
        scores = (torch.stack(log_p) + log_v[:, None, None]).logsumexp(0)
        losses.append(F.nll_loss(scores, query_labels))
    return torch.stack(losses).mean()


def tuned_protonet_loss(head, support, labels, query, query_labels, n_way):
    sums = F.one_hot(labels, n_way).to(support.dtype).T @ support
    scores = baselines.tuned_cosine(query, sums, head.temperature)
    return F.cross_entropy(scores.flatten(0, 1), query_labels.repeat(len(scores)))
