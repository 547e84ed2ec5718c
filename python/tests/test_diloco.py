import os
import signal

import pytest
import tensorduct as td
import torch
from processes import Child, free_address, on_ranks
from tensorduct.torch import DiLoCo
from torch import nn


def new_model(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(4, 300), nn.BatchNorm1d(300), nn.Linear(300, 1))
    model[0].bias.requires_grad_(False)
    return model, torch.optim.SGD(model.parameters(), lr=0.002)


def take_step(model, optimizer, seed):
    inputs = torch.randn(16, 4, generator=torch.Generator().manual_seed(seed))
    loss = (model(inputs) - inputs[:, :1]).square().mean()
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return loss.item()


def values(model):
    return {name: tensor.tolist() for name, tensor in model.state_dict().items()}


def start(site, addresses, model, optimizer, **options):
    options |= {"endpoint": td.Endpoint(liveness=2), "inner_steps": 3, "rank": site}
    size = len(addresses)
    return DiLoCo(model, optimizer, listen=addresses[site], meet=addresses, size=size, **options)


def four_rounds(_, site, addresses):
    model, optimizer = new_model(site)
    with start(site, addresses, model, optimizer) as diloco:
        while diloco.step < 12:
            take_step(model, optimizer, diloco.step * 2 + site)
    return values(model)


def test_the_outer_step_is_pytorchs_nesterov_sgd_on_the_mean_of_the_moves():
    first, second = on_ranks(2, four_rounds, [free_address() for _ in range(2)])
    assert first == second

    shared, _ = new_model(0)
    outer = torch.optim.SGD(shared.parameters(), lr=0.7, momentum=0.9, nesterov=True)
    for done in range(0, 12, 3):
        sites = [new_model(0) for _ in range(2)]
        for site, (model, optimizer) in enumerate(sites):
            model.load_state_dict(shared.state_dict())
            for step in range(done, done + 3):
                take_step(model, optimizer, step * 2 + site)
        for own, *moved in zip(shared.parameters(), *(model.parameters() for model, _ in sites)):
            own.grad = (own - sum(moved) / 2).detach()
        outer.step()
        shared[1].running_mean.copy_(sites[0][0][1].running_mean)
    for name in ["0.weight", "0.bias", "1.running_mean", "2.weight"]:
        torch.testing.assert_close(torch.tensor(first[name]), shared.state_dict()[name])


def until_all_are_back(link, site, addresses, fault):
    """Site 2 stops itself at step 7. The training ends with a round that it has come back for."""
    model, optimizer = new_model(site + 10 * bool(fault))
    with start(site, addresses, model, optimizer, encoding="int8") as diloco:
        while diloco.step < 30 or diloco.group.size < 3 or diloco.step % 3:
            if fault and diloco.step == 7:
                link.send("stopping")
                os.kill(os.getpid(), fault)
            if site == 0 and diloco.step == 30:
                link.send("going on without it")
            take_step(model, optimizer, diloco.step * 3 + site)
        return diloco.step, values(model)


@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP])
def test_a_site_that_dies_or_freezes_catches_up_and_all_end_with_the_same_bits(fault):
    addresses = [free_address() for _ in range(3)]
    sites = [Child(until_all_are_back, n, addresses, fault if n == 2 else 0) for n in range(3)]
    try:
        assert sites[2].recv() == "stopping"
        while sites[0].recv() != "going on without it":
            pass
        if fault == signal.SIGKILL:
            sites[2] = Child(until_all_are_back, 2, addresses, 0)
        else:
            os.kill(sites[2].process.pid, signal.SIGCONT)
        first, second, third = [site.result() for site in sites]
        assert first == second == third and first[0] > 30
    finally:
        for site in sites:
            site.kill()


def late_or_early(link, site, addresses):
    """Site 0 founds the group alone. Each gives its optimizer's state as site 1 joins."""
    model, _ = new_model(site)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.001 * (site + 1))
    options = {"listen": addresses[site], "meet": addresses[:site], "size": 1, "inner_steps": 3}
    with DiLoCo(model, optimizer, may_found=site == 0, **options) as diloco:
        while diloco.group.size < 2 and site == 0:
            take_step(model, optimizer, diloco.step)
            if diloco.step == 3:
                link.send("training")
        state = optimizer.state_dict()["state"].values()
        state = [{key: value.tolist() for key, value in own.items()} for own in state]
        return state, optimizer.param_groups[0]["lr"]


def test_a_newcomer_starts_from_a_members_optimizer_state_and_keeps_its_settings():
    addresses = [free_address() for _ in range(2)]
    sites = [Child(late_or_early, 0, addresses)]
    try:
        assert sites[0].recv() == "training"
        sites.append(Child(late_or_early, 1, addresses))
        (given, _), (taken, rate) = [site.result() for site in sites]
        assert given == taken and taken[0]["step"] >= 3 and rate == 0.002
    finally:
        for site in sites:
            site.kill()


def resume(_, site, addresses, state):
    model, optimizer = new_model(site)
    with start(site, addresses, model, optimizer, state=state if site == 1 else None) as diloco:
        return diloco.step, model[2].weight.tolist()


def test_founders_start_from_the_checkpoint_that_has_got_furthest():
    model, optimizer = new_model(5)
    with start(0, [free_address()], model, optimizer) as diloco:
        for step in range(4):
            take_step(model, optimizer, step)
        diloco.outer_step()
        state = diloco.state_dict()
    addresses = [free_address() for _ in range(2)]
    assert on_ranks(2, resume, addresses, state) == [(4, model[2].weight.tolist())] * 2
    other = nn.Linear(1, 1)
    with pytest.raises(td.InvalidInput, match="not that of a DiLoCo with this model"):
        start(0, addresses, other, torch.optim.SGD(other.parameters()), state=state)
    with pytest.raises(td.InvalidInput, match="none of the model's parameters"):
        start(0, addresses, other, optimizer)


def end_unevenly(_, site, addresses):
    model, optimizer = new_model(0)
    with start(site, addresses, model, optimizer) as diloco:
        for step in range(site + 1):
            take_step(model, optimizer, step)
        diloco.outer_step()
        return diloco.step


def test_sites_agree_on_the_step_after_a_round_of_different_lengths():
    assert on_ranks(2, end_unevenly, [free_address() for _ in range(2)]) == [2, 2]


def test_what_a_bfloat16_model_rounds_away_does_not_count_as_a_move():
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    state = {"weights": torch.tensor([1.001]), "momentum": torch.zeros(1), "step": torch.tensor(0)}
    optimizer = torch.optim.SGD(model.parameters())
    with start(0, [free_address()], model, optimizer, state=state) as diloco:
        diloco.outer_step()
        assert diloco.state_dict()["weights"] == state["weights"]
