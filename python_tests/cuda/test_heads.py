"""A whole training step of each head on the CUDA kernels: its values, streams and graphs."""

import pytest
import torch
from torch.testing import assert_close

from leadnet_ext import ops

from ..nn.conftest import BUILDERS, build, rows

each_head = pytest.mark.parametrize("name", BUILDERS)


class Step:
    """The loss and gradients of a head on a batch of episodes whose rows can be replaced."""

    def __init__(self, name, device, training=False):
        self.head = build(name).to(device).train(training)
        self.support, self.query = (rows(2, n).to(device).requires_grad_() for n in (9, 6))
        self.labels = torch.arange(9, device=device) % 3

    def __call__(self):
        loss = self.head.loss(self.support, self.labels, self.query, self.labels[:6], n_way=3)
        leaves = [self.support, self.query, *(p for p in self.head.parameters() if p.requires_grad)]
        return loss.detach(), *torch.autograd.grad(loss, leaves, materialize_grads=True)

    def rows(self):
        return self.support.detach().clone(), self.query.detach().clone()

    @torch.no_grad()
    def replace(self, support, query):
        self.support.copy_(support)
        self.query.copy_(query)

    def captured(self):
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            self()
        with torch.cuda.graph(graph, stream=stream):
            results = self()

        def replay():
            graph.replay()
            return tuple(x.clone() for x in results)

        return replay


@each_head
@pytest.mark.parametrize("training", [False, True])
def test_a_step_matches_the_reference(cuda_kernels, name, training):
    step = Step(name, cuda_kernels, training)
    torch.manual_seed(1)
    found = step()
    torch.manual_seed(1)
    with ops.use_reference():
        assert_close(found, step())


@each_head
def test_streams_other_than_the_default(gpu, name):
    step, stream = Step(name, gpu), torch.cuda.Stream()
    expected, original = step(), step.rows()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # fills this stream's memory cache, so nothing below waits
        step()
    torch.cuda.synchronize()
    step.replace(*(x * torch.nan for x in original))
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(500_000_000)  # a kernel on any other stream would now read NaN
        step.replace(*original)
        found = step()
    stream.synchronize()
    assert_close(found, expected)


def test_streams_of_a_second_gpu(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_close(Step("authors", "cuda:1")(), Step("authors", "cuda:0")(), check_device=False)


@each_head
def test_graphs_replay_on_new_rows(gpu, name):
    """Capture fails on any host synchronisation, so this also shows that there is none."""
    step = Step(name, gpu)
    replay = step.captured()
    step.replace(rows(2, 9), rows(2, 6))
    assert_close(replay(), step())


def test_graphs_draw_a_new_dropout_mask(gpu):
    replay = Step("authors", gpu, training=True).captured()
    first, second = replay()[0], replay()[0]
    assert first.isfinite() and second.isfinite() and first != second
