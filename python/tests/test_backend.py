"""The torch.distributed backend."""

import contextlib
import os
import sys
from datetime import timedelta

import pytest
import tensorduct as td
import torch
import torch.distributed as dist
from processes import Child, on_ranks, run
from tensorduct.torch import Int8State, int8_hook
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

SIZE = 3


@contextlib.contextmanager
def process_group(rank, store, size=SIZE, backend="tensorduct", **options):
    os.environ["TENSORDUCT_ADDRESS"] = "127.0.0.1"
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group(backend, f"file://{store}", rank=rank, world_size=size, **options)
    yield
    dist.destroy_process_group()


def full(value, *shape, **options):
    return torch.full(shape or (2,), value, **options)


def firsts(tensors):
    return [tensor.flatten()[0].item() for tensor in tensors]


def collectives(_, rank, store):
    with process_group(rank, store):
        ops = dist.ReduceOp
        results = {ops.SUM: 6, ops.AVG: 2, ops.PRODUCT: 6, ops.MIN: 1, ops.MAX: 3, ops.BXOR: 0}
        for op, expected in results.items():
            dist.all_reduce(own := full(rank + 1), op)
            assert own.tolist() == [expected] * 2
        dist.reduce(own := full(rank + 1), 1)
        assert own[0] == [1, 6, 3][rank]
        dist.broadcast(own := full(rank * 1j), 2)
        assert own[0] == 2j

        dist.all_gather(outputs := [full(9) for _ in range(SIZE)], full(rank))
        assert firsts(outputs) == [0, 1, 2]
        dist.all_gather(outputs := [full(9, size) for size in (1, 2, 3)], full(rank, rank + 1))
        assert torch.cat(outputs).tolist() == [0, 1, 1, 2, 2, 2]
        dist.all_gather_into_tensor(output := full(9, 6), full(rank))
        assert output.tolist() == [0, 0, 1, 1, 2, 2]
        dist.gather(full(rank), outputs := [full(9) for _ in range(SIZE * (rank == 1))] or None, 1)
        assert rank != 1 or firsts(outputs) == [0, 1, 2]

        parts = [full(10 * rank + to) for to in range(SIZE)]
        dist.scatter(own := full(9), parts if rank == 2 else None, 2)
        assert own[0] == 20 + rank
        dist.reduce_scatter(own, parts)
        assert own[0] == 30 + 3 * rank
        dist.reduce_scatter_tensor(own, torch.cat(parts), ops.MAX)
        assert own[0] == 20 + rank
        dist.all_to_all(outputs := [full(9) for _ in range(SIZE)], parts)
        assert firsts(outputs) == [rank, 10 + rank, 20 + rank]
        output = full(9, SIZE * rank, 2)
        dist.all_to_all_single(output, full(rank, 3, 2), [rank] * SIZE, [0, 1, 2])
        assert output[:, 0].tolist() == sorted([0, 1, 2] * rank)

        sparse = torch.eye(SIZE)[rank].add(torch.tensor([1.0, 0, 0])).to_sparse()
        dist.all_reduce(sparse)
        assert sparse.to_dense().tolist() == [4, 1, 1]
        dist.all_gather_object(objects := [None] * SIZE, {"rank": rank})
        assert objects == [{"rank": other} for other in range(SIZE)]


def test_every_collective_gives_the_right_result(tmp_path):
    on_ranks(SIZE, collectives, tmp_path / "store")


def corners(_, rank, store):
    with process_group(rank, store):
        whole = torch.ones(2, 4)
        dist.all_reduce(whole.T[::2])
        assert whole.tolist() == [[3, 1, 3, 1]] * 2
        dist.all_gather_into_tensor(output := torch.zeros(2, SIZE).T, full(float(rank), 1, 2))
        assert output.tolist() == [[0, 0], [1, 1], [2, 2]]
        with torch.inference_mode():
            outputs = [torch.zeros(1) for _ in range(SIZE)]
            dist.all_gather(outputs, torch.ones(1), async_op=True)
        # Nobody waits for that one, but it is done once a barrier is.
        dist.barrier()
        assert firsts(outputs) == [1, 1, 1]
        dist.all_reduce(parameter := nn.Parameter(torch.ones(1)))
        assert parameter.item() == 3
        dist.all_reduce(torch.empty(0))

        if rank == 0:
            for call, words in [
                (lambda: dist.all_reduce(torch.ones(1).expand(2)), "expanded"),
                (lambda: dist.all_gather_into_tensor(torch.ones(5), torch.ones(2)), "5 elements"),
                (lambda: dist.all_gather_into_tensor(full(1, 3), torch.ones(1)), "dtype"),
            ]:
                with pytest.raises(RuntimeError, match=words):
                    call()
        with pytest.raises(RuntimeError, match=r"f32\[1\].*f32\[2\]"):
            dist.all_reduce(torch.ones(1 + rank // 2), async_op=True).get_future().wait()
        dist.barrier()


def test_strided_outputs_modes_and_mistakes(tmp_path):
    on_ranks(SIZE, corners, tmp_path / "store")


def messages(_, rank, store):
    with process_group(rank, store):
        after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
        # All receive first, and the message is too large to be sent unasked.
        received = torch.zeros(3_000_000)
        calls = [(dist.irecv, received, before), (dist.isend, full(rank + 0.0, 3_000_000), after)]
        for work in dist.batch_isend_irecv([dist.P2POp(*call) for call in calls]):
            work.wait()
        assert received.eq(before).all()
        if rank == 0:
            assert sorted(dist.recv(full(9), tag=5) for _ in range(2)) == [1, 2]
        else:
            dist.send(full(rank), 0, tag=5)

        pair = dist.new_group([0, 2])
        if rank != 1:
            dist.all_reduce(own := full(rank + 1), group=pair)
            assert own[0] == 4
        if torch.__version__ >= "2.16":
            dist.monitored_barrier()
            if rank != 2:
                words = ["Rank 2 failed to pass", "received errors"][rank]
                with pytest.raises(RuntimeError, match=words):
                    dist.monitored_barrier(timeout=timedelta(seconds=1))
        dist.barrier()
    with process_group(rank, f"{store}-again"):
        dist.barrier()


def test_messages_subgroups_and_a_second_start(tmp_path):
    on_ranks(SIZE, messages, tmp_path / "store")


def new_model():
    torch.manual_seed(1)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64), nn.Linear(64, 1))


def train(model, ranks):
    """Takes 20 steps on the batches of `ranks`."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(20):
        seeds = [torch.Generator().manual_seed(step * 10 + rank) for rank in ranks]
        inputs = torch.cat([torch.randn(8, 16, generator=seed) for seed in seeds])
        (model(inputs) - inputs[:, :1]).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    whole = [p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()]
    return nn.utils.parameters_to_vector(whole).detach()


def ddp(_, rank, store, backend):
    with process_group(rank, store, backend=backend):
        hooks = {"plain": None}
        if backend == "tensorduct":
            low_rank = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
            hooks["f16"] = (None, default_hooks.fp16_compress_hook)
            hooks["int8"] = (Int8State(), int8_hook)
            hooks["low rank"] = (low_rank, powerSGD_hook.powerSGD_hook)
        results = {}
        for name, hook in hooks.items():
            # PowerSGD's callbacks start collectives, whose order is certain only with one bucket.
            size = 25 if name == "low rank" else 0.01
            model = DistributedDataParallel(new_model(), bucket_cap_mb=size)
            if hook:
                model.register_comm_hook(*hook)
            results[name] = train(model, [rank]).tolist()
        return results


def test_ddp_learns_gloos_weights_and_with_its_hooks_nearly_those(tmp_path):
    ours = on_ranks(SIZE, ddp, tmp_path / "ours", "tensorduct")
    gloo = torch.tensor(on_ranks(SIZE, ddp, tmp_path / "gloo", "gloo")[0]["plain"])
    assert ours[0] == ours[1] == ours[2]
    errors = {name: (torch.tensor(weights) - gloo).abs().max() for name, weights in ours[0].items()}
    assert errors["plain"] < 1e-6 < errors["int8"] < 1e-3, errors
    assert errors["f16"] < 1e-3 and errors["low rank"] < 0.05, errors


def fsdp(_, rank, store):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    with process_group(rank, store, size=4):
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("replicate", "shard"))
        model = new_model()
        for module in [model[0], model[2], model]:
            fully_shard(module, mesh=mesh)
        torch.testing.assert_close(train(model, [rank]), train(new_model(), range(4)))


def test_fsdp2_on_a_mesh_learns_what_one_process_does(tmp_path):
    on_ranks(4, fsdp, tmp_path / "store")


def until_a_rank_dies(link, rank, store):
    with process_group(rank, store, size=2):
        model = DistributedDataParallel(new_model())
        link.send("ready")
        if rank == 1:
            link.recv()
        with pytest.raises(RuntimeError, match="rank 1"):
            model(torch.ones(16)).backward()
        with pytest.raises(td.PeerLost):
            dist.barrier()


def test_a_rank_that_dies_fails_ddps_backward_pass_and_is_named(tmp_path):
    ranks = [Child(until_a_rank_dies, rank, tmp_path / "store") for rank in range(2)]
    assert [child.recv() for child in ranks] == ["ready"] * 2
    ranks[1].kill()
    ranks[0].result()


def bad_environment(_link, _rank, store):
    for name, value, words in [
        ("TENSORDUCT_PORTS", "80", "must be a range"),
        ("TENSORDUCT_TCP", "sure", "must be 0 or 1"),
        ("TENSORDUCT_KEY_FILE", "", "set TENSORDUCT_KEY_FILE"),
    ]:
        with pytest.MonkeyPatch.context() as patch, pytest.raises(td.Error, match=words):
            patch.setenv(name, value)
            with process_group(0, f"{store}-{name}", size=1):
                pass


def test_a_bad_setting_or_a_missing_key_is_named(tmp_path):
    on_ranks(1, bad_environment, tmp_path / "store")


def join_after_an_attempt_that_failed(link, rank, store):
    os.environ["TENSORDUCT_ADDRESS"] = "127.0.0.1"
    options = {"store": dist.FileStore(str(store), -1), "rank": rank, "world_size": 2}
    if link.recv() == "alone":
        with pytest.raises(td.TimedOut, match=r"the ranks \[1\] did not join"):
            dist.init_process_group("tensorduct", timeout=timedelta(seconds=0.2), **options)
        return None
    dist.init_process_group("tensorduct", **options)
    dist.all_reduce(total := torch.ones(1))
    dist.destroy_process_group()
    return total.item()


def test_ranks_that_restart_are_not_misled_by_what_is_left_in_the_store(tmp_path):
    for word, ranks in [("alone", [0]), ("together", [1, 0]), ("together", [0, 1])]:
        children = [Child(join_after_an_attempt_that_failed, n, tmp_path / "store") for n in ranks]
        for child in children:
            child.link.send(word)
        assert [child.result() for child in children] in ([None], [2, 2])


SCRIPT = """
import os, torch, torch.distributed as dist
if torch.__version__ < "2.16":
    import tensorduct.torch
dist.init_process_group("tensorduct")
dist.all_reduce(total := torch.ones(1))
links = {os.path.realpath(f"/proc/self/fd/{fd}").partition("socket:")[2] for fd in range(999)}
sockets = [line.split() for line in open("/proc/net/udp").readlines()[1:]]
ports = [int(fields[1][-4:], 16) for fields in sockets if f"[{fields[9]}]" in links]
assert ports and all(21000 <= port <= 21099 for port in ports), ports
os.write(1, f"{total.item()} ".encode())
"""


def test_under_torchrun_one_word_is_enough_and_the_ports_are_confined(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    launch = (
        "--nproc-per-node=2 --rdzv-backend=c10d --rdzv-endpoint=127.0.0.1:0 --local-addr=127.0.0.1"
    )
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        *launch.split(),
        tmp_path / "train.py",
    ]
    environment = os.environ | {"TENSORDUCT_PORTS": "21000-21099"}
    done = run(command, env=environment)
    assert (done.returncode, done.stdout) == (0, "2.0 2.0 "), done.stderr


def test_the_int8_hook_asks_for_its_state():
    with pytest.raises(td.InvalidInput, match="pass an Int8State"):
        int8_hook(None, None)
