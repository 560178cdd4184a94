"""This folder's tests again, on the oldest transformers that the extra allows."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
# The newest transformers brings `kernels`, in a version that the oldest cannot import.
RUN = """
import sys
sys.modules["kernels"] = None
import pytest, transformers
assert transformers.__version__ == sys.argv[1]
sys.exit(pytest.main(["-q", sys.argv[2]]))
"""


@pytest.mark.full
def test_the_oldest_transformers(tmp_path):
    project = (HERE.parents[1] / "pyproject.toml").read_text()
    (version,) = re.findall(r'"transformers>=([\d.]+)', project)
    install = ["-m", "pip", "install", "--quiet", "--target", tmp_path, f"transformers=={version}"]
    subprocess.run([sys.executable, *install], check=True)
    settings = {"PYTHONPATH": str(tmp_path), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    subprocess.run(
        [sys.executable, "-c", RUN, version, HERE], check=True, env=os.environ | settings
    )
