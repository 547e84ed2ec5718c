import os
import pickle

import numpy as np
import pytest
import tensorduct as td
import torch
from processes import Child, on_ranks
from tensorduct.graph import EndOfEpoch, Graph, Receiver, Sampler, Sender, Store, StoreServer

SOURCES, DESTINATIONS = np.random.default_rng(1).integers(50, size=(2, 400))


def graph():
    return Graph.from_edges(50, SOURCES, DESTINATIONS)


def check_edges(subgraph):
    """Each edge of each block is the parent's edge with that id, and so is each of the whole."""
    whole = []
    for block in subgraph.blocks:
        sources, destinations = np.asarray(block.edge_index)
        ends = np.asarray(block.sources)[sources], np.asarray(block.destinations)[destinations]
        assert np.array_equal(ends, (SOURCES[block.edge_ids], DESTINATIONS[block.edge_ids]))
        assert np.array_equal(np.asarray(block.sources)[: block.size[1]], block.destinations)
        whole.append(ends)
    assert subgraph.num_edges > 0
    assert np.array_equal(np.asarray(subgraph.nodes)[subgraph.edge_index], np.hstack(whole))


def test_a_graph_gives_back_its_arrays_and_is_not_changed_through_them():
    arrays = graph().to_csr()
    again = Graph.from_csr(*arrays)
    np.from_dlpack(arrays[1])[:] = -1
    assert np.array_equal(again.to_edge_index(), [SOURCES, DESTINATIONS])
    with pytest.raises(td.InvalidInput):
        Graph.from_csr(*arrays)


def test_an_ambiguous_edge_list_names_the_keyword_that_settles_it(tmp_path):
    path = tmp_path / "edges.csv"
    path.write_text("0,1,2,3,4\n1,2,3,4,0\n")
    with pytest.raises(td.InvalidInput, match="set row_per_end"):
        Graph.load(path)
    assert Graph.load(path, row_per_end=True).num_edges == 5


def test_a_subgraph_has_pygs_edge_index_and_can_be_pickled():
    subgraph = Sampler(graph(), [3, -1], seed=1).sample(torch.tensor([4, 7], dtype=torch.int32))
    subgraph = pickle.loads(pickle.dumps(subgraph.with_features(label=np.arange(2))))
    check_edges(subgraph)
    assert subgraph.blocks[1].edge_index.shape == (2, np.isin(DESTINATIONS, [4, 7]).sum())
    assert np.array_equal(subgraph.seeds, [4, 7]) and list(subgraph.features) == ["label"]
    with pytest.raises(td.InvalidInput, match="50"):
        Sampler(graph(), [3]).sample([50])


def test_a_data_loaders_spawned_workers_each_draw_differently():
    sampler = Sampler(graph(), [2, 2], self_loops=False)
    loader = torch.utils.data.DataLoader(
        [3, 4, 5] * 2,
        batch_size=3,
        collate_fn=sampler.sample,
        num_workers=2,
        multiprocessing_context="spawn",
    )
    first, second = loader
    check_edges(first)
    check_edges(second)
    assert not np.array_equal(first.blocks[0].edge_ids, second.blocks[0].edge_ids)


def test_a_data_loader_samples_from_a_list_of_pairs():
    sampler = Sampler(graph(), [2], negatives=1)
    loader = torch.utils.data.DataLoader(
        list(zip(SOURCES[:6], DESTINATIONS[:6])),
        batch_size=3,
        collate_fn=lambda pairs: sampler.sample_edges(*zip(*pairs)),
    )
    ends = [np.asarray(subgraph.seeds)[subgraph.positive_pairs] for subgraph in loader]
    assert np.array_equal(np.hstack(ends), [SOURCES[:6], DESTINATIONS[:6]])


def send_subgraphs(_, rank, address):
    sampler = Sampler(graph(), [4, 4], seed=rank)
    with Sender.connect(td.Endpoint(), address, rank=rank) as sender:
        for epoch in range(2):
            for seed in range(3):
                features = {"x": torch.full((50_000,), epoch)}
                sender.send(0, sampler.sample([10 * rank + seed]).with_features(**features))
            sender.end_epoch()


def test_two_samplers_send_subgraphs_to_a_trainer_an_epoch_at_a_time(endpoint):
    receiver = Receiver.listen(endpoint, "127.0.0.1:0", senders=2, parent_size=(50, 400))
    samplers = [Child(send_subgraphs, rank, receiver.address) for rank in range(2)]
    first = list(receiver.epoch())
    assert sorted(np.asarray(subgraph.seeds)[0] for subgraph in first) == [0, 1, 2, 10, 11, 12]
    *second, last = receiver
    assert last == EndOfEpoch(1) and len(second) == 6
    for subgraph, sender in second:
        check_edges(subgraph)
        assert np.asarray(subgraph.seeds)[0] // 10 == sender
        assert torch.from_dlpack(subgraph.features["x"]).eq(1).all()
    assert [sampler.result() for sampler in samplers] == [None, None]


def share(_link, _rank, name):
    with Store.attach(name) as store:
        assert np.array_equal(store.graph.to_edge_index(), [SOURCES, DESTINATIONS])
        assert np.array_equal(store.feature("weight", "edge").read([7]), [7])
        visits = store.create_zeros("visits", [2], np.int32)
        visits.add([0, 1 + store.rank], np.ones((2, 2), np.int32))
        store.barrier()
        assert sorted(store.feature_names()) == ["feat", "visits"]
        return store.rank, np.asarray(visits.read([0, 1, 2, 3]))[:, 0].tolist()


def test_workers_share_a_graph_and_see_each_others_writes():
    name = f"test-{os.getpid()}"
    features = {
        "node_features": {"feat": torch.ones(50, 4)},
        "edge_features": {"weight": np.arange(400)},
    }
    server = StoreServer.publish(name, graph(), workers=2, **features)
    assert sorted(on_ranks(2, share, name)) == [(0, [2, 1, 1, 0]), (1, [2, 1, 1, 0])]
    server.wait()


def test_sampled_edges_are_left_out_and_their_pairs_reach_a_trainer(endpoint):
    sampler = Sampler(graph(), [-1, -1], negatives=2, negatives_from=range(40, 50))
    receiver = Receiver.listen(endpoint, "127.0.0.1:0", senders=1)
    sender = Sender.connect(endpoint, receiver.address, rank=0)
    sent = sampler.sample_edges(SOURCES[:20], DESTINATIONS[:20])
    sender.send(0, sent)
    links = {frozenset(ends) for ends in zip(SOURCES[:20], DESTINATIONS[:20])}
    for subgraph in [receiver.recv().subgraph, pickle.loads(pickle.dumps(sent))]:
        check_edges(subgraph)
        drawn = np.asarray(subgraph.nodes)[subgraph.edge_index]
        assert links.isdisjoint(frozenset(ends) for ends in drawn.T)
        seeds = np.asarray(subgraph.seeds)
        assert np.array_equal(seeds[subgraph.positive_pairs], [SOURCES[:20], DESTINATIONS[:20]])
        sources, others = seeds[subgraph.negative_pairs]
        assert np.array_equal(sources, SOURCES[:20].repeat(2)) and others.min() >= 40
    with pytest.raises(td.NotFound, match="sample_edges"):
        _ = sampler.sample([1]).positive_pairs


def test_a_weighted_sampler_and_its_copies_draw_no_edge_of_weight_zero():
    weights = np.arange(400) % 2
    for given in [weights, weights / 2, torch.tensor(weights).float(), weights.tolist()]:
        sampler = Sampler(graph(), [2], weights=given)
        for each in [sampler, pickle.loads(pickle.dumps(sampler))]:
            drawn = np.asarray(each.sample(range(50)).blocks[0].edge_ids)
            assert len(drawn) > 50 and weights[drawn].all()
    with pytest.raises(td.InvalidInput, match=r"weights\[1\] is -1"):
        Sampler(graph(), [2], weights=-weights)
    with pytest.raises(td.InvalidInput, match="one for each edge"):
        Sampler(graph(), [2], weights="weight")
    with pytest.raises(td.InvalidInput, match="range"):
        Sampler(graph(), [2], negatives_from=[1, 2])
