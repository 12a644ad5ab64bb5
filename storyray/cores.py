"""How many processor cores this process may use, and how its threads share them with other work."""

import os


def usable_cores() -> int:
    """Counts the cores that the process's affinity and its container's quota allow."""
    import joblib

    return int(joblib.cpu_count())


def openmp_variables() -> dict[str, str]:
    """Returns the variables that make OpenMP's idle threads sleep within microseconds.

    By default they spin for milliseconds. When other work holds a core, the spinning thread takes
    the time that its partner needs, and a step can take ten times as long. A user's own choice of
    these variables wins.
    """
    if "OMP_WAIT_POLICY" in os.environ:
        return {}
    defaults = {"GOMP_SPINCOUNT": "3000", "KMP_BLOCKTIME": "0"}  # for GNU's runtime, and LLVM's
    return {name: os.environ.get(name, value) for name, value in defaults.items()}
