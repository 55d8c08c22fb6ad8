from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from leadnet_ext.interop.learn2learn import distance


def test_distance_and_its_second_derivative():
    torch.manual_seed(0)
    prototypes, queries = (torch.randn(n, 5, dtype=torch.float64).requires_grad_() for n in (3, 4))
    assert_close(distance(prototypes, queries), torch.cdist(queries, prototypes).square())
    cosine = F.normalize(queries) @ F.normalize(prototypes).T
    assert_close(distance(prototypes, queries, metric="cosine"), -cosine)
    assert torch.autograd.gradgradcheck(distance, (prototypes, queries))


@pytest.mark.parametrize(
    ("theirs", "ours"), [("euclidean", distance), ("cosine", partial(distance, metric="cosine"))]
)
def test_meta_gradient_in_the_librarys_maml(theirs, ours):
    library = pytest.importorskip("learn2learn")
    torch.manual_seed(0)
    maml = library.algorithms.MAML(torch.nn.Linear(5, 4).double(), lr=0.3)
    (support, query), labels = torch.randn(2, 9, 5, dtype=torch.float64), torch.arange(9) % 3

    def meta_gradient(measure):
        def loss(rows):
            classify = library.nn.PrototypicalClassifier(learner(support), labels, measure)
            return F.cross_entropy(classify(learner(rows)), labels)

        learner = maml.clone()
        learner.adapt(loss(support))
        return torch.autograd.grad(loss(query), maml.module.weight)

    assert_close(meta_gradient(ours), meta_gradient(theirs), rtol=1e-5, atol=1e-6)
