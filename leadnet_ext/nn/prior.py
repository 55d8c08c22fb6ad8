"""What a class's only row says of the task's attribute."""

import torch
from torch import Tensor, nn

from leadnet_ext.nn.labels import SupportLabels
from leadnet_ext.nn.options import HeadOptions
from leadnet_ext.nn.scorer import log_softmax


class RowPrior(nn.Module):
    """Adds `Σ_i f(x_i)` to the logits of v, over the rows that are alone in their class.

    Such a row leaves no evidence by being left out. But a task shows each of its classes equally
    often, so a row with a rare value of some attribute suggests that attribute.
    """

    def __init__(self, options: HeadOptions) -> None:
        super().__init__()
        linear = options.maps == "linear"
        width = options.n_attributes * options.map_dim if linear else options.dim
        self.hidden = nn.Linear(width, options.hidden_dim)
        self.classifier = nn.Linear(options.hidden_dim, options.n_attributes)
        nn.init.zeros_(self.classifier.weight)
        nn.init.zeros_(self.classifier.bias)

    def forward(self, means: Tensor, count: Tensor) -> Tensor:
        """Uncentred class means `[..., N, P]` and sizes `[..., N]` -> logits `[..., 1, C]`."""
        means = means.to(self.hidden.weight.dtype)
        scaled = nn.functional.rms_norm(means, (self.hidden.in_features,), eps=1e-6)
        logits = self.classifier(self.hidden(scaled).relu())
        return logits.where((count == 1).unsqueeze(-1), 0).sum(-2, keepdim=True)

    def imitation(self, points: Tensor, labels: SupportLabels, log_v: Tensor) -> Tensor:
        """`KL(v ‖ the prior of each class's first row)`, where no class has just one row.

        There the evidence alone gives v, so episodes of several shots teach the one-shot prior.
        Only f gets a gradient.
        """
        member = labels.columns.unsqueeze(-1) == torch.arange(labels.n_way, device=points.device)
        if labels.mask is not None:
            member = member & labels.mask.unsqueeze(-1)
        first = (member & (member.cumsum(-2) == 1)).any(-1)
        guess = log_softmax(self(*labels._replace(mask=first).means(points.detach())))
        divergence = nn.functional.kl_div(guess, log_v.detach(), reduction="none", log_target=True)
        return (divergence.sum((-2, -1)) * (member.sum(-2) != 1).all(-1)).mean()
