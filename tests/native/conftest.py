import importlib
import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def make(tmp_path_factory):
    """Builds targets of examples/native in a copy of it, and returns that folder."""
    folder = tmp_path_factory.mktemp("native")
    for source in ("Makefile", "host.c", "relay.pyx"):
        shutil.copy(ROOT / "examples" / "native" / source, folder)
    shutil.copy(Path(__file__).with_name("driver.pyx"), folder)

    def run(target):
        settings = {
            "CFLAGS": f"-O0 -g0 {os.environ.get('CFLAGS', '')}",
            "PYTHONPATH": str(ROOT),  # An editable install does not show Cython where the .pxd files are.
            "LD_PRELOAD": "",  # The compiler need not run under a sanitizer.
        }
        command = ["make", f"PYTHON={sys.executable}", target]
        done = subprocess.run(command, cwd=folder, env=os.environ | settings, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return folder

    return run


def compiled(make, name):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(make(name + sysconfig.get_config_var("EXT_SUFFIX")))
        return importlib.import_module(name)


@pytest.fixture(scope="session")
def driver(make):
    return compiled(make, "driver")


@pytest.fixture(scope="session")
def relay(make):
    return compiled(make, "relay").relay
