import json
import subprocess
import sys
from importlib.metadata import entry_points, version

import numpy as np
import pytest

import attnmask as am
from attnmask._cli.expression import parse_mask
from attnmask._cli.main import main

FACTORIES = """
import sys
import numpy as np

def clean():
    print("loading")
    return lambda ids: ids.cumsum(1)

def leaky():
    return lambda x: x + np.roll(x, -1, 1) * (np.arange(x.shape[1]) < x.shape[1] - 1)

def deaf():
    return np.zeros_like

def floats():
    return lambda x: x.cumsum(1) @ np.ones((5, 2))

def time_first():
    return (lambda x: x.cumsum(0)), np.arange(12.0).reshape(6, 2), {"time_axis": 0}

def broken():
    raise RuntimeError("no weights")

def quits():
    sys.exit(0)

def nothing():
    pass

def network():
    from torch import nn
    return nn.Sequential(nn.Embedding(5, 32), nn.BatchNorm1d(32)).eval()
"""


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    (tmp_path / "factories.py").write_text(FACTORIES)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    yield lambda *words: (main(words), *capsys.readouterr())
    sys.modules.pop("factories", None)


def test_show(run):
    grid = "# . . .\n# # . .\n. . # .\n. . # #\n"
    assert run("show", "causal() & same_chunk(2)", "4") == (0, grid, "")
    assert run("show", "causal().at(offset='end')", "1", "3") == (0, "# # #\n", "")


def test_show_takes_its_size_from_the_data(run):
    assert run("show", "same_document([0, 0, 1])") == (0, "# # .\n# # .\n. . #\n", "")
    assert run("show", "sliding_window(8)") == run("show", "sliding_window(8)", "16")


@pytest.mark.parametrize(
    "mask",
    [
        am.sliding_window(3, sinks=1) | ~am.band(None, 2) & am.dilated(2),
        am.causal() & am.same_document([0, 0, -1, 1]) & am.key_padding([1, 1, 0, 1]),
        am.tree([-1, 0, 0], start=1),
        am.neighborhood((2, 2), (1, 2)),
        am.prefix_lm(2).at(offset=1),
    ],
    ids=repr,
)
def test_a_repr_parses_back(mask):
    np.testing.assert_array_equal(parse_mask(repr(mask)).dense(4), mask.dense(4))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("casual()", "Did you mean causal?"),
        ("causal", "call it"),
        ("causal() and dilated(2)", "joined by &"),
        ("causal(", "cannot read"),
        ("", "cannot read"),
        ("~" * 5000 + "causal()", "cannot read"),
        ("same_chunk(0)", "at least 1"),
        ("same_chunk(2 ** 3)", "must be numbers"),
        ("causal().dense(3)", "not a mask"),
        ("from_function(lambda q, k: q > k)", "unknown pattern"),
        ("open('ran', 'w')", "unknown pattern"),
        ("same_chunk(open('ran', 'w'))", "must be numbers"),
    ],
    ids=lambda text: text[:30],
)
def test_expressions_are_never_run(run, tmp_path, text, message):
    code, out, err = run("show", text, "4")
    assert (code, out) == (2, "") and message in err and "Traceback" not in err
    assert not (tmp_path / "ran").exists()


def test_a_huge_grid_is_summarised(run):
    code, out, _ = run("show", "causal()", "1000000")
    assert code == 0 and "partly visible" in out and len(out) < 5000


@pytest.mark.parametrize(
    ("words", "code", "verdict"),
    [
        ("factories:clean", 0, "ok"),
        ("factories.py:clean --batch 1 --length 5", 0, "ok"),
        ("factories:floats --width 5", 0, "ok"),
        ("factories:time_first", 0, "ok"),
        ("factories:leaky", 1, "leak"),
        ("factories:leaky --mask band(0,1) --layers 1", 0, "ok"),
        ("factories:clean --mask causal()&same_chunk(4)", 1, "leak"),
        ("factories:deaf", 2, "inconclusive"),
        ("factories:clean --mask sliding_window(2)", 2, "error"),
        ("factories:clean --layers 2", 2, "error"),
        ("factories:clean --plot missing/picture.png", 2, "error"),
        ("factories:clean --train", 2, "error"),
        ("factories:floats", 2, "error"),
        ("factories:broken", 2, "error"),
        ("factories:quits", 2, "error"),
        ("factories:nothing", 2, "error"),
        ("factories:absent", 2, "error"),
        ("absent:clean", 2, "error"),
    ],
)
def test_exit_codes_and_json(run, words, code, verdict):
    returned, out, _ = run("check", *words.split(), "--json")
    result = json.loads(out)
    assert (returned, result["verdict"], result["ok"]) == (code, verdict, code == 0)
    assert bool(result["leaks"]) == (code == 1)


@pytest.mark.parametrize("name", ["json.py", "my-model.v2.py"])
def test_a_factory_file_may_have_any_name(run, tmp_path, name):
    (tmp_path / name).write_text(FACTORIES)
    assert run("check", f"{name}:leaky")[0] == 1
    assert f"{name}:build" in run("check", name)[2]


def test_text_report_and_traceback(run):
    assert "off by one" in run("check", "factories:leaky")[1]
    assert "Traceback" in run("check", "factories:broken", "--traceback")[2]


def test_as_a_program(run):
    command = [sys.executable, "-m", "attnmask", "check", "factories:leaky"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stdout[:4]) == (1, "LEAK")
    assert entry_points(group="console_scripts")["attnmask"].load() is main


def test_version(run, capsys):
    with pytest.raises(SystemExit, match="0"):
        run("--version")
    assert capsys.readouterr().out == version("attnmask") + "\n"


@pytest.mark.needs("plot")
def test_pictures(run, tmp_path):
    assert run("show", "causal()", "100000", "--plot", "mask.png")[0] == 0
    assert run("check", "factories:leaky", "--exhaustive", "--plot", "report.png")[0] == 1
    assert "must end in" in run("check", "factories:broken", "--plot", "report.xyz")[2]
    for name in ("mask.png", "report.png"):
        assert (tmp_path / name).read_bytes().startswith(b"\x89PNG")


@pytest.mark.needs("torch")
def test_a_torch_factory_in_either_mode(run):
    assert run("check", "factories:network")[0] == 0
    assert run("check", "factories:network", "--train")[0] == 1


@pytest.mark.needs("torch", "transformers")
@pytest.mark.parametrize(
    ("kind", "code"),
    [("GPT2LMHeadModel", 0), ("GPT2ForSequenceClassification", 0), ("BertForMaskedLM", 1)],
)
def test_a_transformers_folder(run, tmp_path, kind, code):
    import transformers

    model = getattr(transformers, kind)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model(model.config_class(vocab_size=40, **sizes)).save_pretrained(tmp_path / "saved")
    assert run("check", "saved", "--length", "8")[0] == code


@pytest.mark.needs("torch", "models")
@pytest.mark.parametrize(
    ("name", "code", "module"),
    [
        ("distilbert/distilgpt2", 0, None),
        ("google-t5/t5-small", 0, None),
        ("distilbert/distilbert-base-uncased", 1, "distilbert.transformer.layer.0.attention"),
    ],
)
def test_pretrained_models(run, name, code, module):
    returned, out, _ = run("check", name, "--json", "--length", "16")
    assert (returned, json.loads(out)["module"]) == (code, module)
