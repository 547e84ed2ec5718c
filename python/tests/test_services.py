import asyncio
import contextlib
import sys
import time

import pytest
import tensorduct as td
from processes import COMMAND, run, running, script
from tensorduct import aio

ANY_PORT = "127.0.0.1:0"


def until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def states(replicas):
    return [replica.state for replica in replicas.status()]


def test_calls_spread_over_replicas_and_leave_those_that_are_not_ready(endpoint):
    servers = [
        td.rpc.serve(endpoint, ANY_PORT, {"who": lambda _, n=n: n}, health=health)
        for n, health in enumerate(["ready", "ready", "not ready"])
    ]
    replicas = td.rpc.Replicas(endpoint, [server.address for server in servers])
    client = td.rpc.Client(endpoint, replicas)
    until(lambda: states(replicas) == ["ready", "ready", "not ready"])
    assert {client.call("who") for _ in range(1000)} == {0, 1}
    assert endpoint.ping(servers[2].address).health == "not ready"
    probe = run([*COMMAND, "ping", servers[2].address])
    assert (probe.returncode, "not ready" in probe.stderr) == (1, True)
    assert run([*COMMAND, "ping", "--alive", servers[2].address]).returncode == 0

    servers[2].set_health("ready")
    servers[0].close()
    replicas.set([servers[0].address, servers[2].address])
    assert {client.call("who") for _ in range(20)} == {2}
    with pytest.raises(td.InvalidInput, match="not ready"):
        servers[2].set_health("unready")
    with pytest.raises(td.InvalidInput, match="pass `service` to those"):
        td.rpc.Client(endpoint, replicas, service="other")


@contextlib.contextmanager
def check_token(context):
    context.set_reply_header("realm", context.method)
    if context.headers.pop("authorization", None) != "Bearer 1":
        raise td.PermissionDenied("no entry")
    yield
    context.set_reply_header("done", "yes")


def recording(seen):
    @contextlib.contextmanager
    def layer(call):
        call.headers.setdefault("authorization", "Bearer 1")
        try:
            yield
        except td.Error as error:
            seen.append(error.kind)
            raise
        finally:
            seen.append((call.method, call.reply_headers))

    return layer


def test_layers_at_both_ends_read_and_set_the_headers_of_calls_and_streams(endpoint):
    def count(request, inputs):
        yield 1
        raise td.NotFound("no more")

    methods = {"show": lambda _: td.rpc.context().headers, "count": count}
    server = td.rpc.serve(endpoint, ANY_PORT, methods, layers=[check_token])
    seen, reply_headers = [], {}
    client = td.rpc.Client(endpoint, server.address, headers={"A": "1"}, layers=[recording(seen)])
    shown = client.call("show", headers={"b": "é"}, reply_headers=reply_headers)
    assert (shown, reply_headers) == ({"a": "1", "b": "é"}, {"realm": "show", "done": "yes"})
    with pytest.raises(td.PermissionDenied):
        client.call("show", headers={"Authorization": "Bearer 2"})
    assert seen[1:] == ["PermissionDenied", ("show", {"realm": "show"})]

    seen.clear()
    stream = client.stream("count")
    assert (next(stream), stream.reply_headers, seen) == (1, {"realm": "count"}, [])
    with pytest.raises(td.NotFound):
        next(stream)
    assert seen == ["NotFound", ("count", {"realm": "count"})]

    for headers, error in [({"a": 1}, td.InvalidInput), ({"a": "x" * 20_000}, td.TooLarge)]:
        with pytest.raises(error):
            client.call("show", headers=headers)


def test_asyncio_has_replicas_layers_and_health_too():
    async def count(request, inputs):
        yield aio.rpc.context().headers["a"]

    async def main():
        async with aio.Endpoint() as endpoint:
            server = await aio.rpc.serve(endpoint, ANY_PORT, {"count": count}, layers=[check_token])
            seen = []
            replicas = aio.rpc.Replicas(endpoint, server.address)
            client = aio.rpc.Client(endpoint, replicas, layers=[recording(seen)])
            assert [it async for it in await client.stream("count", headers={"a": "1"})] == ["1"]
            assert seen == [("count", {"realm": "count", "done": "yes"})]
            await server.set_health("leaving")
            assert (await endpoint.ping(server.address)).health == "leaving"

    asyncio.run(main())


def test_credentials_are_replaced_and_a_peer_is_disconnected(endpoint, key_file, tmp_path):
    listener = endpoint.listen(ANY_PORT)
    fingerprint = td.generate_key(tmp_path / "new.key")
    with td.Endpoint(tmp_path / "new.key") as newcomer:
        with pytest.raises(td.Authentication):
            newcomer.connect(listener.address)
        both = key_file.read_text() + (tmp_path / "new.key").read_text()
        (tmp_path / "both.key").write_text(both)
        endpoint.set_credentials(tmp_path / "both.key")
        (tmp_path / "new.key").write_text((tmp_path / "new.key").read_text() + both)
        newcomer.set_credentials(tmp_path / "new.key")
        pipe = newcomer.connect(listener.address)
        accepted = listener.accept()
        assert accepted.peer.key_fingerprint == fingerprint

        assert (endpoint.disconnect("nobody"), endpoint.disconnect(fingerprint)) == (0, 1)
        with pytest.raises(td.Refused, match="disconnected"):
            pipe.recv()
        with pytest.raises(td.NotFound, match="revocation list"):
            endpoint.set_credentials(crl_file=tmp_path / "absent.crl")


SCRAPE = """
import http.client, tensorduct as td
endpoint = td.Endpoint()
server = td.rpc.serve(endpoint, "127.0.0.1:0", {"same": lambda request: request})
client = td.rpc.Client(endpoint, server.address)
client.call("same")
scraper = http.client.HTTPConnection(td.serve_metrics("127.0.0.1:0"))
client.call("same")
scraper.request("GET", "/metrics")
print(scraper.getresponse().read().decode())
td.serve_metrics("127.0.0.1:0")
"""


def test_metrics_are_served_once_and_cover_what_was_running_before():
    result = run([sys.executable, "-c", SCRAPE])
    labels = 'service="tensorduct.rpc",method="same",outcome="ok"'
    assert f"tensorduct_rpc_client_calls_total{{{labels}}} 1\n" in result.stdout
    assert 'tensorduct_connections{role="client"} 1\n' in result.stdout
    assert "AlreadyExists" in result.stderr


STOPS_ON_SIGTERM = {
    "threads": """
        import os, signal, sys, time
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
        def stop(_):
            os.kill(os.getpid(), signal.SIGTERM)
            time.sleep(0.3)
            return "finished"
        with td.Endpoint() as endpoint, td.rpc.serve(endpoint, "127.0.0.1:0", {"stop": stop}) as it:
            print(it.address, flush=True)
            it.wait()
        """,
    "asyncio": """
        import asyncio, os, signal
        from tensorduct import aio
        async def stop(_):
            os.kill(os.getpid(), signal.SIGTERM)
            await asyncio.sleep(0.3)
            return "finished"
        async def main():
            told = asyncio.Event()
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, told.set)
            async with aio.Endpoint() as endpoint:
                async with await aio.rpc.serve(endpoint, "127.0.0.1:0", {"stop": stop}) as it:
                    print(it.address, flush=True)
                    await told.wait()
        asyncio.run(main())
        """,
}


@pytest.mark.parametrize("kind", STOPS_ON_SIGTERM)
def test_a_server_that_is_told_to_stop_finishes_its_calls(endpoint, kind):
    with running(script(STOPS_ON_SIGTERM[kind])) as server:
        client = td.rpc.Client(endpoint, server.stdout.readline().strip())
        assert client.call("stop") == "finished"
        assert server.wait(60) == 0


def test_mistakes_in_layers_headers_and_addresses_are_named(endpoint):
    def undecorated(_):
        yield

    with pytest.raises(td.InvalidInput, match="contextmanager"):
        td.rpc.serve(endpoint, ANY_PORT, {}, layers=[undecorated])
    for address, keywords, words in [
        ("127.0.0.1:1", {"layers": check_token}, "are a list"),
        ("127.0.0.1:1", {"headers": [("a", "b")]}, "are a dict"),
        (["127.0.0.1:1"], {}, "pass Replicas"),
    ]:
        with pytest.raises(td.InvalidInput, match=words):
            td.rpc.Client(endpoint, address, **keywords)
