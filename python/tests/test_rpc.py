import asyncio
import dataclasses
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorduct as td
from processes import COMMAND, run, serving
from tensorduct import aio


def client_of(endpoint, methods, **options):
    return td.rpc.Client(
        endpoint, td.rpc.serve(endpoint, "127.0.0.1:0", methods, **options).address
    )


def test_python_calls_rust(endpoint):
    with serving("echo") as address:
        client = td.rpc.Client(endpoint, address)
        reply = client.call("echo", {"tensor": np.arange(5), "encoding": "exact"})
        assert np.array_equal(reply, range(5))
        with pytest.raises(td.InvalidInput, match="is no encoding") as caught:
            client.call("echo", {"tensor": np.arange(5), "encoding": "zip"})
        assert (caught.value.may_have_run, caught.value.peer) == (True, address)
        with pytest.raises(td.InvalidInput, match="missing field `tensor`") as caught:
            client.call("echo", {})
        assert caught.value.may_have_run is False


def test_rust_calls_python_and_gets_its_exception(endpoint):
    def bench(handler):
        server = td.rpc.serve(endpoint, "127.0.0.1:0", {"echo": handler})
        flags = f"bench --via rpc --bytes 400000 --rounds 3 --json --connect {server.address}"
        return run([*COMMAND, *flags.split()])

    assert json.loads(bench(lambda request: request["tensor"]).stdout)["rounds"] == 3
    assert "KeyError: 'other'" in bench(lambda request: request["other"]).stderr


@dataclasses.dataclass
class Point:
    x: float
    tags: tuple


def test_a_body_holds_plain_values_and_tensors(endpoint):
    client = client_of(endpoint, {"same": lambda request: request})
    plain = [None, True, -(2**63), 2**64 - 1, 0.1, "é", b"\0\xff", {1: [], (2, 3): {}}, "x" * 9000]
    assert client.call("same", plain) == plain
    assert client.call("same", Point(np.float32(0.5), (np.int64(1),))) == {"x": 0.5, "tags": [1]}
    reply = client.call("same", {"deep": [{"t": np.ones(100_000)}]})
    assert np.from_dlpack(reply["deep"][0]["t"]).sum() == 100_000


def test_what_a_body_cannot_hold_is_named(endpoint):
    client = client_of(endpoint, {"same": lambda request: request, "odd": lambda _: {1}})
    loop = []
    loop.append(loop)
    for request, words in [
        (object(), "type object"),
        (2**64, "64 bits"),
        (loop, "holds itself"),
        ({"$tensor": 0}, "reserved"),
    ]:
        with pytest.raises(td.InvalidInput, match=words):
            client.call("same", request)
    with pytest.raises(td.InvalidInput, match="type set"):
        client.call("odd")


def test_a_handlers_exception_reaches_the_caller_and_the_log(endpoint, caplog):
    def fail(kind):
        raise {
            "own": td.NotFound("no such user"),
            "value": td.rpc.ApplicationError({"code": 7}),
            "exit": SystemExit(),
            "other": ZeroDivisionError("oops"),
        }[kind]

    client = client_of(endpoint, {"fail": fail}, workers=1)
    with pytest.raises(td.Aborted):
        client.call("fail", "exit")
    with pytest.raises(td.NotFound, match="no such user"):
        client.call("fail", "own")
    with pytest.raises(td.rpc.ApplicationError) as caught:
        client.call("fail", "value")
    assert caught.value.value == {"code": 7}
    with pytest.raises(td.Refused, match="ZeroDivisionError: oops"):
        client.call("fail", "other")
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError]
    with pytest.raises(td.NotFound, match='no method "x"') as caught:
        client.call("x")
    assert caught.value.may_have_run is False


def test_handlers_run_side_by_side(endpoint):
    barrier = threading.Barrier(8)
    client = client_of(endpoint, {"meet": lambda _: barrier.wait()}, workers=8)
    with ThreadPoolExecutor(8) as pool:
        assert sorted(pool.map(client.call, ["meet"] * 8)) == list(range(8))


def test_a_call_that_times_out_while_all_workers_are_busy_never_runs(endpoint):
    ran, release = [], threading.Event()

    def work(name):
        release.wait()
        ran.append((name, td.rpc.context().is_cancelled))

    client = client_of(endpoint, {"work": work}, workers=1)
    client.notify("work", "first")
    with pytest.raises(td.TimedOut):
        client.call("work", "second", timeout=0.1)
    # This one follows the second on the connection, so the server has dropped that by its end.
    with pytest.raises(td.TimedOut):
        client.call("work", "third", timeout=0.3)
    release.set()
    client.call("work", "last")
    assert ran[0] == ("first", False) and "second" not in dict(ran)


def test_a_nested_call_gets_what_is_left_of_the_deadline(endpoint):
    inner = client_of(endpoint, {"left": lambda _: td.rpc.context().time_left})
    outer = client_of(endpoint, {"ask": lambda _: inner.call("left", timeout=1000)})
    assert 0 < outer.call("ask", timeout=20) < 20
    assert inner.call("left", timeout=1000) > 900


def scale(factor, inputs):
    for value in inputs:
        yield value and value * factor
    raise td.Refused("the end")


def test_a_generator_serves_a_stream(endpoint):
    with client_of(endpoint, {"scale": scale}).stream("scale", 2) as stream:
        for value in [4, None]:
            stream.send(value)
        assert [next(stream), next(stream)] == [8, None]
        stream.finish()
        with pytest.raises(td.Refused, match="the end"):
            next(stream)
        assert list(stream) == []


def test_closing_a_stream_ends_its_generator(endpoint):
    ended = threading.Event()

    def count(_request, _inputs):
        try:
            yield from range(10**9)
        finally:
            ended.set()

    with client_of(endpoint, {"count": count}).stream("count") as stream:
        assert next(stream) == 0
    assert ended.wait(60)


def test_closing_a_server_lets_its_calls_finish_and_ends_its_wait(endpoint):
    started, release = threading.Event(), threading.Event()
    server = td.rpc.serve(
        endpoint, "127.0.0.1:0", {"slow": lambda _: started.set() or release.wait()}
    )
    with ThreadPoolExecutor() as pool:
        call = pool.submit(td.rpc.Client(endpoint, server.address).call, "slow")
        started.wait()
        closing = pool.submit(server.close, 60)
        release.set()
        assert (call.result(), closing.result()) == (True, None)
    server.wait()


def test_an_async_handler_is_refused_by_the_blocking_server(endpoint):
    with pytest.raises(td.InvalidInput, match="tensorduct.aio.rpc.serve"):
        client_of(endpoint, {"sleep": asyncio.sleep})


def test_asyncio_serves_calls_and_streams(endpoint):
    async def main():
        barrier = asyncio.Barrier(100)

        async def meet(number):
            await barrier.wait()
            return number

        async def double(_, inputs):
            async for value in inputs:
                yield value * 2

        methods = {"meet": meet, "double": double, "peer": lambda _: aio.rpc.context().peer.address}
        async with await aio.rpc.serve(endpoint, "127.0.0.1:0", methods) as server:
            client = aio.rpc.Client(endpoint, server.address)
            calls = [client.call("meet", number) for number in range(100)]
            assert await asyncio.gather(*calls) == list(range(100))
            assert (await client.call("peer")).startswith("127.0.0.1:")
            stream = await client.stream("double")
            await stream.send(21)
            await stream.finish()
            assert [output async for output in stream] == [42]
        await server.wait()

    asyncio.run(main())


def test_cancelling_a_call_cancels_its_async_handler(endpoint):
    async def main():
        started, cancelled = asyncio.Event(), asyncio.Event()

        async def hang(_):
            started.set()
            try:
                await asyncio.sleep(1000)
            finally:
                cancelled.set()

        server = await aio.rpc.serve(endpoint, "127.0.0.1:0", {"hang": hang})
        client = aio.rpc.Client(endpoint, server.address, timeout=1000)
        call = asyncio.create_task(client.call("hang"))
        await started.wait()
        call.cancel()
        assert await asyncio.wait_for(cancelled.wait(), 60)

    asyncio.run(main())
