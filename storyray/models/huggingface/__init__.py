"""Hugging Face models as generators, encoders and rewards. Only runs that name one import this."""

import os
import sys
from importlib.util import find_spec

from storyray.errors import StoryrayError

if not (find_spec("transformers") and find_spec("peft")):
    raise StoryrayError(
        "Pretrained models need the `pretrained` extra. In the clone, run: "
        "pip install '.[pretrained]'"
    )

from transformers.utils.import_utils import is_kernels_available

# Every process that loads or unpickles a model imports this package first.
# Asked for safetensors that a repository lacks, `transformers` would have the Hub convert its
# weights, which opens a pull request on that repository.
os.environ["DISABLE_SAFETENSORS_CONVERSION"] = "1"
# By default it also downloads kernels and runs them. Importing GPT-Neo does so whatever the
# variable says, unless the `kernels` package cannot be imported.
os.environ["USE_HUB_KERNELS"] = "NO"
sys.modules["kernels"] = None  # type: ignore[assignment]
is_kernels_available.cache_clear()
