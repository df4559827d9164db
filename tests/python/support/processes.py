import os
import subprocess
import sys

from .shared_data import REPOSITORY


def run_python(*arguments, **environment):
    """Run a new interpreter in the repository, assert that it succeeds, and return its output."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=REPOSITORY,
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, f"{done.stdout[-8000:]}\n{done.stderr[-4000:]}"
    return done.stdout
