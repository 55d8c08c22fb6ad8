import pytest
import torch
from torch import nn

from leadnet_ext.data import EpisodeSampler, Labels
from leadnet_ext.models import LeadNet
from leadnet_ext.nn import LeadNetHead, ProtoNetHead
from leadnet_ext.training import EpisodicTrainer, Runtime, Schedule, evaluate, pretrain
from leadnet_ext.training.episodic import HeadStep
from python_tests.training import toy

CPU = Runtime(device="cpu", precision="float32")


def test_any_backbone_module_learns_from_plain_tensors():
    x, labels = toy.features()
    train = EpisodeSampler(labels, 5, 3, 5, rows=torch.arange(400), batch_size=8)
    test = EpisodeSampler(labels, 5, 3, 5, rows=torch.arange(400, 600))
    torch.manual_seed(0)
    model = LeadNet(nn.Linear(16, 16), LeadNetHead(16, 4, map_dim=8, input_dropout=0.0))
    before = evaluate(model, x, test, 200).leadnet.accuracy.mean
    EpisodicTrainer(model, x, train, Schedule(steps=100, lr=0.02), runtime=CPU).fit()
    after = evaluate(model.cpu(), x, test, 200)
    assert after.leadnet.accuracy.mean > max(before + 8, after.protonet.accuracy.mean + 5)


def test_a_step_is_the_models_own_loss_on_a_batch_of_episodes():
    x, labels = toy.features()
    sampler = EpisodeSampler(labels, 4, 2, 3, batch_size=5)
    model = LeadNet(nn.Linear(16, 8), LeadNetHead(8, 2, input_dropout=0.0, balance=0.5))
    trainer = EpisodicTrainer(model, x, sampler, omega="column", runtime=CPU)
    e = sampler.batch(3)
    expected = model.loss(
        x[e.support], e.support_labels, x[e.query], e.query_labels, task_attribute=e.column
    )
    torch.testing.assert_close(trainer.objective(3), expected)


def test_base_classes_are_numbered_among_the_training_classes():
    x, labels = toy.features()
    sampler = EpisodeSampler(labels[:, 0] * 10, 4, 2, 3, batch_size=2)
    model = LeadNet(None, LeadNetHead.authors(16, 6, map_dropout=0.0, balance=1.0))
    trainer = EpisodicTrainer(model, x, sampler, omega="class", runtime=CPU)
    e = sampler.batch(0)
    expected = model.loss(
        x[e.support], e.support_labels, x[e.query], e.query_labels, base_classes=e.classes // 10
    )
    torch.testing.assert_close(trainer.objective(0), expected)
    with pytest.raises(ValueError, match="needs 6 attributes; the head has 4"):
        EpisodicTrainer(LeadNet(None, LeadNetHead(16, 4)), x, sampler, omega="class")


@pytest.mark.parametrize(("head", "rows"), [(LeadNetHead(4, 2), 15), (ProtoNetHead(4), 12)])
def test_only_the_support_gets_a_view_and_only_if_the_head_uses_it(head, rows):
    inputs, labels = toy.image_inputs()
    backbone, seen = nn.Sequential(nn.Conv2d(3, 4, 8)), []
    backbone[0].register_forward_hook(lambda _, args, out: seen.append((args[0], out.dtype)))
    runtime = Runtime(device="cpu", precision="bfloat16")
    sampler = EpisodeSampler(labels, 3, 1, 3)
    EpisodicTrainer(
        LeadNet(backbone, head), inputs, sampler, Schedule(steps=1), runtime=runtime
    ).fit()
    [(batch, dtype)] = seen
    assert len(batch) == rows and dtype == torch.bfloat16
    assert batch.is_contiguous(memory_format=torch.channels_last)
    assert rows == 12 or not torch.equal(batch[:3], batch[12:])


def test_compiling_changes_neither_keys_nor_weights(monkeypatch):
    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend=backend))
    trainers = [toy.image_trainer(3, runtime={"compile": flag}) for flag in (False, True)]
    for trainer in trainers:
        trainer.fit()
    assert len(graphs) == 1
    toy.assert_same_weights(trainers[0].model, trainers[1].model)


def test_pretraining_learns_from_partly_labelled_rows():
    x, codes = toy.features()
    codes[:300:2, 0] = codes[1:300:2, 1] = -1
    x = torch.cat([x, 3 * torch.randn(600, 16, generator=torch.Generator().manual_seed(0))], 1)
    labels = Labels.from_codes(codes)
    validation = EpisodeSampler(labels, 5, 5, 5, rows=torch.arange(400, 600))
    torch.manual_seed(0)
    history = pretrain(
        nn.Linear(32, 16),
        x,
        labels,
        torch.arange(400),
        Schedule(steps=80, lr=0.03, validations=2),
        validation=validation,
        val_episodes=100,
        runtime=CPU,
    )
    assert history.best_score > history.curves["val/score"][0][1] + 25


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.cuda
@pytest.mark.parametrize("build", [LeadNetHead, LeadNetHead.authors])
def test_a_graph_captured_head_trains_as_the_eager_one(build):
    x, labels = toy.features()
    sampler = EpisodeSampler(labels, 4, 3, 3, batch_size=4)
    trainers = []
    for cuda_graph in (False, True):
        torch.manual_seed(0)
        model = LeadNet(nn.Linear(16, 16), build(16, 2, input_dropout=0.0, map_dropout=0.0))
        runtime = Runtime(device="cuda", precision="float32", cuda_graph=cuda_graph)
        schedule = Schedule(steps=8, optimizer="sgd", validations=2)
        trainers.append(
            EpisodicTrainer(model, x, sampler, schedule, validation=sampler, runtime=runtime)
        )
        assert ("forward" in vars(trainers[-1].objective.head_step)) == cuda_graph
    eager, graphed = (dict(trainer.fit().curves["train/loss"]) for trainer in trainers)
    assert graphed == pytest.approx(eager, rel=1e-4)
    torch.testing.assert_close(
        *(trainer.model.state_dict() for trainer in trainers), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("head", [LeadNetHead(16, 2), LeadNetHead.authors(16, 2), ProtoNetHead(16)])
def test_the_head_step_never_reads_a_value_on_the_host(head):
    """Meta tensors have no values, so whatever would break a CUDA graph raises."""
    step = HeadStep(head, 3, True, "column").to("meta")
    features = torch.empty(2, 3 + 6 + 3, 16, device="meta", requires_grad=True)
    integers = [torch.empty(s, dtype=torch.int64, device="meta") for s in ((2, 3), (2, 6), (2,))]
    step(features, *integers).backward()
    assert features.grad.shape == features.shape
