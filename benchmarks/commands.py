"""The commands and the pictures, beside the shortest script that does the same by hand.

A command and its peer each run in a fresh process. Plots are timed up to the bytes of a PNG, and
their peer is a bare `imshow`, with no title, legend or labels.
"""

import compileall
import importlib.util
import io
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import attnmask as am
from benchmarks.harness import Case

FACTORY = """
import numpy as np

def build():
    table = np.random.default_rng(0).normal(size=(16, 64))
    return lambda ids: np.tanh(table[ids].cumsum(1))
"""
DENSE = "import numpy as np; cells = np.tri({0}, dtype=bool) & ~np.tri({0}, k=-8, dtype=bool)\n"
PRINT = "for row in cells[::{0}, ::{0}]: print(*np.where(row, '#', '.'))"
SAVE = """
from matplotlib.figure import Figure
figure = Figure()
figure.add_subplot().imshow(cells)
figure.savefig("hand.png")
"""
PROBE = """
ids = np.random.default_rng(0).integers(16, size=(2, {0}))
before = model(ids)
for cut in range(1, {0}):
    other = ids.copy()
    other[:, cut:] = (other[:, cut:] + 1) % 16
    assert (model(other)[:, :cut] == before[:, :cut]).all()
"""
BUILT = "import numpy as np, factory\nmodel = factory.build()"
SAVE_MODEL = """
from transformers import GPT2Config, GPT2LMHeadModel
GPT2LMHeadModel(GPT2Config(n_embd=256, n_layer=4, n_head=4)).save_pretrained("saved")
"""
LOADED = """
import numpy as np, torch, transformers
network = transformers.AutoModelForCausalLM.from_pretrained("saved")
model = torch.no_grad()(lambda ids: network(torch.asarray(ids)).logits)
"""
# The words after `attnmask`, the peer's program, and maybe one that prepares for both.
COMMANDS = [
    ("show sliding_window(8) 16", DENSE.format(16) + PRINT.format(1)),
    ("show sliding_window(8) 8192", DENSE.format(8192) + PRINT.format(256)),
    ("check factory:build", BUILT + PROBE.format(32)),
    ("check factory:build --length 512", BUILT + PROBE.format(512)),
]
PLOT_COMMANDS = [
    (f"show sliding_window(8) {length} --plot mask.png", DENSE.format(length) + SAVE)
    for length in (16, 2048)
]
MODEL_COMMANDS = [("check saved", LOADED + PROBE.format(32), SAVE_MODEL)]


def command(words, program, setup=""):
    compileall.compile_dir(Path(am.__file__).parent, quiet=1)  # as an installer does
    folder = tempfile.TemporaryDirectory()
    Path(folder.name, "factory.py").write_text(FACTORY)

    def python(*arguments):
        arguments = [sys.executable, *arguments]
        subprocess.run(arguments, cwd=folder.name, capture_output=True, check=True)

    python("-c", setup)
    ours = partial(python, "-m", "attnmask", *words.split())
    return Case(ours, {"script": partial(python, "-c", program)}, tolerance=None)


def documents(length):
    """Four causal documents: a function that makes the mask, and one that makes its cells."""
    ids = np.arange(length) * 4 // length
    return (
        lambda: am.causal() & am.same_document(ids),
        lambda: np.tri(length, dtype=bool) & (ids[:, None] == ids),
    )


def png(figure):
    figure.savefig(io.BytesIO(), format="png")


def imshow(*grids):
    from matplotlib.figure import Figure

    figure = Figure()
    for panel, grid in zip(figure.subplots(1, len(grids), squeeze=False)[0], grids, strict=True):
        panel.imshow(grid)
    png(figure)


def text(length):
    mask, dense = documents(length)
    step = 1 if length <= 128 else length // 32

    def by_hand():
        return "\n".join(map(" ".join, np.where(dense()[::step, ::step], "#", ".").tolist()))

    return Case(lambda: mask().show(length), {"join": by_hand}, tolerance=None)


def picture(kind, length):
    mask, dense = documents(length)
    if kind == "notebook view":
        ours, peer = lambda: mask()._repr_html_(), lambda: imshow(dense())
    elif kind == "plot.mask":
        ours, peer = lambda: png(am.plot.mask(mask(), length)), lambda: imshow(dense())
    elif kind == "plot.weights":
        weights = np.random.default_rng(0).random((4, length, length), np.float32) * dense()
        ours, peer = lambda: png(am.plot.weights(weights, mask())), lambda: imshow(*weights)
    else:
        report = am.check_causal(lambda x: x + np.roll(x, -1, 1), np.arange(length)[None])
        ours, peer = lambda: png(am.plot.report(report)), lambda: imshow(report.influence)
    return Case(ours, {"imshow": peer}, tolerance=None)


def cases(backend):
    commands = []
    if backend.name == "torch" and importlib.util.find_spec("transformers"):
        commands += MODEL_COMMANDS
    if backend.name == "numpy":
        commands += COMMANDS
        for length in (16, 128, 1024, 8192):
            yield f"mask.show {length}", partial(text, length)
    if backend.name == "numpy" and importlib.util.find_spec("matplotlib"):
        commands += PLOT_COMMANDS
        for kind in ("notebook view", "plot.mask", "plot.weights", "plot.report"):
            for length in (16, 2048):
                yield f"{kind} {length}", partial(picture, kind, length)
    for words, *programs in commands:
        yield f"attnmask {words}", partial(command, words, *programs)
