"""The array libraries and devices that the suite can run on."""

import importlib
from dataclasses import dataclass

import numpy as np
import pytest
from array_api_compat import array_namespace, device

MODULES = {
    "numpy": "numpy",
    "strict": "array_api_strict",
    "torch": "torch",
    "jax": "jax.numpy",
    "cupy": "cupy",
    "torch-cuda": "torch",
    "jax-cuda": "jax.numpy",
}
GPU = ("cupy", "torch-cuda", "jax-cuda")


def to_numpy(x):
    """Copy any backend's array to NumPy; bfloat16 widens to float32."""
    library = type(x).__module__.partition(".")[0]
    if library == "torch":
        x = x.detach().cpu()
        return (x.float() if "bfloat16" in str(x.dtype) else x).numpy().copy()
    if library == "cupy":
        x = x.get()
    if library == "array_api_strict":
        x = x.to_device(x.__array_namespace__().Device("CPU_DEVICE"))
        return np.from_dlpack(x).copy()
    x = np.array(x)
    return x.astype(np.float32) if x.dtype.name == "bfloat16" else x


@dataclass(frozen=True)
class Backend:
    """A library on a device: the value of the `xp` fixture."""

    name: str

    @property
    def library(self):
        return self.name.removesuffix("-cuda")

    @property
    def module(self):
        return importlib.import_module(MODULES[self.name])

    @property
    def device(self):
        if self.library == "jax":
            platform = "gpu" if self.name in GPU else "cpu"
            return importlib.import_module("jax").devices(platform)[0]
        if self.name == "strict":  # not the default device, so that a forgotten device= fails
            return self.module.Device("device1")
        return "cuda:0" if self.name == "torch-cuda" else None

    @property
    def mutable(self):
        return self.library != "jax"

    def dtype(self, name):
        """The dtype called `name`; skips the test where the library has no such dtype."""
        if self.library == "jax" and name.endswith("64"):
            pytest.skip("JAX is 32-bit by default")
        if name == "bfloat16" and self.library in ("numpy", "cupy"):
            return np.dtype(importlib.import_module("ml_dtypes").bfloat16)
        if self.name == "strict" and name.endswith("float16"):
            pytest.skip("the array API standard has no half precision")
        return getattr(self.module, "bool_" if (self.name, name) == ("cupy", "bool") else name)

    def asarray(self, values, dtype=None):
        """A new array on this backend. Floats are float32 unless `dtype` names another."""
        values = np.array(values)
        if dtype is None and values.dtype.kind == "f":
            dtype = "float32"
        options = {} if self.device is None else {"device": self.device}
        return self.module.asarray(values, dtype=dtype and self.dtype(dtype), **options)

    def read(self, x):
        """`x` as NumPy, after checking that it belongs to this library and device."""
        sample = self.asarray([0])
        assert array_namespace(x) is array_namespace(sample)
        assert device(x) == device(sample)
        return to_numpy(x)
