"""Makes a process note down its title and its peak GPU memory, twice a second.

Python imports this at start-up when its folder is on PYTHONPATH, so it reaches Ray's workers too.
"""

import json
import os
import sys
import threading
import time
from pathlib import Path

import psutil


def watch(folder):
    draft, titles, last = folder / f"{os.getpid()}.draft", set(), None
    while folder.exists():
        titles.update(psutil.Process().cmdline()[:1])  # it changes as an actor starts and ends
        # Importing torch, or starting CUDA, would change what is being measured.
        cuda = sys.modules.get("torch.cuda")
        started = getattr(cuda, "is_initialized", bool)()
        note = [os.getpid(), " ".join(sorted(titles)), cuda.max_memory_reserved() if started else 0]
        if note != last:
            draft.write_text(json.dumps(last := note))
            draft.replace(draft.with_suffix(".json"))
        time.sleep(0.5)


threading.Thread(target=watch, args=[Path(os.environ["STORYRAY_TEST_PROBE"])], daemon=True).start()
