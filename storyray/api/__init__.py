"""Each command as a Python function. These are entry points: the logic is in the layers below."""

import os

from storyray.cores import usable_cores

# Torch would size its thread pool by the machine's cores, whatever a container's quota.
if usable_cores() < (os.cpu_count() or 1):
    os.environ.setdefault("OMP_NUM_THREADS", str(usable_cores()))
