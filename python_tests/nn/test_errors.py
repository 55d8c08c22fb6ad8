import pytest
import torch

from leadnet_ext.nn import LeadNetHead

from .conftest import DIM, build, rows


@pytest.mark.parametrize(
    "option",
    [
        {"context": "triplets"},
        {"n_attributes": 0},
        {"map_dim": 2.5},
        {"kappa": "false"},
        {"temperature": 0},
        {"input_dropout": 1.0},
        {"balance": float("nan")},
        {"omega_on": "kappa"},
        {"contxt": "none"},
    ],
    ids=str,
)
def test_a_bad_option_is_named(option):
    with pytest.raises((TypeError, ValueError), match=next(iter(option))):
        LeadNetHead(**{"dim": DIM, "n_attributes": 3, **option})


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"support": torch.ones(8, 9)}, r"support must have shape \[..., rows, 7\], got \[8, 9\]"),
        ({"support": torch.ones(8, DIM).long()}, "support must have dtype"),
        ({"support": rows(0), "support_labels": torch.arange(0)}, "at least one row"),
        ({"query": rows(2, 5)}, "query must have the support's leading sizes"),
        ({"query": rows(5).to("meta")}, "query must be on cpu"),
        ({"support_view": rows(7)}, "support_view must have the support's leading sizes"),
        ({"support_labels": [0] * 8}, "support_labels must be a tensor"),
        ({"support_labels": torch.zeros(8)}, "support_labels must have dtype"),
        ({"support_labels": torch.arange(7)}, "support_labels must have shape"),
        ({"support_mask": torch.ones(8)}, "support_mask must have dtype bool"),
        ({"n_way": 2}, r"labels must be in 0\.\.1"),
        ({"n_way": 0}, "n_way must be at least 1"),
        ({"query_labels": None}, "query_labels must be a tensor"),
        ({"query_labels": torch.arange(5)}, r"query_labels must be classes .* got \[3, 4\]"),
        ({"query_labels": torch.full([5], -100), "n_way": 3}, r"query_labels must be in 0\.\.2"),
        ({"base_classes": torch.tensor([0, 1, 3])}, r"base_classes must be in 0\.\.2"),
        ({"base_classes": torch.tensor([0, 1])}, "base_classes must have shape"),
        ({"task_attribute": torch.tensor([0, 1, 2])}, "task_attribute must have shape"),
        ({"task_attribute": torch.tensor(0), "base_classes": torch.arange(3)}, "not both"),
    ],
)
def test_a_bad_argument_is_named(episode, change, message):
    arguments = dict(
        zip(["support", "support_labels", "query", "query_labels"], episode, strict=True)
    )
    with pytest.raises((TypeError, ValueError), match=message):
        build("default").loss(**arguments | change)


def test_unequal_class_counts_in_a_batch():
    with pytest.raises(ValueError, match="same number of classes"):
        build("default")(rows(2, 3), torch.tensor([[0, 1, 2], [0, 1, 1]]), rows(2, 1))


def test_encoded_rows_do_not_mix(episode):
    head, (support, labels, query, _) = build("default"), episode
    with pytest.raises(TypeError, match="both be encoded"):
        head(head.encode(support), labels, query)
    other = build("no-context")
    with pytest.raises(ValueError, match="encoded by a head with other options"):
        head(other.encode(support), labels, other.encode(query))


def test_billions_of_triplets_are_refused():
    with pytest.raises(ValueError, match=r"too many triplets.*head\.fit"):
        build("authors")(rows(5000), torch.arange(5000) % 1000, rows(1))
