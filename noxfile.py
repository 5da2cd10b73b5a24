"""`nox` runs the light sessions; `nox --list` shows all. Arguments after `--` go to the tool."""

import shutil
import sys
from pathlib import Path

import nox
from nox.command import CommandFailed

nox.needs_version = ">=2025.10"
nox.options.download_python = "never"
nox.options.error_on_missing_interpreters = True
nox.options.reuse_venv = "yes"

ROOT = Path(__file__).resolve().parent
PYPROJECT = nox.project.load_toml(ROOT / "pyproject.toml")
PROJECT = PYPROJECT["project"]
CPU_BACKENDS = "numpy,strict,torch,jax"
TORCH = "torch==2.13.0"
TORCH_CPU_INDEX = "https://download.pytorch.org/whl/cpu"


def install(session, *needs, pins=()):
    """The checkout, with the extras and dependency groups of pyproject.toml that `needs` names."""
    if "torch" in needs:
        install_cpu_torch(session)
    extras = [name for name in needs if name in PROJECT["optional-dependencies"]]
    groups = nox.project.dependency_groups(PYPROJECT, *[n for n in needs if n not in extras])
    session.install("-e", f".[{','.join(extras)}]" if extras else ".", *groups, *pins)
    if "peers" in needs:  # its masks need torch alone
        session.install("--no-deps", *nox.project.dependency_groups(PYPROJECT, "peers-no-deps"))


def install_cpu_torch(session):
    """On Linux, PyPI's torch brings gigabytes of CUDA libraries."""
    if sys.platform != "linux":
        return session.install(TORCH)
    try:
        session.install(f"{TORCH}+cpu")
    except CommandFailed:
        session.log("pip's own sources have no CPU build of torch; taking PyTorch's")
        session.install("--index-url", TORCH_CPU_INDEX, f"{TORCH}+cpu")


def pytest(session, backends, *options):
    session.run("pytest", "-q", f"--backend={backends}", *options, *session.posargs)


@nox.session
def numpy(session):
    """The suite with no array library but NumPy."""
    install(session, "test")
    pytest(session, "numpy")


@nox.session
def strict(session):
    """The suite on array-api-strict, and the pictures."""
    install(session, "test", "strict", "plot", "notebook")
    pytest(session, "strict", "--with=plot")


@nox.session
def torch(session):
    """The suite on PyTorch's CPU build."""
    install(session, "test", "torch")
    pytest(session, "torch")


@nox.session
def jax(session):
    """The suite on JAX, on the CPU."""
    install(session, "test", "jax", "flax")
    pytest(session, "jax")


@nox.session
def lint(session):
    """Style and formatting."""
    session.install(*nox.project.dependency_groups(PYPROJECT, "lint"))
    session.run("ruff", "check", *session.posargs)
    session.run("ruff", "format", "--check", *session.posargs)


@nox.session(default=False, tags=["ci"])
def types(session):
    """mypy, with the frameworks' own types."""
    install(session, "types", "torch", "jax", "plot", "transformers")
    session.run("mypy", *session.posargs)


@nox.session(default=False, tags=["ci"])
def package(session):
    """A built wheel and a git URL each install and run elsewhere, with nothing optional."""
    session.install(*nox.project.dependency_groups(PYPROJECT, "package"))
    folder = Path(session.create_tmp()).resolve()
    shutil.rmtree(folder / "dist", ignore_errors=True)
    session.run("python", "-m", "build", "--outdir", folder / "dist", silent=True)  # via the sdist
    session.run("twine", "check", "--strict", *folder.glob("dist/*"))
    for source in (*folder.glob("dist/*.whl"), f"git+{ROOT.as_uri()}"):
        session.run("python", "tests/installed.py", source)


@nox.session(default=False, tags=["ci"], python=nox.project.python_versions(PYPROJECT))
def pythons(session):
    """The suite on NumPy in each supported Python, with the newest releases that it has."""
    install(session, "test", "plot", "notebook")
    pytest(session, "numpy", "--with=plot")


@nox.session(default=False, tags=["ci"], python=nox.project.python_versions(PYPROJECT)[0])
def oldest(session):
    """The suite with each library at the lower bound that pyproject.toml gives."""
    extras = ("torch", "jax", "plot")
    bounds = [line for extra in extras for line in PROJECT["optional-dependencies"][extra]]
    pins = [line.replace(">=", "==") for line in PROJECT["dependencies"] + bounds]
    pins.append("pyparsing<3.3")  # later ones warn about that matplotlib, and warnings are errors
    install(session, "test", "notebook", "flax", *extras, pins=pins)
    pytest(session, "numpy,torch,jax", "--with=plot")


@nox.session(default=False, tags=["ci"])
def integrations(session):
    """The suite with all CPU backends at once, and against transformers, Dask and other masks."""
    install(session, "test", "strict", "torch", "jax", "plot", "notebook", "peers", "dask")
    pytest(session, CPU_BACKENDS, "--with=transformers,peers,plot,dask")


@nox.session(default=False, tags=["ci"])
def models(session):
    """Pretrained models, which it downloads from Hugging Face."""
    install(session, "test", "strict", "torch", "jax", "peers")
    pytest(session, CPU_BACKENDS, "--with=models", "--only-with")


@nox.session(default=False, tags=["ci"], name="compile")
def inductor(session):
    """torch.compile through Inductor, which needs a C++ compiler."""
    install(session, "test", "torch")
    pytest(session, "torch", "--with=compile", "--only-with")


@nox.session(default=False, tags=["ci"])
def kernels(session):
    """The GPU kernels as far as they go with no GPU: compiled, and run by Triton's interpreter."""
    install(session, "test", "torch", "kernels")
    pytest(session, "numpy,torch", "--with=kernels", "--only-with")


@nox.session(default=False, tags=["ci"])
def benchmarks(session):
    """A quick run of the benchmarks. For the full one: nox -s benchmarks -- --backend torch"""
    install(session, "test", "torch", "jax", "peers")
    session.run("python", "-m", "benchmarks", *(session.posargs or ["--quick"]))


@nox.session(default=False, tags=["ci"])
def gpu(session):
    """The suite and the benchmarks on CuPy and on the CUDA builds of PyTorch and JAX."""
    if not shutil.which("nvidia-smi"):
        session.skip("the GPU tests DID NOT RUN: this machine has no NVIDIA driver")
    install(session, "test", "gpu", "flax")
    session.run("python", "benchmarks/gpu.py", *session.posargs)
