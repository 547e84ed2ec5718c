import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorduct as td
import torch
from processes import Child, free_address, on_ranks


def join(meet, size, rank=None, **options):
    listen = meet if rank == 0 else "127.0.0.1:0"
    return td.Group.join(td.Endpoint(liveness=2), listen, meet, size, rank=rank, **options)


@pytest.fixture
def pair():
    meet = free_address()
    with ThreadPoolExecutor() as pool:
        return list(pool.map(lambda rank: join(meet, 2, rank), range(2)))


def lists(outcome):
    return [np.asarray(tensor).tolist() for tensor in outcome.tensors]


def every_operation(_, rank, meet):
    with join(meet, 3, rank) as group:
        assert (group.rank, group.ranks, group.size, group.is_open) == (rank, [0, 1, 2], 3, True)
        big, small = torch.full((300_000,), float(rank)), np.array([rank + 1])
        assert group.all_reduce(big, op="mean").count == 3 and big.eq(1).all()
        group.reduce({"small": small}, 1, "product")
        assert small[0] == [1, 6, 3][rank]
        group.broadcast([small], 1)
        assert small[0] == 6
        own, parts = np.array(rank), [np.array(10 * rank + to) for to in range(3)]
        assert lists(group.all_gather(own)) == [0, 1, 2]
        assert lists(group.gather(own, 2)) == ([0, 1, 2] if rank == 2 else [])
        assert lists(group.scatter(parts if rank == 1 else [], 1)) == [10 + rank]
        assert lists(group.reduce_scatter(parts)) == [30 + 3 * rank]
        assert lists(group.all_to_all(parts)) == [rank, 10 + rank, 20 + rank]
        receiving = group.start.recv(tag=4)
        group.send(own, (rank + 1) % 3, 4)
        assert receiving.wait().contributors == lists(receiving.wait()) == [(rank - 1) % 3]
        if rank != 1:
            with group.subgroup([2, 0]) as subgroup:
                assert lists(subgroup.all_gather(own)) == [2, 0]
        group.barrier()


def test_every_operation_works_among_three_processes():
    on_ranks(3, every_operation, free_address())


def both(pair, call):
    return [operation.wait() for operation in [call(group.start) for group in pair]]


def test_a_strided_output_is_written_in_place_and_its_gaps_are_not(pair):
    wholes = [np.ones((4, 6)) for _ in pair]
    views = iter([whole[::-1, ::2].T for whole in wholes])
    both(pair, lambda start: start.all_reduce(next(views)))
    assert all(np.array_equal(whole, np.tile([2, 1], (4, 3))) for whole in wholes)


def test_outputs_may_be_interleaved(pair):
    wholes = [np.ones((4, 2)) for _ in pair]
    columns = iter([list(whole.T) for whole in wholes])
    both(pair, lambda start: start.all_reduce(next(columns)))
    assert all((whole == 2).all() for whole in wholes)


def test_a_bad_output_is_named_changes_nothing_and_does_not_count_as_a_call(pair):
    good, frozen = np.ones(4), np.ones(2)
    frozen.flags.writeable = False
    for bad, words in [
        (frozen, "tensor 1: it is read-only"),
        (torch.ones(1).expand(3), "tensor 1: it is expanded"),
        (torch.ones(5).unfold(0, 2, 1), "tensor 1: it is expanded"),
        (good[2:], "tensor 1: it shares memory with tensor 0"),
        (good[::-2], "shares memory with tensor"),
        (1.5, "tensor 1: it is of type float"),
    ]:
        with pytest.raises(td.InvalidInput, match=words):
            pair[0].all_reduce([good, bad])
    with pytest.raises(td.InvalidInput, match='"avg" is not a reduction; use one of sum, mean'):
        pair[0].all_reduce(good, "avg")
    assert good.tolist() == [1] * 4
    assert [outcome.count for outcome in both(pair, lambda start: start.barrier())] == [2, 2]


def test_calls_that_differ_fail_for_both(pair):
    tensors = [np.ones(2, np.float32), np.ones(2, np.float64)]
    for operation in [group.start.all_reduce(own) for group, own in zip(pair, tensors)]:
        with pytest.raises(td.InvalidInput, match=r"f32\[2\].*f64\[2\]"):
            operation.wait()
    assert all(tensor.tolist() == [1, 1] for tensor in tensors)


def test_feedback_keeps_the_errors_of_int8_from_piling_up(pair):
    values = np.random.default_rng(1).standard_normal(1000, np.float32)

    def error(feedbacks):
        total = np.zeros(1000)
        for _ in range(50):
            own = [values.copy() for _ in pair]
            calls = zip(pair, own, feedbacks)
            for operation in [
                g.start.all_reduce(t, encoding="int8", feedback=f) for g, t, f in calls
            ]:
                operation.wait()
            total += own[0]
        return abs(total - 100 * values).mean()

    assert error([td.Feedback(), td.Feedback()]) < error([None, None]) / 5


def test_an_operation_outlives_a_timeout_and_its_callbacks_may_wait_for_others(pair):
    done = threading.Barrier(3)
    first = pair[0].start.barrier()
    with pytest.raises(td.TimedOut):
        first.wait(0.01)
    assert not first.done()
    for group, operation in zip(pair, [first, pair[1].start.barrier()]):
        operation.add_done_callback(lambda group=group: (group.barrier(), done.wait()))
    done.wait(60)
    assert first.done()


def test_a_cancelled_operation_leaves_its_tensor_alone_and_the_members_in_step(pair):
    mine, theirs = np.ones(3), np.ones(3)
    pair[0].start.all_reduce(mine).cancel()
    mine[:] = 7
    pair[1].all_reduce(theirs)
    both(pair, lambda start: start.barrier())
    assert (mine.tolist(), theirs.tolist()) == ([7] * 3, [2] * 3)


def test_a_cancelled_send_reads_its_tensor_no_more(pair):
    mine = np.ones(2 << 20)
    pair[0].start.send(mine, 1).cancel()
    mine[:] = 7
    assert (np.asarray(pair[1].recv(0).tensors[0]) == 1).all()


def join_and_wait(link, meet, size, rank, elastic):
    with join(meet, size, rank, elastic=elastic):
        link.send("joined")
        link.recv()


def test_a_fixed_group_names_the_member_that_died():
    meet = free_address()
    other = Child(join_and_wait, meet, 2, 1, False)
    group = join(meet, 2, 0)
    other.recv()
    other.kill()
    with pytest.raises(td.PeerLost) as caught:
        group.barrier()
    assert (caught.value.rank, caught.value.role, group.is_open) == (1, "member", False)


def newcomer(_, meet):
    weights, step = torch.zeros(100_000), np.zeros(1, np.int64)
    with join(meet, 2, elastic=True) as group:
        assert group.rank is None
        group.sync({"weights": weights, "step": step})
        return weights.sum().item(), step[0], group.all_reduce(np.ones(1)).count


def test_an_elastic_group_outlives_a_member_and_gives_a_newcomer_its_state():
    meet = free_address()
    doomed = Child(join_and_wait, meet, 2, 1, True)
    group = join(meet, 2, 0, elastic=True)
    doomed.recv()
    doomed.kill()
    grad = np.ones(3)
    assert group.all_reduce(grad, op="mean").contributors == [0]
    late = Child(newcomer, meet)
    while not group.sync({"weights": torch.ones(100_000), "step": np.array([9])}).newcomers:
        assert late.process.is_alive()
    assert group.all_reduce(np.ones(1)).count == 2
    group.leave()
    assert late.result() == (100_000, 9, 2)
