"""Torch modules: the usual mistakes, the module that gets named, and what a check leaves behind."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import attnmask as am

T, WIDTH, VOCAB = 32, 16, 50


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Scores(nn.Module):
    def forward(self, q, k):
        return q @ k.mT / 4


class Attention(nn.Module):
    def __init__(self, fault=None, dropout=0.0):
        super().__init__()
        self.qkv, self.scores = nn.Linear(WIDTH, 3 * WIDTH), Scores()
        self.drop, self.out, self.fault = nn.Dropout(dropout), nn.Linear(WIDTH, WIDTH), fault

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        index = torch.arange(x.shape[1], dtype=x.dtype if self.fault == "positions" else None)
        future = index[:, None] < index
        if self.fault == "dropped":
            mixed = F.scaled_dot_product_attention(q, k, v, torch.zeros_like(future, dtype=x.dtype))
        elif self.fault == "late":
            mixed = self.scores(q, k).softmax(-1).masked_fill(future, 0) @ v
        else:
            mixed = self.drop(self.scores(q, k).masked_fill(future, -torch.inf).softmax(-1)) @ v
        return x + self.out(mixed.transpose(1, 2).flatten(2))


class OverTime(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return x + self.layer(x.mT).mT[:, : x.shape[1]]


class Experts(nn.Module):
    """Tokens pick an expert, or with `choose`, each expert picks its top tokens."""

    def __init__(self, choose=False, dropout=0.0):
        super().__init__()
        self.router, self.choose = nn.Linear(WIDTH, 8), choose
        self.experts = nn.ModuleList(
            nn.Sequential(
                nn.Linear(WIDTH, 37), nn.SiLU(), nn.Dropout(dropout), nn.Linear(37, WIDTH)
            )
            for _ in range(8)
        )

    def forward(self, x):
        scores, out = self.router(x), x.clone()
        for number, expert in enumerate(self.experts):
            picked = scores.argmax(-1) == number
            if self.choose:
                picked = scores[..., number] >= scores[..., number].topk(4).values[:, -1:]
            out[picked] += expert(x[picked])
        return out


class Recurrent(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.rnn = nn.LSTM(WIDTH, WIDTH, **options)

    def forward(self, x):
        return self.rnn(x)[0][..., -WIDTH:]


def stack(middle):
    return nn.Sequential(nn.Embedding(VOCAB, WIDTH), Attention(), middle, Attention())


def ids(batch=2, length=T):
    return torch.randint(VOCAB, (batch, length))


def chunk_means(x):
    return x + x.unflatten(1, (-1, 16)).mean(2).repeat_interleave(16, 1)


def weak_pair(x):
    return x + 1e-6 * x[:, 7:8] * (torch.arange(x.shape[1]) == 6)[:, None]


LEAKY = {
    "mask dropped": (lambda: Attention("dropped"), "2", "no mask"),
    "mask after softmax": (lambda: Attention("late"), "2", "after the softmax"),
    "group norm": (lambda: OverTime(nn.GroupNorm(2, WIDTH)), "2.layer", "statistics over time"),
    "batch norm": (lambda: OverTime(nn.BatchNorm1d(WIDTH)), "2.layer", "statistics over time"),
    "centred": (lambda: OverTime(nn.Conv1d(WIDTH, WIDTH, 3, padding=1)), "2.layer", "off by one:"),
    "chunks": (lambda: Apply(chunk_means), "2", "chunks of 16"),
    "routing": (lambda: Experts(choose=True), "2", ""),
    "both ways": (lambda: Recurrent(batch_first=True, bidirectional=True), "2.rnn", ""),
    "rows mixed": (Recurrent, "2.rnn", "across rows"),
}
CLEAN = {
    "attention with dropout": lambda: Attention(dropout=0.3),
    "padded convolution": lambda: OverTime(nn.Conv1d(WIDTH, WIDTH, 3, padding=2)),
    "batch norm in eval": lambda: OverTime(nn.BatchNorm1d(WIDTH)).eval(),
    "experts": Experts,
    "experts with dropout": lambda: Experts(dropout=0.3),
    "lstm": lambda: Recurrent(batch_first=True, num_layers=2, dropout=0.2),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", LEAKY)
def test_leaks_are_found_and_their_module_named(kind, dtype):
    make, module, cause = LEAKY[kind]
    report = am.check_causal(stack(make()).to(dtype), ids())
    assert (report.verdict, report.module) == ("leak", module)
    assert cause in report.cause
    for (query, key), (query_row, key_row) in zip(report.leaks, report.rows, strict=True):
        assert query < key or query_row != key_row
    assert kind == "routing" or report.passes <= 10


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("kind", CLEAN)
def test_causal_models_pass(kind, dtype):
    report = am.assert_causal(stack(CLEAN[kind]()).to(dtype), ids())
    assert report.passes <= T + 20


@pytest.mark.parametrize("kind", CLEAN)
def test_a_weak_pair_is_found_among_dropout_and_rounding(kind):
    model = nn.Sequential(CLEAN[kind](), Apply(weak_pair), nn.LayerNorm(WIDTH))
    x = torch.randn(2, T, WIDTH)
    assert am.check_causal(model[0], x).ok
    report = am.check_causal(model.insert(0, nn.LayerNorm(WIDTH)), x)
    assert (report.leaks, report.module) == ([(6, 7)], "2")


@pytest.mark.parametrize(("batch", "length"), [(1, WIDTH), (WIDTH, WIDTH), (2, 2), (4, 4), (2, 8)])
@pytest.mark.parametrize("kind", ["mask dropped", "centred"])
def test_naming_survives_axes_of_equal_size(kind, batch, length):
    make, module, _ = LEAKY[kind]
    assert am.check_causal(stack(make()), ids(batch, length)).module == module


def test_naming_behind_a_function_and_at_the_top():
    model = stack(Attention("late"))
    assert am.check_causal(lambda x: {"logits": model(x)}, ids()).module == "2"
    assert am.check_causal(model.forward, ids()).module == "2"
    assert am.check_causal(Attention("late"), torch.randn(1, T, WIDTH)).module == ""
    clean = stack(Attention())
    assert am.check_causal(lambda x: clean(x).flip(1), ids()).module is None


def test_modules_that_hold_and_pass_masks():
    class Attend(nn.Module):
        def forward(self, x, mask):
            return am.masked_softmax(x @ x.mT / 8, mask) @ x + am.attention(x, x, x, mask)

    class Block(nn.Module):
        def __init__(self, mask):
            super().__init__()
            self.mask, self.attend = mask, Attend()

        def forward(self, x):
            return self.attend(x, self.mask)

    assert am.check_causal(stack(nn.Sequential(Experts(), Block(am.causal()))), ids()).ok
    assert am.check_causal(stack(Block(am.block_causal(4))), ids()).module == "2.attend"


def test_state_that_crosses_documents():
    mask = am.causal() & am.same_document(lengths=[12, 20])
    model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), Apply(lambda x: x.cumsum(1)), nn.Tanh())
    report = am.check_mask(model, ids(), mask)
    assert report.module == "1" and "across documents" in report.cause


def test_a_leak_in_the_fused_path_alone():
    """In eval mode this layer ignores `is_causal`, unless a hook or a mode turns fusing off."""
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True).eval()
    x, options = torch.randn(2, T, WIDTH), {"src_mask": torch.zeros(T, T), "is_causal": True}
    report = am.check_causal(layer, x, kwargs=options)
    assert (report.verdict, report.module) == ("leak", "")
    assert am.check_causal(layer.train(), x, kwargs=options).ok


def test_positions_that_collide_in_half_precision():
    model = nn.Sequential(Attention("positions")).bfloat16()
    report = am.check_causal(model, torch.randn(1, 262, WIDTH).bfloat16())
    assert report.leaks and all(256 <= query < key for query, key in report.leaks)


def test_a_quantisation_scale_over_the_sequence():
    def quantised(x):
        scale = x.abs().amax((1, 2), keepdim=True).clamp(min=10) / 127
        return (x / scale).round() * scale

    report = am.check_causal(nn.Sequential(Apply(quantised)), torch.randn(1, T, WIDTH))
    assert "large values" in report.cause and report.module == "0"


def test_ids_come_from_the_whole_embedding():
    class Triggered(nn.Embedding):
        def forward(self, ids):
            return super().forward(ids) + (ids > 40).any(1)[:, None, None]

    assert am.check_causal(Triggered(VOCAB, 4), torch.arange(8)[None]).verdict == "leak"


class Stateful(nn.Module):
    """Causal within a call; it remembers the last call in every way that a module can."""

    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(WIDTH))
        self.codebook = nn.Parameter(torch.zeros(WIDTH))
        self.last, self.steps, self.history = None, 0, []
        self.caches = [torch.zeros(WIDTH)]

    def forward(self, x):
        out = (
            x + self.caches[0].add_(1) + self.total + self.codebook + self.steps + len(self.history)
        )
        out = out if self.last is None else out + self.last
        self.total += x[0, -1]
        self.codebook.data = self.codebook.data + 1
        self.last, self.steps = x[:, -1:], self.steps + 1
        self.history.append(x)
        return out


@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: lambda x: model(x)])
@pytest.mark.parametrize("leaky", [False, True])
def test_everything_is_left_as_it_was(wrap, leaky):
    norm = OverTime(nn.BatchNorm1d(WIDTH)).train(leaky)
    model, x = stack(nn.Sequential(Attention(dropout=0.5), norm)), ids()
    model(x).sum().backward()
    pending = model[:2](x).sum()
    model.append(stateful := Stateful())
    before, given, state = copy.deepcopy(model.state_dict()), x.clone(), torch.get_rng_state()
    gradients = [p.grad.clone() for p in model[:4].parameters()]
    modes = [module.training for module in model.modules()]

    assert am.check_causal(wrap(model), x).verdict == ("leak" if leaky else "ok")

    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    torch.testing.assert_close([p.grad for p in model[:4].parameters()], gradients, rtol=0, atol=0)
    assert (stateful.last, stateful.steps, stateful.history) == (None, 0, [])
    assert not stateful.caches[0].any()
    assert x.equal(given) and torch.get_rng_state().equal(state) and torch.is_grad_enabled()
    assert modes == [module.training for module in model.modules()]
    assert not any("forward" in vars(module) for module in model.modules())
    pending.backward()


def test_an_error_in_the_model_comes_through_with_the_state_restored():
    calls = []

    def fails_later(x):
        calls.append(1)
        if len(calls) > 3:
            raise RuntimeError("broken")
        return x

    model = nn.Sequential(Stateful(), nn.Dropout(), Apply(fails_later))
    x, state = torch.randn(1, T, WIDTH), torch.get_rng_state()
    with pytest.raises(RuntimeError, match="broken"):
        am.check_causal(model, x)
    assert model[0].steps == 0 and torch.get_rng_state().equal(state)


def test_lazy_parameters_are_refused():
    with pytest.raises(ValueError, match="call it once"):
        am.check_causal(nn.LazyLinear(3), torch.randn(1, 4, 2))


def test_autocast_inference_mode_and_inputs_that_need_gradients():
    x = torch.randn(2, T, WIDTH, requires_grad=True)
    for context in (torch.autocast("cpu"), torch.inference_mode(), torch.enable_grad()):
        with context:
            assert am.check_causal(nn.Sequential(Attention(), Attention()), x).ok
            assert am.check_causal(nn.Sequential(Attention("late")), x).module == "0"
    assert x.grad is None


def test_a_model_that_turns_gradients_on():
    seen = []

    def enable(x):
        seen.append(torch.is_grad_enabled())
        torch.set_grad_enabled(True)
        return x

    model = nn.Sequential(Apply(enable), Attention(), Attention("late"))
    with torch.no_grad():
        assert am.check_causal(model, torch.randn(2, T, WIDTH)).module == "2"
        assert not any(seen) and not torch.is_grad_enabled()


def test_compiled_models():
    clean, leaky = (torch.compile(stack(Attention(f)), backend="eager") for f in (None, "late"))
    assert am.check_causal(clean, ids()).ok
    assert am.check_causal(leaky, ids()).module == "_orig_mod.2"


def test_a_generator_of_the_modules_own():
    model = Apply(None)
    model.generator = generator = torch.Generator()
    model.function = lambda x: x * torch.rand(x.shape, generator=generator)
    state = generator.get_state()
    assert am.check_causal(model, torch.randn(2, T)).ok and generator.get_state().equal(state)


def test_any_kind_of_dropout_inside_experts():
    model = Experts()
    for expert in model.experts:
        expert[2] = nn.AlphaDropout(0.3)
    assert am.check_causal(stack(model), ids()).ok


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_buffers_that_hold_nan_or_the_output(dtype):
    model = Apply(lambda x: model.out.copy_(x.flip(1)))
    model.unset = torch.tensor([torch.nan], dtype=dtype).expand(3)
    model.out = torch.zeros(2, T, dtype=dtype)
    assert am.check_causal(model, torch.randn(2, T)).verdict == "leak" and not model.out.any()
