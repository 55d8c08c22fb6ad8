"""The plain PyTorch forms that speed is measured against.

`literal_*` follow the equations, as a user would write them. `tuned_*` are the fastest plain
PyTorch forms found so far, and are timed both eager and under torch.compile.
Shapes: B episodes, Q queries, N keys, M support rows, C attributes, D/E/H widths.
"""

import torch
import torch.nn.functional as F

from leadnet_ext.reference.gemm import product


def gemm(rows, other):
    """`rows @ other`. Tuned forms get the same choice of torch's GEMMs as the ops' linear maps."""
    if torch.compiler.is_compiling() or rows.numel() * other.shape[-1] < 1 << 22:
        return rows @ other
    return (
        product(rows, other.view(other.shape[-2:]))
        if other.shape[:-2].numel() == 1
        else rows @ other
    )


def literal_similarity(query, key, *, weight=None, scale=None, shift=None, metric="cosine"):
    """[..., Q, D], [..., N, D] -> [..., Q, N, C]."""

    def project(x):
        x = x.unsqueeze(-3)
        if weight is not None:
            x = x @ weight
        if scale is not None:
            x = x * scale[:, None]
        return x if shift is None else x + shift[:, None]

    q, k = project(query), project(key)
    if metric == "sqeuclidean":
        sim = -(q.unsqueeze(-2) - k.unsqueeze(-3)).square().sum(-1)
    else:
        q = F.normalize(q, dim=-1) if metric == "cosine" else q
        sim = q @ F.normalize(k, dim=-1).mT
    return sim.movedim(-3, -1)


def tuned_similarity(query, key, *, weight=None, scale=None, shift=None):
    """Cosine only. One GEMM for either kind of map; diagonal maps never build [C, Q, D]."""
    if weight is not None:
        flat = weight.permute(1, 0, 2).flatten(1)
        q, k = (gemm(x, flat).unflatten(-1, (len(weight), -1)) for x in (query, key))
        q, k = (F.normalize(x if shift is None else x + shift, dim=-1) for x in (q, k))
        return torch.einsum("...qce,...nce->...qnc", q, k)
    if query.shape[-2] < key.shape[-2]:  # map the side with fewer rows
        return tuned_similarity(key, query, scale=scale, shift=shift).transpose(-3, -2)
    k = F.normalize(key.unsqueeze(-2) * scale + shift, dim=-1)
    dot = gemm(query, (k * scale).flatten(-3, -2).mT).unflatten(-1, k.shape[-3:-1])
    dot = dot + (k * shift).sum(-1).unsqueeze(-3)
    norm = gemm(query.square(), scale.square().T) + gemm(query, (2 * scale * shift).T)
    norm = norm + shift.square().sum(-1)
    return dot * norm.clamp_min(1e-24).rsqrt().unsqueeze(-2)


def tuned_mapped_logits(query, key, kappa_query, kappa_key, log_context, temperature):
    """Cosine, from [B, R, C, E], with the keys on the last axis, where a softmax is fastest."""

    def scaled(rows, factor):
        return (rows * (factor / rows.norm(dim=-1).clamp_min(1e-12)).unsqueeze(-1)).transpose(1, 2)

    z = scaled(query, kappa_query) @ scaled(key, kappa_key / temperature).mT
    return (z.log_softmax(-1) + log_context.movedim(-1, 1)).logsumexp(1)


def tuned_cosine(query, key, temperature):
    """No map. The side with more rows is divided after the product, if that is smaller."""
    (q, d), n = query.shape[-2:], key.shape[-2]
    if q < n and q < d:
        dot = gemm(F.normalize(query, dim=-1) / temperature, key.mT)
        return dot / key.norm(dim=-1).clamp_min(1e-12).unsqueeze(-2)
    key = F.normalize(key, dim=-1) / temperature
    if n < d:
        return gemm(query, key.mT) / query.norm(dim=-1, keepdim=True).clamp_min(1e-12)
    return gemm(F.normalize(query, dim=-1), key.mT)


def tuned_sqeuclidean(query, key):
    """No map, [B, R, D]. One GEMM, which loses digits on features with a common offset."""
    squares = query.square().sum(-1, keepdim=True) + key.square().sum(-1).unsqueeze(-2)
    return torch.baddbmm(squares, query, key.mT, beta=-1, alpha=2)


def fuse(
    sim,
    *,
    kappa_query=None,
    kappa_key=None,
    bias=None,
    tau=None,
    log_context=None,
    temperature=1.0,
    fusion="per_attribute",
):
    """[..., Q, N, C] -> [..., Q, N]."""
    z = sim / temperature
    if kappa_query is not None:
        z = z * kappa_query.unsqueeze(-2)
    if kappa_key is not None:
        z = z * kappa_key.unsqueeze(-3)
    if log_context is None:
        log_context = z.new_zeros(())
    if tau is not None and fusion == "per_attribute":
        log_tau = tau.masked_fill(tau == 0, 1).log().masked_fill(tau == 0, -torch.inf)[..., None]
        bias, tau = log_tau if bias is None else bias + log_tau, None
    removed = None
    if bias is not None:
        removed = bias.isneginf().expand_as(z)
        z = z + bias.masked_fill(bias.isneginf(), 0)

    def without_removed(x, fill=-1e30):
        return x if removed is None else x.masked_fill(removed, fill)

    scaled = z if tau is None else z * tau[..., None]
    if fusion == "per_attribute":
        out = without_removed(without_removed(z).log_softmax(-2) + log_context).logsumexp(-1)
    elif fusion == "paper":
        out = without_removed(z + log_context).logsumexp(-1)
        out = out - without_removed(scaled).logsumexp((-2, -1))[..., None]
    else:
        out = without_removed(scaled * log_context.exp(), 0).sum(-1)
    return out if removed is None else out.masked_fill(removed.all(-1), -torch.inf)


def semihard_mask(embeddings, labels, margin, one_vs_rest=None):
    """[M, D], [M] -> bool [G, anchor, positive, negative]."""
    unit = F.normalize(embeddings.detach(), dim=-1)
    distance = torch.cdist(unit, unit)
    gap = distance[:, None, :] - distance[:, :, None]
    distinct = ~torch.eye(len(unit), dtype=torch.bool, device=unit.device)
    groups = labels[None]
    if one_vs_rest is not None:
        groups = groups == torch.arange(one_vs_rest, device=labels.device)[:, None]
    same = groups[:, :, None] == groups[:, None, :]
    return (gap > 0) & (gap <= margin) & (same & distinct)[..., None] & ~same[:, :, None, :]


def literal_pool(anchor, positive, negative, mask):
    """mask = semihard_mask(...). One group after another, as in the authors' code. -> [G, H]."""
    triplets = (group.nonzero(as_tuple=True) for group in mask)
    return torch.stack(
        [F.relu(anchor[a] + positive[p] + negative[n]).sum(0) for a, p, n in triplets]
    )


def tuned_pool(anchor, positive, negative, indices, n_groups):
    """indices = semihard_mask(...).nonzero(as_tuple=True), whose time counts too. -> [G, H]."""
    group, a, p, n = indices
    hidden = F.relu(anchor[a] + positive[p] + negative[n])
    return anchor.new_zeros(n_groups, anchor.shape[-1]).index_add(0, group, hidden)


def literal_authors_head(state, support, labels, query, support_view=None, dropout_p=0.0):
    """The released LeadNet head, at its cost: the whole MLP runs on every mined triplet.

    state: tensors under the keys of the authors' checkpoints. labels: 0..N-1.
    """

    def linear(name, x):
        return F.linear(x, state[f"{name}.weight"], state[f"{name}.bias"])

    def mlp(name, x):
        return linear(f"{name}.2", F.relu(linear(f"{name}.0", x)))

    def kappa(x):
        return linear("get_affiliation.cls", x + mlp("get_affiliation.proj", x)).softmax(-1)

    def project(x):
        mapped = (
            x * (1 + state["decompose.scale.weight"][:, None])
            + state["decompose.bias.weight"][:, None]
        )
        return F.dropout(mapped, dropout_p)

    members = F.one_hot(labels).to(support.dtype)
    prototypes = members.T @ support / members.sum(0)[:, None]
    if support_view is not None:
        support, labels = torch.cat([support, support_view]), labels.repeat(2)
    pooled = torch.stack(
        [
            mlp("get_task_affiliation.proj_inner", support[mask.nonzero()].flatten(1)).sum(0)
            for mask in semihard_mask(support, labels, 0.8, len(prototypes))
        ]
    )
    context = linear("get_task_affiliation.cls", mlp("get_task_affiliation.proj_outer", pooled))
    sim = (project(query) @ F.normalize(project(prototypes), dim=-1).mT).movedim(0, -1)
    return fuse(
        sim,
        kappa_query=kappa(query),
        kappa_key=kappa(prototypes),
        log_context=context.log_softmax(-1),
        fusion="sum",
    )
