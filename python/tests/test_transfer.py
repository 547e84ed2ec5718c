import numpy as np
import pytest
import tensorduct as td
import torch
from processes import free_address
from safetensors.torch import load_file, save_file
from tensorduct.transfer import Receiver, Sender


def test_a_folder_reaches_a_receiver_that_listens_and_one_that_dials(endpoint, tmp_path):
    (tmp_path / "model").mkdir()
    weights = {"w": torch.randn(500, 500)}
    save_file(weights, tmp_path / "model/model.safetensors")
    with Receiver.listen(endpoint, "127.0.0.1:0") as receiver:
        with Sender.dial(endpoint, tmp_path / "model", receiver.address) as sender:
            incoming = receiver.accept()
            assert (incoming.items, incoming.is_tensors) == (1, False)
            summary = incoming.save(tmp_path / "copy")
            assert sender.finish() == [td.transfer.Outcome(receiver.address, summary, None)]
        assert summary.bytes_sent == summary.bytes == sender.progress.done == incoming.progress.done
        with pytest.raises(td.Closed, match="taken"):
            incoming.save(tmp_path / "again")
    assert torch.equal(load_file(tmp_path / "copy/model.safetensors")["w"], weights["w"])

    with Sender.listen(endpoint, str(tmp_path / "model"), "127.0.0.1:0") as sender:
        summary = Receiver.dial(endpoint, sender.address).accept().save(tmp_path / "copy")
    assert (summary.bytes_sent, summary.bytes_reused) == (0, summary.bytes)


def test_a_trainer_refreshes_a_servers_weights_with_the_values_that_changed(endpoint):
    torch.manual_seed(1)
    trainer, server = (torch.nn.Linear(1000, 1000).bfloat16() for _ in range(2))
    server.load_state_dict(trainer.state_dict())
    base = {name: value.clone() for name, value in trainer.state_dict().items()}
    with torch.no_grad():
        trainer.weight[torch.rand(1000, 1000) < 0.01] *= 1.01

    receiver = Receiver.listen(endpoint, "127.0.0.1:0")
    with Sender.dial(endpoint, trainer.state_dict(), [receiver.address], base=base):
        tensors, summary = receiver.accept().tensors(held=server.state_dict())
    assert torch.equal(server.weight, base["weight"])
    server.load_state_dict({name: torch.from_dlpack(value) for name, value in tensors.items()})
    assert torch.equal(server.weight, trainer.weight)
    assert 0 < summary.bytes_sent < 0.02 * summary.bytes
    # A tensor that did not change is a copy all the same.
    torch.from_dlpack(tensors["bias"]).zero_()
    assert torch.equal(server.bias, trainer.bias)


def test_each_receiver_has_its_own_outcome():
    endpoint = td.Endpoint(connect_timeout=0.5)
    good, strict = (Receiver.listen(endpoint, "127.0.0.1:0", max_bytes=most) for most in (80, 79))
    absent = free_address()
    sender = Sender.dial(endpoint, {"x": np.zeros(10)}, [good.address, strict.address, absent])
    good.accept().tensors()
    with pytest.raises(td.TooLarge, match="limit of 79"):
        strict.accept()
    errors = {outcome.receiver: type(outcome.error) for outcome in sender}
    assert errors == {good.address: type(None), strict.address: td.TooLarge, absent: td.Unreachable}
    with pytest.raises(td.TooLarge):
        sender.finish()


def test_mistakes_are_named(endpoint, tmp_path):
    receiver = Receiver.listen(endpoint, "127.0.0.1:0")
    with pytest.raises(td.TimedOut, match="a sender"):
        receiver.accept(timeout=0.01)
    with pytest.raises(td.NotFound, match="absent"):
        td.transfer.send(endpoint, tmp_path / "absent", receiver.address)
    with pytest.raises(td.NotFound, match="absent"):
        receiver.check_destination(tmp_path / "absent/copy")
    with pytest.raises(td.InvalidInput, match="the base is a folder"):
        td.transfer.send(endpoint, {"x": np.zeros(1)}, receiver.address, base=tmp_path)
    with pytest.raises(td.InvalidInput, match="max_bytes"):
        Receiver.listen(endpoint, "127.0.0.1:0", max_bytes=-1)
    with pytest.raises(td.Refused, match="not now"), Sender.dial(endpoint, {}, receiver.address):
        receiver.accept().refuse("not now")


def test_tcp_is_used_only_if_the_server_accepts_it():
    client = td.Endpoint(connect_over="tcp", connect_timeout=0.5)
    listeners = [td.Endpoint(accept_tcp=tcp).listen("127.0.0.1:0") for tcp in (True, False)]
    assert client.ping(listeners[0].address).stats.carrier == "tcp"
    assert td.Endpoint().ping(listeners[0].address).stats.carrier == "udp"
    with pytest.raises(td.Unreachable, match="TCP"):
        client.ping(listeners[1].address)
    with pytest.raises(td.InvalidInput, match="udp or tcp"):
        td.Endpoint(connect_over="quic")


@pytest.mark.parametrize(
    "name", ["complex64", "float8_e8m0fnu", "float8_e4m3fnuz", "float4_e2m1fn_x2"]
)
def test_dtypes_that_are_only_carried_keep_their_bits(pipes, name):
    sent = torch.arange(32, dtype=torch.uint8).reshape(2, 16).view(getattr(torch, name))
    pipes[0].send({"x": sent})
    got = torch.from_dlpack(pipes[1].recv()["x"])
    assert (got.dtype, got.shape) == (sent.dtype, sent.shape)
    assert torch.equal(got.view(torch.uint8), sent.view(torch.uint8))
