"""LeadNet for one attribute per task.

Ye, Zhou, Hong, Li, Wei and Zhan, "Contextualizing Meta-Learning via Learning to Decompose", 2023.
"""

from typing import Any, Self

from leadnet_ext.nn.head import Head
from leadnet_ext.nn.options import AUTHORS, PAPER, HeadOptions


class LeadNetHead(Head):
    """Compares queries with prototypes in `n_attributes` spaces, weighted by the task's context.

    `options` are the fields of `HeadOptions`. The scores are normalised log-probabilities, except
    those of `authors`, which are logits.

    >>> head = LeadNetHead(512, 4)
    >>> head.loss(support, support_labels, query, query_labels).backward()
    >>> scores = head.eval()(support, support_labels, query)  # [..., Q, N]
    """

    kind = "leadnet"

    def __init__(self, dim: int, n_attributes: int, **options: Any) -> None:
        super().__init__(HeadOptions(dim, n_attributes, **options))

    @classmethod
    def paper(cls, dim: int, n_attributes: int, **options: Any) -> Self:
        """Eq. 6 to 10 as printed."""
        return cls(dim, n_attributes, **{**PAPER, "hidden_dim": 2 * dim, **options})

    @classmethod
    def authors(cls, dim: int, n_attributes: int, **options: Any) -> Self:
        """The head of the authors' released code."""
        return cls(dim, n_attributes, **{**AUTHORS, "hidden_dim": 2 * dim, **options})
