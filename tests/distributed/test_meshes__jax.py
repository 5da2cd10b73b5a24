"""JAX takes its number of devices at start-up, so `meshes.py` runs in its own process."""

import os
import subprocess
import sys
from pathlib import Path


def test_on_four_cpu_devices():
    cases = Path(__file__).with_name("meshes.py")
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", cases],
        env=os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
