"""Reading the environment, without loading JAX or MPI. docs/running.md lists the settings."""

import os

from mpiad.errors import Error, located


def choice(name: str, *words: str) -> str:
    """The value of a variable that must be one of these words, or "" if it is not set."""
    text = os.environ.get(name, "")
    if text and text not in words:
        raise Error(located(f"{name} is {text!r}. Set it to {' or '.join(words)}, or unset it."))
    return text


def slurm_tasks() -> str:
    """How many processes like this one srun has started.

    In the shell of `srun --pty`, only one task runs.
    """
    return "1" if "SLURM_PTY_PORT" in os.environ else os.environ.get("SLURM_STEP_NUM_TASKS", "1")
