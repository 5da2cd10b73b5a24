"""Installs attnmask from a wheel or URL into an empty environment, and uses it from elsewhere.

python tests/installed.py SOURCE
"""

import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

QUICKSTART = Path(__file__).resolve().parents[1] / "examples" / "quickstart.py"
INSPECT = """
import importlib.metadata, importlib.resources, sys
import attnmask
names = {d.name.replace("_", "-") for d in importlib.metadata.distributions()}
assert names == {"attnmask", "numpy", "array-api-compat"}, names
assert attnmask.__file__.startswith(sys.prefix), attnmask.__file__
assert importlib.resources.files("attnmask").joinpath("py.typed").is_file()
from attnmask import *
import attnmask.export
"""


def main(source):
    with tempfile.TemporaryDirectory() as folder:
        venv.create(folder)
        scripts = Path(folder, "Scripts" if os.name == "nt" else "bin")
        python = shutil.which("python", path=scripts)
        subprocess.check_call([sys.executable, "-m", "pip", "--python", python, "install", source])

        def output(program, *arguments):
            command = [scripts / program, *arguments]
            return subprocess.check_output(command, cwd=folder, text=True)

        output("python", "-c", INSPECT)
        printed = output("python", "-W", "error", shutil.copy(QUICKSTART, folder))
        assert "OK:" in printed and "LEAK:" in printed, printed
        assert output("attnmask", "show", "causal()", "2") == "# .\n# #\n"
    print(f"{source} installs and runs")


if __name__ == "__main__":
    main(sys.argv[1])
