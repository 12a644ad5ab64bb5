import os
import shutil
from contextlib import ExitStack

import pytest

import storyray
from tests.cluster.hosts import Host


@pytest.fixture(scope="module")
def hosts():
    """Makes hosts by name. The laptop comes first, and has a workspace in ~/work."""
    tools = ("unshare", "nsenter", "ip", "ssh", "rsync", "ps", "/usr/sbin/sshd")
    if not all(map(shutil.which, tools)) or os.geteuid():
        pytest.fail(f"These tests need root on Linux, and: {', '.join(tools)}.")
    made = {}
    with ExitStack() as stack:

        def host(name):
            if name not in made:
                made[name] = Host(name, made.get("laptop"))
                stack.callback(made[name].kill)
            return made[name]

        with pytest.MonkeyPatch.context() as patch:
            # A path through /proc leads into the host only while it is left unresolved.
            patch.setattr("pathlib.Path.resolve", lambda path: path)
            storyray.workspace(host("laptop").home / "work")
        host("s3").serve_aws()
        yield host
