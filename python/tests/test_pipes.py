import asyncio
import pickle
import socket
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
import tensorduct as td
import tensorduct.aio
from processes import Child, free_address, serving


def test_the_rust_command_echoes_a_message(endpoint):
    grad = np.random.default_rng(1).random((1000, 300), np.float32)
    with serving("echo") as address, endpoint.connect(address) as pipe:
        pipe.send({"grad": grad, "step": np.array(7)}, metadata=b"step 7")
        message = pipe.recv()
        assert (list(message), message.metadata) == (["grad", "step"], b"step 7")
        assert np.array_equal(message["grad"], grad)
        assert pipe.stats().bytes_sent > grad.nbytes
        assert pipe.peer == endpoint.ping(address).peer


@pytest.mark.parametrize("shared, path", [(True, "shared memory"), (False, "network")])
def test_the_statistics_say_which_way_a_large_message_went(endpoint, shared, path):
    grad = np.arange(1_000_000, dtype=np.float32)
    with (
        td.Endpoint(shared_memory=shared, threads=2) as client,
        endpoint.listen("127.0.0.1:0") as listener,
    ):
        near, far = client.connect(listener.address), listener.accept()
        near.send({"grad": grad})
        assert np.array_equal(far.recv()["grad"], grad)
        stats = far.stats()
        assert (stats.data_path, stats.shared_bytes_received) == (path, grad.nbytes * shared)


def test_a_message_with_no_tensors_is_not_taken_for_the_end(pipes):
    pipes[0].send(metadata="héllo")
    pipes[0].finish()
    assert [(bool(message), message.metadata) for message in pipes[1]] == [(True, "héllo".encode())]
    assert pipes[1].recv() is None


def test_a_message_is_sent_on_with_its_metadata(pipes):
    pipes[0].send({"x": np.ones(1)}, b"kept")
    pipes[1].send(pipes[1].recv())
    message = pipes[0].recv()
    assert (message.metadata, np.asarray(message["x"])[0]) == (b"kept", 1)
    with pytest.raises(td.InvalidInput, match="in a dict"):
        pipes[0].send(np.ones(1))


def test_only_float32_travels_in_a_lossy_encoding(pipes):
    values = np.linspace(-1, 1, 999, dtype=np.float32)
    pipes[0].send({"x": values, "n": np.arange(3)}, encoding="int8")
    message = pipes[1].recv()
    assert 0 < abs(np.asarray(message["x"]) - values).max() < 0.01
    assert np.array_equal(message["n"], [0, 1, 2])


def test_timeouts_lose_nothing(pipes):
    near, far = pipes
    with pytest.raises(TimeoutError):
        far.recv(timeout=0.01)
    near.send({"x": np.arange(3_000_000)})
    while True:
        try:
            message = far.recv(timeout=0.0005)
            break
        except td.TimedOut:
            pass
    assert np.array_equal(message["x"], np.arange(3_000_000))
    with pytest.raises(td.InvalidInput, match="0 or more seconds, not -1"):
        far.recv(timeout=-1)


def test_a_message_lands_in_buffers_that_fit_and_waits_for_them(pipes):
    near, far = pipes
    near.send({"a": np.ones(100_000), "b": np.arange(2)})
    assert far.peek().tensors == {"a": ("float64", (100_000,)), "b": ("int64", (2,))}
    a, b = np.zeros(100_000), np.zeros(2, np.int64)
    for buffers, words in [
        ({"a": a}, "but the buffers are"),
        ({"a": a, "b": np.zeros(2)}, "f64"),
        ({"a": a, "b": np.zeros(4, np.int64)[::2]}, '"b": it is not contiguous'),
    ]:
        with pytest.raises(td.InvalidInput, match=words):
            far.recv(into=buffers)
    assert not a.any()
    far.recv(into={"b": b, "a": a})
    assert a.all() and list(b) == [0, 1]


def test_a_refusal_reaches_the_sender(pipes):
    pipes[0].send({"x": np.zeros(1)})
    pipes[1].refuse("not today")
    with pytest.raises(td.Refused, match="not today"):
        pipes[0].flush()


def test_an_exception_in_a_with_block_aborts_the_pipe(pipes):
    with pytest.raises(KeyError), pipes[0]:
        raise KeyError
    with pytest.raises(td.Aborted):
        pipes[1].recv()


def test_a_close_that_timed_out_goes_on_when_it_is_called_again(pipes):
    near, far = pipes
    near.send()
    for _ in range(2):
        with pytest.raises(td.TimedOut):
            near.close(0.05)
    far.refuse("no room")
    with pytest.raises(td.Error, match="no room"):
        near.close()


def test_closing_ends_the_wait_of_another_thread(endpoint, pipes):
    listener = endpoint.listen("127.0.0.1:0")
    with ThreadPoolExecutor() as pool:
        for handle, call in [(pipes[0], pipes[0].recv), (listener, listener.accept)]:
            waiting = pool.submit(call)
            handle.close()
            assert isinstance(waiting.exception(), td.Closed)
            handle.close()


def test_one_thread_sends_while_another_receives(pipes):
    near, far = pipes
    echo = threading.Thread(target=lambda: [far.send(message) for message in far])
    echo.start()
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: [near.send({"x": np.full(50_000, n)}) for n in range(200)])
        assert [np.asarray(near.recv()["x"])[-1] for _ in range(200)] == list(range(200))
    near.finish()
    echo.join()


def accept_and_wait(link):
    listener = td.Endpoint().listen("127.0.0.1:0")
    link.send(listener.address)
    listener.accept().recv()


def test_an_error_keeps_its_kind_and_its_peer_also_through_pickle():
    child = Child(accept_and_wait)
    address = child.recv()
    with td.Endpoint(liveness=1) as endpoint:
        pipe = endpoint.connect(address)
        child.kill()
        with pytest.raises(td.PeerLost) as caught:
            pipe.recv()
    error = pickle.loads(pickle.dumps(caught.value))
    assert (error.kind, str(error)) == ("PeerLost", str(caught.value)) and address in error.peer


def test_missing_or_wrong_credentials_are_named(endpoint, tmp_path, monkeypatch):
    listener = endpoint.listen("127.0.0.1:0")
    monkeypatch.delenv("TENSORDUCT_KEY_FILE")
    with pytest.raises(td.NotFound, match="set TENSORDUCT_KEY_FILE"):
        td.Endpoint()
    with pytest.raises(td.NotFound, match="other.key"):
        td.Endpoint(tmp_path / "other.key")
    td.generate_key(tmp_path / "other.key")
    with pytest.raises(td.Authentication):
        td.Endpoint(tmp_path / "other.key").connect(listener.address)


def test_a_peer_whose_name_is_not_allowed_is_refused(endpoint):
    listener = td.Endpoint(allow=["trainer.example"]).listen("127.0.0.1:0")
    with pytest.raises((td.Authentication, td.PermissionDenied, td.Refused)):
        endpoint.connect(listener.address).recv()


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"lanes": 0}, "lanes must be"),
        ({"lanes": -1}, "the setting lanes"),
        ({"liveness": "20"}, "the setting liveness"),
        ({"allow": "one.example"}, "the setting allow"),
        ({"threads": 0}, "threads must be"),
        ({"ports": (9, 8)}, "ports must rise"),
        ({"cert_file": "a.pem"}, "all of cert_file"),
    ],
)
def test_a_bad_setting_is_named(settings, words):
    with pytest.raises(td.InvalidInput, match=words):
        td.Endpoint(**settings)


def test_an_unreachable_server_is_named():
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(td.Unreachable, match=str(silent.getsockname()[1])):
            td.Endpoint(connect_timeout=0.1).connect(silent.getsockname())
        with pytest.raises(td.TimedOut, match=f"answer from .*:{silent.getsockname()[1]}"):
            td.Endpoint().connect(silent.getsockname(), timeout=0.05)


def test_a_timeout_and_a_scalar_are_explained(pipes):
    near, _far = pipes
    with pytest.raises(td.InvalidInput, match=r"numpy\.float32"):
        near.send({"sum": np.float32(1)})
    near.send(metadata="unread")
    with pytest.raises(td.TimedOut, match="to take every message"):
        near.flush(0.05)


def test_a_queue_gives_each_senders_messages_and_takes_replies(endpoint):
    receiver = td.queue.Receiver.listen(endpoint, "127.0.0.1:0", senders=2)
    senders = [td.queue.Sender.connect(endpoint, {5: receiver.address}, rank=r) for r in range(2)]
    for rank, sender in enumerate(senders):
        sender.send(5, {"x": np.array(rank)})
        sender.finish()
    finished = []
    for rank, message in receiver:
        if message is None:
            finished.append(rank)
        else:
            receiver.reply(rank, message)
    assert sorted(finished) == [0, 1]
    assert [int(np.asarray(sender.recv(5)["x"])) for sender in senders] == [0, 1]
    receiver.close()


def test_a_queues_receive_holds_up_no_other_threads_reply_or_finish(endpoint):
    receiver = td.queue.Receiver.listen(endpoint, "127.0.0.1:0", senders=1)
    sender = td.queue.Sender.connect(endpoint, [receiver.address], rank=0)
    with ThreadPoolExecutor() as pool:
        event = pool.submit(receiver.recv, 30)
        assert not wait([event], 0.1).done
        receiver.reply(0, metadata="first", timeout=10)
        assert sender.recv(0).metadata == b"first"
        reply = pool.submit(sender.recv, 0, 30)
        assert not wait([reply], 0.1).done
        sender.finish()
        assert event.result() == (0, None)
        receiver.reply(0, metadata="second")
        assert reply.result().metadata == b"second"


def test_a_queue_names_the_sender_that_failed(endpoint):
    receiver = td.queue.Receiver.listen(endpoint, "127.0.0.1:0", senders=1)
    with pytest.raises(KeyError), td.queue.Sender.connect(endpoint, receiver.address, rank=0):
        raise KeyError
    with pytest.raises(td.Aborted) as caught:
        receiver.recv()
    assert (caught.value.rank, caught.value.role) == (0, "sender")


def test_hosts_and_ranks_are_read(tmp_path, monkeypatch):
    (tmp_path / "hosts").write_text("\ufeff10.0.0.1 30050\r\n10.0.0.2 30050\r\n")
    assert td.Hosts.load(tmp_path / "hosts").servers == ["10.0.0.1:30050", "10.0.0.2:30050"]
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert td.Rank.from_env() == td.Rank(1, 3, None)


async def aio_pipes():
    endpoint = tensorduct.aio.Endpoint()
    address = free_address()
    connecting = asyncio.create_task(endpoint.connect(address))
    listener = await endpoint.listen(address)
    return await connecting, await listener.accept()


def test_asyncio_sends_and_receives_at_once():
    async def main():
        near, far = await aio_pipes()

        async def send():
            for number in range(50):
                sent = await near.send({"x": np.full(200_000, number)})
            await asyncio.gather(sent.wait(), sent.wait())
            await near.close()

        async def receive():
            return [np.asarray(message["x"])[-1] async for message in far]

        assert (await asyncio.gather(send(), receive()))[1] == list(range(50))

    asyncio.run(main())


def test_a_cancelled_receive_loses_nothing_whenever_the_cancel_comes():
    async def main():
        near, far = await aio_pipes()
        received = []

        async def receive_one():
            received.append((await far.recv()).metadata)

        for number in range(300):
            task = asyncio.create_task(receive_one())
            await asyncio.sleep(0)
            await near.send(metadata=str(number))
            for _ in range(number % 30):
                await asyncio.sleep(0)
            task.cancel()
            await asyncio.wait([task])
        await near.finish()
        received += [message.metadata async for message in far]
        assert received == [str(number).encode() for number in range(300)]

    asyncio.run(main())
