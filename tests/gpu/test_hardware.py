"""What only a GPU can show: streams, graphs, a second device, and over 2**31 cells."""

import contextlib

import numpy as np
import pytest
from gpu import operations

import attnmask as am
from attnmask._backends.switch import VARIABLE
from backends import Backend, to_numpy

LENGTH = 800


class Torch:
    xp = Backend("torch-cuda")

    def __init__(self):
        self.cuda = self.xp.module.cuda
        self.count, self.memory = self.cuda.device_count(), self.cuda.mem_get_info()[1]
        self.stream, self.free = self.cuda.Stream(), self.cuda.empty_cache

    def on_stream(self):
        return self.cuda.stream(self.stream)

    def capture(self, function):
        graph = self.cuda.CUDAGraph()
        with self.cuda.graph(graph, stream=self.stream):
            return function(), graph.replay

    def synchronize(self):
        self.cuda.synchronize()

    def on_second(self, values):
        return self.xp.module.asarray(values, device="cuda:1")


class CuPy:
    xp = Backend("cupy")

    def __init__(self):
        self.cuda = self.xp.module.cuda
        self.count, self.memory = self.cuda.runtime.getDeviceCount(), self.cuda.Device().mem_info[1]
        self.stream = self.cuda.Stream(non_blocking=True)
        self.free = self.xp.module.get_default_memory_pool().free_all_blocks

    def on_stream(self):
        return self.stream

    def capture(self, function):
        with self.stream, contextlib.ExitStack() as on_error:
            self.stream.begin_capture()
            on_error.callback(self.stream.end_capture)
            results = function()
            on_error.pop_all()
            return results, self.stream.end_capture().launch

    def synchronize(self):
        self.cuda.Device().synchronize()

    def on_second(self, values):
        with self.cuda.Device(1):
            return self.xp.module.asarray(values)


@pytest.fixture(params=[pytest.param(x, marks=pytest.mark.needs(x.xp.name)) for x in (Torch, CuPy)])
def gpu(request):
    library = request.param()
    yield library
    library.free()


@pytest.fixture(autouse=True, params=["", "kernels"])
def path(request, monkeypatch):
    monkeypatch.setenv(VARIABLE, request.param)


def inputs(seed):
    rng = np.random.default_rng(seed)
    floats = [rng.standard_normal((2, 2, LENGTH, n), dtype=np.float32) for n in (LENGTH, 16)]
    return [np.arange(LENGTH), *floats]


def everything(name, tokens, scores, x=None):
    mask = operations.MASKS[name](tokens)
    return operations.on_scores(mask, scores) + ([] if x is None else operations.on_tokens(mask, x))


def assert_as_on_the_cpu(results, name, arrays):
    for got, wanted in zip(results, everything(name, *arrays), strict=True):
        np.testing.assert_allclose(to_numpy(got), wanted, atol=1e-4)


@pytest.mark.parametrize("name", operations.MASKS)
def test_replay_of_a_graph(gpu, name):
    """A capture fails on a host read, and misses work that is launched on another stream."""
    count = 2 if isinstance(gpu, CuPy) else 3  # CuPy refuses matrix products during a capture
    first, second = inputs(0)[:count], inputs(1)[:count]
    arrays = [gpu.xp.asarray(x) for x in first]
    gpu.synchronize()
    with gpu.on_stream():
        results = everything(name, *arrays)
        gpu.synchronize()
    assert_as_on_the_cpu(results, name, first)
    results, replay = gpu.capture(lambda: everything(name, *arrays))
    for array, values in zip(arrays, second, strict=True):
        array[...] = gpu.xp.asarray(values)
    gpu.synchronize()
    replay()
    gpu.synchronize()
    assert_as_on_the_cpu(results, name, second)


def test_a_capture_refuses_host_data(gpu):
    scores, mask = gpu.xp.asarray(np.ones((3, 3))), am.key_padding([1, 1, 0])
    am.apply_mask(scores * 2, mask)
    gpu.synchronize()
    with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
        gpu.capture(lambda: am.apply_mask(scores * 2, mask))


def test_attention_on_a_side_stream(gpu):
    """Work on any other stream would read its input before the long product has made it."""
    arrays = inputs(0)
    tokens, scores, x = map(gpu.xp.asarray, arrays)
    slow = gpu.xp.asarray(np.ones((8192, 8192), np.float32))
    everything("ids", tokens, scores, x)
    gpu.synchronize()
    with gpu.on_stream():
        one = (slow @ slow @ slow)[0, 0] / 8192**2
        results = everything("ids", tokens, scores * one, x * one)
    gpu.synchronize()
    assert_as_on_the_cpu(results, "ids", arrays)


@pytest.mark.parametrize("name", operations.MASKS)
def test_on_a_device_that_is_not_current(gpu, name):
    if gpu.count < 2:
        pytest.skip("needs two GPUs")
    arrays = [gpu.on_second(x) for x in inputs(0)]
    results = everything(name, *arrays)
    assert all(result.device == arrays[0].device for result in results)
    assert_as_on_the_cpu(results, name, inputs(0))


def test_over_two_to_the_31_cells(gpu, length=32800):
    if gpu.memory < 64 << 30:
        pytest.skip("needs 64 GiB of GPU memory")
    xp = gpu.xp
    scores = xp.asarray(np.ones((2, 1, length)), "float16") + xp.asarray([[0]] * length, "float16")
    mask = am.causal() & am.key_padding(lengths=xp.asarray([length, length - 3]))
    visible = np.arange(length) < length - 3
    weights = xp.read(am.masked_softmax(scores, mask)[1, -1])
    np.testing.assert_allclose(weights, visible / (length - 3), rtol=1e-2)
    for out in (None, scores):
        last = xp.read(am.apply_mask(scores, mask, out=out)[1, -1])
        np.testing.assert_array_equal(last, np.where(visible, 1, -np.inf))
