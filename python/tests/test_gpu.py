"""PyTorch's CUDA tensors, on a real GPU."""

import pytest
import torch
import torch.distributed as dist
from processes import on_ranks
from test_backend import process_group
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no CUDA device")

# About a millisecond of a GPU's clock.
SLOW = 2_000_000


def test_a_send_after_a_slow_kernel_and_a_kernel_after_a_receive_never_see_stale_data(pipes):
    near, far = pipes
    source, target = torch.zeros(2, 500_000, dtype=torch.int32, device="cuda")
    sending, receiving = torch.cuda.Stream(), torch.cuda.Stream()
    torch.cuda.synchronize()
    extremes = []
    for step in range(1000):
        with torch.cuda.stream(sending):
            torch.cuda._sleep(SLOW)
            source.fill_(step)
            sent = near.send({"x": source})
        with torch.cuda.stream(receiving):
            far.recv(into={"x": target})
            # The next message must not land before this has read the last.
            torch.cuda._sleep(SLOW * (step % 2) * 3)
            extremes.append(torch.stack(target.aminmax()))
        sent.wait()
    torch.cuda.synchronize()
    assert torch.stack(extremes).tolist() == [[step, step] for step in range(1000)]


def collectives(_, rank, store, device):
    with process_group(rank, store, size=2):
        strided = torch.full((3, 4), rank + 1.0, device=device).t()
        dist.all_reduce(strided)
        gathered = torch.empty(4, device=device)
        dist.all_gather_into_tensor(gathered, torch.full((2,), float(rank), device=device))
        dist.barrier()
        return strided.unique().tolist(), gathered.tolist()


def test_collectives_fill_cuda_tensors(tmp_path):
    assert on_ranks(2, collectives, tmp_path / "store", "cuda") == [([3], [0, 0, 1, 1])] * 2


def train(_, rank, store, backend, shards, device):
    """The outputs for a fixed input after 20 steps."""
    with process_group(rank, store, size=2, backend=backend):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 4)).to(device)
        if shards:
            fully_shard(model, mesh=dist.DeviceMesh.from_group(dist.group.WORLD, device))
        else:
            model = DistributedDataParallel(model)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        torch.manual_seed(rank)
        for _ in range(20):
            model(torch.randn(32, 64).to(device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            return model(torch.eye(64, device=device)).tolist()


@pytest.mark.parametrize("shards", [False, True], ids=["DDP", "FSDP2"])
def test_training_ends_as_it_does_with_gloo(tmp_path, shards):
    expected = on_ranks(2, train, tmp_path / "gloo", "gloo", False, "cuda")
    ours = on_ranks(2, train, tmp_path / "ours", "tensorduct", shards, "cuda")
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(expected))
