import shutil
import sys

import pytest
from playwright.sync_api import sync_playwright

from tests.support import REPOSITORY_ROOT
from tests.system.support import run_command


@pytest.fixture(scope="session")
def wheel_path(tmp_path_factory):
    directory = tmp_path_factory.mktemp("dist")
    run_command(sys.executable, "-m", "build", "--wheel", "--outdir", directory, REPOSITORY_ROOT)
    return next(directory.glob("*.whl"))


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=shutil.which("chromium"))


@pytest.fixture
def install_in_venv(tmp_path):
    """A function that installs into a new venv outside the checkout and returns its `bin`."""
    venv_directory = tmp_path / "venv"

    def install_requirements(*requirements, python=sys.executable):
        run_command(python, "-m", "venv", venv_directory)
        run_command(venv_directory / "bin/pip", "install", "--no-compile", *requirements)
        return venv_directory / "bin"

    yield install_requirements
    shutil.rmtree(venv_directory, ignore_errors=True)
