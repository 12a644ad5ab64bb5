"""Writes story files, and reads them as `data show` does."""

import json
import re
import shlex

import pytest

from storyray import StoryrayError
from storyray.data.reading import data_settings, read_whole_stories


def write(folder, files):
    """Writes each text, bytes or list of records. Returns the one file, or else the folder."""
    for name, content in files.items():
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name if len(files) == 1 else folder


def read(data, *overrides):
    return [list(story.sentences) for story in read_whole_stories(data, data_settings(overrides))]


def first_advice(data, *overrides):
    """Returns the settings that a refusal names first, as a shell would pass them on."""
    with pytest.raises(StoryrayError) as refusal:
        read(data, *overrides)
    return shlex.split(re.search(r"(?:data\.[a-z_.]+=(?:'.*?'|\S+) )+", str(refusal.value))[0])
