"""Hugging Face models in storyray's roles. It is imported only by runs that name one."""

from importlib.util import find_spec

from storyray.errors import StoryrayError

if not (find_spec("transformers") and find_spec("peft")):
    raise StoryrayError(
        "Pretrained models need the `pretrained` extra. In the clone, run: "
        "pip install '.[pretrained]'"
    )
