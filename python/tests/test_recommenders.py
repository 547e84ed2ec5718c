"""Keyed tables, and schedules of an optimizer's settings."""

import numpy as np
import pytest
import tensorduct as td
import torch
from tensorduct.kv import (
    Adagrad,
    Adam,
    Client,
    Normal,
    OptimizerSettings,
    RowAdagrad,
    Server,
    Sgd,
    TableSpec,
)
from tensorduct.torch import Embedding, EmbeddingOptimizer
from torch.optim import lr_scheduler


@pytest.fixture
def kv(endpoint, tmp_path):
    servers = [
        Server.serve(endpoint, "127.0.0.1:0", clients=1, snapshot_dir=tmp_path) for _ in range(2)
    ]
    yield Client.connect(endpoint, [server.address for server in servers])


def test_a_keyed_table_takes_signed_and_unsigned_ids_as_their_64_bits(kv):
    table = kv.create(TableSpec("t", row_shape=(), init=1))
    top = 2**64 - 1
    for ids in [[top, 3], [-1, 3], np.array([top, 3], np.uint64), torch.tensor([-1, 3])]:
        table.push(ids, torch.ones(2))
    assert np.asarray(table.peek([top, 3, 4])).tolist() == [5, 5, 1]
    assert np.asarray(table.contains([4, top])).tolist() == [False, True]
    table.pull([4])
    assert (np.asarray(table.ids()).tolist(), table.num_rows()) == ([-1, 3, 4], 3)
    assert table.keyed and "row_shape=()" in repr(table)
    with pytest.raises(td.InvalidInput, match="ids"):
        table.pull([2**64])
    with pytest.raises(td.InvalidInput, match="keyed"):
        table.pull()


def test_a_keyed_table_drops_idle_rows_and_refuses_a_push_when_it_is_full(kv):
    spec = TableSpec("t", row_shape=(), expiry_steps=2, max_rows_per_server=2, placement=0)
    table = kv.create(spec)
    for key in range(5):
        table.push([key // 2], torch.ones(1))
    assert np.asarray(table.ids()).tolist() == [1, 2]
    with pytest.raises(td.TooLarge, match="is full"):
        table.push([7], torch.ones(1)).wait()
    for wrong, words in [
        (TableSpec("u", (3,), row_shape=(3,)), "just one of"),
        (TableSpec("u", row_shape=3), "must be a tuple"),
        (TableSpec("u", row_shape=(), expiry_steps=1, expiry_seconds=1), "not both"),
        (TableSpec("u", row_shape=(), expiry_steps=1e3), "expiry_steps must be a whole"),
        (TableSpec("u", (3,), expiry_seconds=1), "only a keyed table"),
    ]:
        with pytest.raises(td.InvalidInput, match=words):
            kv.create(wrong)


def test_an_embedding_makes_rows_only_while_it_trains(kv):
    table = kv.create(TableSpec("t", row_shape=(2,), init=Normal(), rule=Sgd(1)))
    module, ids = Embedding(table), np.array([[2**63, 5], [5, 9]], np.uint64)
    with torch.no_grad():
        first = module(ids)
    assert torch.equal(module.eval()(ids), first) and table.num_rows() == 0
    module.train()(ids).sum().backward()
    torch.testing.assert_close(module(ids), first - torch.tensor([[[1], [2]], [[2], [1]]]))
    assert table.num_rows() == 3


def test_settings_change_and_a_snapshot_keeps_them(kv):
    table = kv.create(TableSpec("t", (4,), rule=Adam(1), decoupled_weight_decay=True))
    table.set_rule(Adam(1, beta1=0.5))
    table.set_rate(0.25)
    table.set_weight_decay(0.125)
    kv.save("run")
    [table] = kv.restore("run")
    assert table.optimizer_settings() == OptimizerSettings(Adam(0.25, beta1=0.5), 0.125, True)
    with pytest.raises(td.InvalidInput, match="cannot become"):
        table.set_rule(Sgd(1))


class TorchRowAdagrad(torch.optim.Optimizer):
    """FBGEMM's formula, which PyTorch itself lacks, for parameters that are one row each."""

    def __init__(self, rows, lr, weight_decay):
        super().__init__(rows, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self):
        [group] = self.param_groups
        for row in (row for row in group["params"] if row.grad is not None):
            gradient = row.grad + group["weight_decay"] * row
            state = self.state[row]
            state["sum"] = state.get("sum", 0) + gradient.square().mean()
            row -= group["lr"] * gradient / (state["sum"].sqrt() + 1e-10)


def cosine(optimizer):
    return lr_scheduler.CosineAnnealingLR(optimizer, 100)


def one_cycle(optimizer):
    """It changes Adam's first beta too."""
    return lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=101)


@pytest.mark.parametrize("keyed", [False, True])
@pytest.mark.parametrize(
    ("rule", "in_pytorch", "schedule"),
    [
        (Sgd, torch.optim.SGD, cosine),
        (Adagrad, torch.optim.Adagrad, cosine),
        (RowAdagrad, TorchRowAdagrad, cosine),
        (Adam, torch.optim.Adam, cosine),
        (Adam, torch.optim.AdamW, one_cycle),
    ],
)
def test_a_schedule_with_weight_decay_gives_pytorchs_rows(kv, keyed, rule, in_pytorch, schedule):
    torch.manual_seed(1)
    ids = torch.randint(-(2**63), 2**63 - 1, (20,)) if keyed else torch.arange(20)
    shape = {"row_shape": (4,)} if keyed else {"shape": (20, 4)}
    decay = {"weight_decay": 0.05, "decoupled_weight_decay": in_pytorch is torch.optim.AdamW}
    table = kv.create(TableSpec("t", init=Normal(), rule=rule(0.1), **shape, **decay))
    remote = Embedding(table)
    # With a parameter for each row, PyTorch too steps only the rows that are touched.
    rows = [row.clone().requires_grad_() for row in torch.from_dlpack(table.peek(ids))]
    optimizers = [in_pytorch(rows, lr=0.1, weight_decay=0.05), EmbeddingOptimizer(remote)]
    schedulers = [schedule(optimizer) for optimizer in optimizers]
    for step in range(100):
        places, target = torch.randint(19, (6,)), torch.randn(6, 4)
        for found in [torch.stack([rows[place] for place in places]), remote(ids[places])]:
            (found - target).square().mean().backward()
        for optimizer, scheduler in zip(optimizers, schedulers):
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
            if step == 50:
                optimizer.load_state_dict(optimizer.state_dict())
                optimizer.param_groups[0]["weight_decay"] = 0.2
    found = torch.from_dlpack(table.peek(ids))
    torch.testing.assert_close(found, torch.stack(rows), rtol=0, atol=2e-6)


def test_an_embedding_optimizer_has_a_group_for_each_table_that_learns(kv):
    rules = [Sgd(0.5), Adam(0.25), "add"]
    tables = [kv.create(TableSpec(str(n), (2, 2), rule=rule)) for n, rule in enumerate(rules)]
    model = torch.nn.ModuleList(Embedding(table, freeze=table.rule == "add") for table in tables)
    assert [group["lr"] for group in EmbeddingOptimizer(model).param_groups] == [0.5, 0.25]
    with pytest.raises(td.InvalidInput, match="no tensorduct Embedding"):
        EmbeddingOptimizer(model[2])
    with pytest.raises(td.InvalidInput, match="the model itself"):
        EmbeddingOptimizer(model.parameters())


def test_a_backward_pass_has_its_optimizers_rate_whatever_the_table_was_set_to_since(kv):
    module = Embedding(kv.create(TableSpec("t", (1, 1), rule=Sgd(1))))
    EmbeddingOptimizer(module).param_groups[0]["lr"] = 0.25
    for _ in range(2):
        module([0]).backward()
        module.table.set_rate(8)
    rows = module.requires_grad_(False)([0])
    assert rows.item() == -0.5 and not rows.requires_grad


def test_a_refused_push_raises_from_the_first_lookup_after_its_answer(kv):
    spec = TableSpec("t", row_shape=(1,), rule=Sgd(1), max_rows_per_server=1, placement=0)
    module = Embedding(kv.create(spec))
    module([1, 2]).sum().backward()
    module.table.set_rate(1).wait()
    with pytest.raises(td.TooLarge, match="is full"):
        module([1])
