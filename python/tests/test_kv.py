import copy

import numpy as np
import pytest
import tensorduct as td
import torch
from processes import Child, on_ranks, serving
from tensorduct.kv import Adam, Client, Normal, Server, Sgd, TableSpec
from tensorduct.torch import Embedding


@pytest.fixture
def server(endpoint, tmp_path):
    return Server.serve(endpoint, "127.0.0.1:0", clients=2, snapshot_dir=tmp_path)


@pytest.fixture
def kv(endpoint, server):
    return Client.connect(endpoint, server.address, rank=0)


def serve(link):
    server = Server.serve(td.Endpoint(), "127.0.0.1:0", clients=2, allow_shutdown=True)
    link.send(server.address)
    server.wait()


def push_and_pull(_, rank, servers):
    with Client.connect(td.Endpoint(), servers, rank=rank) as kv:
        table = kv.create(TableSpec("embed", (6, 3)))
        assert table.shards == {0: range(3), 1: range(3, 6)}
        for _ in range(4):
            table.push(torch.tensor([0, 5, 2 + rank]), torch.ones(3, 3))
        kv.barrier()
        return np.asarray(table.pull([5, 3, 2, 1, 0]))[:, 0].tolist()


def test_two_clients_push_to_a_python_server_and_a_rust_one_and_pull_the_sums():
    python = Child(serve)
    with serving("kv", "serve", "--clients", "2", "--allow-shutdown") as rust:
        servers = [python.recv(), rust]
        assert on_ranks(2, push_and_pull, servers) == [[8, 4, 4, 0, 8]] * 2
        Client.connect(td.Endpoint(), servers).shutdown_servers()
    python.result()


def test_a_table_has_the_values_the_rule_and_the_dtype_that_it_is_given(kv):
    values = torch.arange(4.0, dtype=torch.float64).reshape(2, 2)
    table = kv.create(TableSpec("a", values=values, rule=Sgd(0.5)))
    table.push([1], torch.ones(1, 2, dtype=torch.float64)).wait()
    assert np.asarray(table.pull()).tolist() == [[0, 1], [1.5, 2.5]]
    kv.create(
        TableSpec("b", [9999], torch.bfloat16, init=Normal(3, 0.1), rule=Adam(0.1, beta1=0.5))
    )
    table = kv.table("b")
    assert (table.dtype, table.shape, table.rule) == ("bfloat16", (9999,), Adam(0.1, beta1=0.5))
    assert abs(torch.from_dlpack(table.pull()).float().mean() - 3) < 0.01
    kv.delete("a")
    assert [table.name for table in kv.tables()] == ["b"]


def test_a_bad_push_is_named_and_changes_nothing(kv):
    table = kv.create(TableSpec("t", (2, 2), init=1, refuse_non_finite=True))
    rows = np.ones((1, 2), np.float32)
    for ids, values, words in [
        ([2], rows, "2"),
        ([0], rows.astype(np.float64), "f64"),
        (np.zeros(1), rows, "ids: it is float64"),
        ([0.5], rows, "cannot use ids"),
    ]:
        with pytest.raises(td.InvalidInput, match=words):
            table.push(ids, values)
    with pytest.raises(td.InvalidInput) as caught:
        table.push([0], rows * np.nan).wait()
    assert caught.value.shards == {0: "not_applied"}
    assert np.asarray(table.pull()).tolist() == [[1, 1], [1, 1]]
    with pytest.raises(td.NotFound, match="other"):
        kv.table("other")
    with pytest.raises(td.InvalidInput, match='"adam" is not a rule'):
        kv.create(TableSpec("u", (1,), rule="adam"))


def test_a_barrier_names_who_has_not_come(kv):
    with pytest.raises(td.TimedOut, match="1"):
        kv.barrier(timeout=0.05)


def test_a_snapshot_is_restored_by_a_client_or_by_a_new_server(endpoint, kv, tmp_path):
    table = kv.create(TableSpec("t", (1,), "int32", init=5))
    assert kv.save("run") == 1
    table.push([0], np.ones(1, np.int32))
    assert [np.asarray(table.pull())[0] for table in kv.restore("run")] == [5]
    assert [(saved.name, saved.tables) for saved in kv.snapshots()] == [("run", ["t"])]
    second = Server.serve(endpoint, "127.0.0.1:0", clients=1, snapshot_dir=tmp_path, restore="run")
    assert np.asarray(Client.connect(endpoint, second.address).table("t").pull())[0] == 5


def test_a_shared_table_is_the_same_memory_for_the_server_and_a_client(server, kv):
    own = server.create(TableSpec("t", (3, 2), shared=True))
    kv.table("t").attach().add([1, 1], np.ones((2, 2), np.float32))
    assert (
        np.asarray(own.read([1])).tolist()
        == np.asarray(kv.table("t").pull([1])).tolist()
        == [[2, 2]]
    )


def test_a_client_that_may_only_read_cannot_push(endpoint, server):
    name = endpoint.ping(server.address).peer.key_fingerprint
    guarded = Server.serve(endpoint, "127.0.0.1:0", clients=1, access={name: "read"})
    guarded.create(TableSpec("t", (1,)))
    table = Client.connect(endpoint, guarded.address).table("t")
    with pytest.raises(td.PermissionDenied):
        table.push([0], np.ones(1, np.float32)).wait()
    assert np.asarray(table.pull())[0] == 0


def test_an_embedding_learns_as_pytorchs_own_does(kv):
    torch.manual_seed(1)
    local = torch.nn.Embedding(10, 4)
    optimizer = torch.optim.SGD(local.parameters(), lr=0.1)
    remote = Embedding(kv.create(TableSpec("t", values=local.weight, rule=Sgd(0.1))))
    for _ in range(30):
        ids, target = torch.randint(10, (3, 5)), torch.randn(3, 5, 4)
        for module in [local, remote]:
            loss = (module(ids) - target).square().mean()
            loss.backward(retain_graph=True)
            loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        torch.testing.assert_close(remote(torch.arange(10)), local.weight)


def test_an_embedding_says_why_it_cannot_be_copied(kv):
    module = Embedding(kv.create(TableSpec("t", (5, 2), rule=Sgd(1))))
    assert module([4]).shape == (1, module.embedding_dim) and module.num_embeddings == 5
    with pytest.raises(TypeError, match="weights are in the table 't'"):
        copy.deepcopy(module)


def test_an_embedding_needs_an_optimizer_and_reports_a_push_that_failed(kv):
    with pytest.raises(td.InvalidInput, match="does not take gradients"):
        Embedding(kv.create(TableSpec("plain", (2, 2))))
    module = Embedding(kv.create(TableSpec("t", (2, 2), rule=Sgd(1), refuse_non_finite=True)))
    with pytest.raises(td.InvalidInput, match="NaN"):
        for _ in range(100):
            (module(torch.tensor([0])).sum() * torch.nan).backward()
