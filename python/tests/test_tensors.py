import gc
import pickle
import random
import weakref

import numpy as np
import pytest
import tensorduct as td
import torch

DTYPES = [
    "bool",
    "uint8",
    "int8",
    "uint16",
    "int16",
    "uint32",
    "int32",
    "uint64",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "float8_e4m3fn",
    "float8_e5m2",
]


def through(pipes, tensor):
    pipes[0].send({"x": tensor})
    return pipes[1].recv()["x"]


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_arrives_bit_for_bit(pipes, name):
    sent = torch.arange(6).reshape(2, 3).to(getattr(torch, name))
    if name.startswith("float8") and torch.__version__ < "2.9":
        pytest.skip("this PyTorch does not export 8-bit floats")
    received = through(pipes, sent)
    assert (received.dtype, received.shape) == (name, (2, 3))
    assert torch.equal(torch.from_dlpack(received).view(torch.uint8), sent.view(torch.uint8))


@pytest.mark.parametrize("shape", [(), (0,), (3, 0, 2), (1, 1)])
def test_scalars_and_empty_tensors_keep_their_shapes(pipes, shape):
    for sent in [np.ones(shape), torch.ones(shape)]:
        received = through(pipes, sent)
        assert np.array_equal(np.from_dlpack(received), sent)
        assert torch.from_dlpack(received).shape == shape


def test_views_with_any_strides_arrive_in_row_major_order(pipes):
    choose = random.Random(1)
    whole = np.arange(4 * 5 * 6, dtype=np.int16).reshape(4, 5, 6)
    for _ in range(200):
        cuts = tuple(
            slice(choose.choice([None, 1]), None, choose.choice([1, 1, 2, -1])) for _ in range(3)
        )
        view = whole[cuts].transpose(choose.sample(range(3), 3))
        assert np.array_equal(through(pipes, view), view)
    assert np.array_equal(through(pipes, torch.arange(3).expand(2, 3)), [[0, 1, 2]] * 2)


def test_memory_that_is_not_aligned_or_not_writable_can_be_sent(pipes):
    view = np.frombuffer(bytes(range(17)), np.int32, offset=1)
    assert np.array_equal(through(pipes, view), view)


def test_a_parameter_can_be_sent(pipes):
    assert np.array_equal(through(pipes, torch.nn.Parameter(torch.ones(2))), [1, 1])


@pytest.mark.parametrize("size", [3, 1_000_000])
def test_a_received_tensor_is_writable_and_its_views_share_memory_and_outlive_it(pipes, size):
    received = through(pipes, np.zeros(size))
    array, tensor = np.from_dlpack(received), torch.from_dlpack(received)
    copy = np.array(received)
    del received
    array[1] = 7
    assert (tensor[1], copy[1]) == (7, 0)


def test_a_large_tensor_is_read_in_place_and_let_go_once_it_is_sent():
    # With no budget, a message leaves only once the reader wants it.
    with td.Endpoint(memory_budget=0) as endpoint:
        listener = endpoint.listen("127.0.0.1:0")
        near, far = endpoint.connect(listener.address), listener.accept()
        array = np.zeros(1_000_000)
        sent = near.send({"x": array})
        assert not sent.done()
        array[-1] = 7
        alive = weakref.ref(array)
        del array
        gc.collect()
        assert alive() is not None
        assert np.from_dlpack(far.recv()["x"])[-1] == 7
        sent.wait()
        near.flush()
        assert alive() is None


def test_a_tensor_is_made_from_bytes_and_can_be_pickled():
    tensor = pickle.loads(pickle.dumps(td.Tensor(b"\1\0\2\0", np.int16, [2])))
    assert (tensor.tobytes(), tensor.nbytes) == (b"\1\0\2\0", 4)
    assert repr(tensor) == "Tensor(dtype=int16, shape=(2,))"
    with pytest.raises(td.InvalidInput, match="takes 8 bytes, not 4"):
        td.Tensor(b"1234", torch.float32, [2])
    with pytest.raises(td.InvalidInput, match='"float" is not a dtype; use one of bool'):
        td.Tensor(b"", float, [0])


class OnAnotherDevice:
    device = "xpu:1"

    def __dlpack__(self, **_):
        raise AssertionError("it must not be exported")

    def __dlpack_device__(self):
        return 14, 1


@pytest.mark.parametrize(
    "value, words",
    [
        ([1.0], "of type list, and not a tensor"),
        (np.zeros(2, np.complex128), "complex128"),
        (np.array(["a"]), "dtypes"),
        (np.zeros(2, ">f4"), "byte order"),
        (OnAnotherDevice(), "on the device xpu:1"),
        (torch.zeros(2, device="meta"), "meta"),
        (torch.zeros(2).to_sparse(), "layout"),
        (torch.tensor([1j]).conj().imag, "resolve_neg"),
    ],
)
def test_what_cannot_be_sent_is_named_and_nothing_is_sent(pipes, value, words):
    with pytest.raises(td.InvalidInput, match=f'cannot use "bad": .*{words}'):
        pipes[0].send({"good": np.zeros(1), "bad": value})
    pipes[0].finish()
    assert pipes[1].recv() is None
