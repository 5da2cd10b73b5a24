"""What can be proved with no GPU, from the operations that reach torch's meta device.

A meta tensor has no values, so any read of one raises.
"""

import pytest
import torch
from gpu import operations
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnmask as am
from attnmask import export
from attnmask._backends import kernel_inputs
from attnmask._layout import vectors
from attnmask._masks.mask import place


class Recorder(TorchDispatchMode):
    """Notes the operations that would launch a kernel, and those that involve the host."""

    def __init__(self):
        super().__init__()
        self.launched, self.on_host, self.largest = [], [], 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves((args, kwargs, result)) if torch.is_tensor(x)]
        if any(x.is_meta for x in tensors) and not function.is_view:
            self.launched.append(function.__name__)
            self.largest = max(self.largest, *(x.untyped_storage().nbytes() for x in tensors))
            if not all(x.is_meta for x in tensors):
                self.on_host.append(function.__name__)
        return result


@pytest.fixture(autouse=True)
def unobserved(monkeypatch):
    """A dispatch mode would send calls down the portable path, so the library must not see ours."""
    monkeypatch.setattr(torch._C, "_len_torch_dispatch_stack", lambda: 0)


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)


def record(make, length):
    scores, x = meta(2, 2, length, length), meta(2, 2, length, 16)
    with Recorder() as recorder:
        mask = make(torch.arange(length, device="meta"))
        results = [*operations.on_scores(mask, scores), *operations.on_tokens(mask, x)]
        grid = place(mask, length)
        if any(map(torch.is_tensor, grid.leaves)):
            results.append(mask.tiles(length))
        if kernel_inputs.can_serve(scores, grid):
            results += kernel_inputs.inputs(grid, scores)[1][:2]
        total = sum(result.sum() for result in results if result.requires_grad)
        results += torch.autograd.grad(total, (scores, x))
    assert all(result.is_meta for result in results)
    return recorder


@pytest.mark.parametrize("name", operations.MASKS)
def test_nothing_leaves_the_device_and_launches_do_not_grow(name):
    short, long = (record(operations.MASKS[name], length) for length in (4096, 32768))
    assert short.on_host == long.on_host == []
    assert 0 < len(long.launched) <= len(short.launched)


@pytest.mark.parametrize("name", operations.MASKS)
def test_exporters_too(name):
    module = torch.nn.MultiheadAttention(8, 2, batch_first=True, device="meta")
    layer = torch.nn.TransformerEncoderLayer(8, 2, batch_first=True, device="meta")
    launches = []
    for length in (4096, 32768):
        mask = operations.MASKS[name](torch.arange(length, device="meta"))
        q, x = meta(2, 2, length, 8), meta(2, length, 8, dtype=torch.float32)
        with Recorder() as recorder:
            results = [
                export.to_sdpa(mask, q, q),
                export.to_multihead_attention(mask, module, x, x),
                export.to_transformer(mask, layer, x),
                export.to_flex(mask, length, device="meta").as_tuple(),
            ]
        assert all(x.is_meta for x in tree_leaves(results) if torch.is_tensor(x))
        assert recorder.on_host == []
        launches.append(len(recorder.launched))
    assert 0 < launches[1] <= launches[0]


def attend(mask, length=32768):
    x = meta(1, 2, length, 16)
    with Recorder() as recorder:
        am.attention(x, x, x, mask).sum().backward()
    return recorder


def test_a_flag_is_one_flash_kernel_each_way():
    assert [name for name in attend(am.causal()).launched if "attention" in name] == [
        "_scaled_dot_product_flash_attention.default",
        "_scaled_dot_product_flash_attention_backward.default",
    ]


def test_a_sparse_mask_makes_no_square_array():
    documents = am.same_document(lengths=[512] * 64)
    for mask in (
        am.sliding_window(256),
        documents,
        documents | am.global_tokens([1] + [0] * 32767),
    ):
        recorder = attend(mask)
        assert "_scaled_dot_product_efficient_attention.default" in recorder.launched
        assert recorder.largest < 32768**2 // 8


def test_a_mask_that_hides_everything_costs_no_product():
    launched = attend(~am.bidirectional(), 4096).launched
    assert not [name for name in launched if "attention" in name or "mm" in name]


def test_host_data_is_uploaded_but_not_during_a_capture(monkeypatch):
    mask, scores = am.key_padding([1, 1, 0]), meta(3, 3)
    with Recorder() as recorder:
        am.apply_mask(scores, mask)
    assert len(recorder.on_host) == 1
    monkeypatch.setattr(vectors, "capturing", lambda target: True)
    with pytest.raises(RuntimeError, match="cannot be captured in a CUDA graph"):
        am.apply_mask(scores, mask)
