"""PyTorch's CUDA tensors, on a real GPU."""

import pytest
import tensorduct as td
import test_backend
import test_diloco
import torch
import torch.distributed as dist
from processes import free_address, on_ranks
from tensorduct.torch import Embedding, Int8State, int8_hook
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


@pytest.mark.parametrize("shared_memory", [False, True])
def test_tensors_of_any_dtype_size_and_offset_cross_bit_for_bit(shared_memory):
    dtypes = [torch.uint8, torch.bfloat16, torch.float8_e4m3fn, torch.float32, torch.int64]
    with td.Endpoint(shared_memory=shared_memory) as endpoint:
        listener = endpoint.listen("127.0.0.1:0")
        near, far = endpoint.connect(listener.address), listener.accept()
        for dtype in dtypes:
            for count in [0, 1, 1000, 3_000_001]:
                size = (count + 1) * dtype.itemsize
                bits = torch.randint(256, (size,), dtype=torch.uint8, device="cuda")
                source = bits.view(dtype)[1:]
                target = torch.zeros_like(bits)
                near.send({"x": source})
                far.send(far.recv())
                near.recv(into={"x": target.view(dtype)[1:]})
                assert torch.equal(target[dtype.itemsize :], bits[dtype.itemsize :])
                assert not target[: dtype.itemsize].any()


def test_a_tensor_that_is_dropped_after_its_send_is_not_used_again_before_it_has_gone(pipes):
    near, far = pipes
    for step in range(20):
        torch.cuda._sleep(SLOW)
        near.send({"x": torch.full((20_000,), step, device="cuda")})
        torch.full((20_000,), -1, device="cuda")
    for step in range(20):
        assert torch.from_dlpack(far.recv()["x"]).unique().tolist() == [step]


def test_calls_and_tables_take_and_fill_cuda_tensors(endpoint):
    values = torch.randn(300_000, 2, device="cuda")
    target = torch.zeros_like(values)
    server = td.rpc.serve(endpoint, "127.0.0.1:0", {"echo": lambda request: request})
    td.rpc.Client(endpoint, server.address).call("echo", {"x": values}, into=[target])
    assert torch.equal(target, values)

    stores = [td.kv.Server.serve(endpoint, "127.0.0.1:0", clients=1) for _ in range(2)]
    tables = td.kv.Client.connect(endpoint, [store.address for store in stores], rank=0)
    table = tables.create(td.kv.TableSpec("t", values.shape, rule=td.kv.Sgd(1.0)))
    ids = torch.arange(len(values))
    table.push(ids, -values)
    table.pull(ids, into=target.zero_())
    assert torch.equal(target, values)

    Embedding(table)(torch.tensor([5, 5, 7], device="cuda")).sum().backward()
    table.pull(ids, into=target)
    torch.testing.assert_close((values - target)[5:8, 0].cpu(), torch.tensor([2.0, 0, 1]))


def on_the_gpu(link, rank, function, *args):
    torch.set_default_device("cuda")
    return function(link, rank, *args)


def test_every_collective_gives_the_right_result(tmp_path):
    on_ranks(test_backend.SIZE, on_the_gpu, test_backend.collectives, tmp_path / "store")


def after_slow_kernels(_, rank, store):
    with process_group(rank, store, size=2), torch.cuda.stream(torch.cuda.Stream()):
        dense, strided = torch.zeros(1000, 300), torch.zeros(300, 1000).t()
        gathered = torch.zeros(2000, 300)
        seen = []
        for step in range(100):
            torch.cuda._sleep(SLOW)
            works = [dist.all_reduce(t.fill_(step + rank), async_op=True) for t in (dense, strided)]
            works.append(
                dist.all_gather_into_tensor(gathered, torch.full_like(dense, step), async_op=True)
            )
            for work in works:
                work.wait()
            # The next step's results must not land before these are read.
            torch.cuda._sleep(SLOW * (step % 2) * 3)
            seen.append(torch.stack([x for t in (dense, strided, gathered) for x in t.aminmax()]))
        assert torch.stack(seen).tolist() == [[2 * n + 1] * 4 + [n] * 2 for n in range(100)]


def test_collectives_keep_to_the_order_of_the_callers_stream(tmp_path):
    on_ranks(2, on_the_gpu, after_slow_kernels, tmp_path / "store")


def as_two_sites(_, rank, store):
    with process_group(rank, store, size=2, backend="nccl"):
        within_site, _ = dist.new_subgroups(1)
        between_sites = dist.new_group(backend="tensorduct")
        own = torch.full((1000,), rank + 1.0)
        dist.all_reduce(own, group=within_site)
        dist.all_reduce(own, group=between_sites)
        dist.broadcast(own, rank, group=within_site)
        return own.unique().tolist()


def test_it_is_the_group_between_sites_while_nccl_is_the_group_within_one(tmp_path):
    assert on_ranks(2, on_the_gpu, as_two_sites, tmp_path / "store") == [[3]] * 2


def four_rounds_of_diloco(_, site, addresses, device):
    model, optimizer = test_diloco.new_model(site)
    with test_diloco.start(site, addresses, model.to(device), optimizer) as diloco:
        while diloco.step < 12:
            model(torch.randn(16, 4).to(device)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    return model[2].weight.tolist()


def test_diloco_ends_as_it_does_on_the_cpu():
    expected = on_ranks(2, four_rounds_of_diloco, [free_address(), free_address()], "cpu")
    ours = on_ranks(2, four_rounds_of_diloco, [free_address(), free_address()], "cuda")
    assert ours[0] == ours[1]
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(expected))


def train(_, rank, store, backend, way):
    """The outputs for a fixed input after 20 steps."""
    with process_group(rank, store, size=2, backend=backend):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(64, 512), nn.Tanh(), nn.Linear(512, 4))
        if way == "FSDP2":
            fully_shard(model, mesh=dist.DeviceMesh.from_group(dist.group.WORLD, "cuda"))
        else:
            model = DistributedDataParallel(model)
        if way == "int8":
            model.register_comm_hook(Int8State(), int8_hook)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        torch.manual_seed(rank)
        for _ in range(20):
            model(torch.randn(32, 64)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            return model(torch.eye(64)).tolist()


@pytest.mark.parametrize("way, tolerance", [("DDP", 1e-6), ("FSDP2", 1e-6), ("int8", 1e-3)])
def test_training_ends_as_it_does_with_gloo(tmp_path, way, tolerance):
    expected = on_ranks(2, on_the_gpu, train, tmp_path / "gloo", "gloo", "DDP")
    ours = on_ranks(2, on_the_gpu, train, tmp_path / "ours", "tensorduct", way)
    torch.testing.assert_close(torch.tensor(ours), torch.tensor(expected), rtol=0, atol=tolerance)
