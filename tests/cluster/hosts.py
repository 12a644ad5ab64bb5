"""Hosts made of namespaces, on a bridge with no way out and no DNS.

Each has its own network, processes, name, home and /tmp, and none can see the checkout's package.
So `ray stop` reaches nothing of this machine's, and a job must bring its own code.
"""

import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
ADDRESSES = {"laptop": "10.77.0.1", "head": "10.77.0.2", "worker": "10.77.0.3", "s3": "10.77.0.4"}
HOME = "/run/home"
AWS = {
    "AWS_ENDPOINT_URL": f"http://{ADDRESSES['s3']}:5000",
    "AWS_ACCESS_KEY_ID": "testing",
    "AWS_SECRET_ACCESS_KEY": "not-a-real-secret",
    "AWS_DEFAULT_REGION": "us-west-2",
    "AWS_EC2_METADATA_DISABLED": "true",
}

_BOOT = r"""
set -eu
hostname "$NAME"
ip link set lo up
mount -t tmpfs tmpfs /run
mount -t tmpfs tmpfs /dev/shm
mkdir -p /run/sshd /run/tmp "$HOME/.ssh"
for kept in "$@"; do # what the tests run from may itself be under /tmp
  case $kept in /tmp/*) mkdir -p "/run$kept" && mount --rbind "$kept" "/run$kept" ;; esac
done
chmod 1777 /run/tmp && mount --rbind /run/tmp /tmp
mount -t tmpfs tmpfs "$1/storyray"
replace() { cat >"/run/$1" && mount --bind "/run/$1" "/etc/$1"; }
printf 'root:*:0:0::%s:/bin/bash\nsshd:*:101:65534::/run/sshd:/bin/false\n' "$HOME" | replace passwd
printf '%s: files\n' passwd group shadow hosts | replace nsswitch.conf
printf '127.0.0.1 localhost\n127.0.1.1 %s\n' "$NAME" | replace hosts # as Debian has it
echo '. ~/.bashrc' >"$HOME/.profile"
echo ready
read -r _ || true # until the tests end, however they do
"""


class Host:
    def __init__(self, name, bridge=None):
        self.address = ADDRESSES[name]
        spaces = ("--net", "--pid", "--mount", "--uts", "--ipc")
        self._unshare = subprocess.Popen(
            [
                *("unshare", *spaces, "--fork", "--kill-child", "--mount-proc"),
                *("bash", "-c", _BOOT, "boot", str(ROOT), sys.prefix, sys.base_prefix),
            ],
            env={"PATH": os.environ["PATH"], "HOME": HOME, "NAME": name},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        assert self._unshare.stdout.readline() == "ready\n"
        (self._init,) = psutil.Process(self._unshare.pid).children()
        self.home = Path(f"/proc/{self._init.pid}/root{HOME}")
        """The host's home folder, by the path at which this process can reach it."""
        if bridge is None:
            self.run("ip link add eth0 type bridge")
        else:
            pair = f"ip link add {name} up master eth0 type veth peer eth0 netns {self._init.pid}"
            subprocess.run(
                ["nsenter", "-t", str(bridge._init.pid), "-n", *pair.split()], check=True
            )
        self.run(f"ip addr add {self.address}/24 dev eth0 && ip link set eth0 up")

    def start(self, script, **options):
        """Starts a script in the host's home, with the tests' own Python first on the path."""
        env = {"PATH": f"{sys.prefix}/bin:{os.environ['PATH']}", "HOME": HOME, **AWS}
        enter = ["nsenter", "-t", str(self._init.pid), "-n", "-p", "-m", "-u", "-i"]
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
        return subprocess.Popen(
            [*enter, "bash", "-c", f"cd && {script}"],
            env=env,
            stdin=subprocess.DEVNULL,
            text=True,
            **options,
        )

    def run(self, script, check=True, timeout=420):
        """Runs a script. Output goes to a file, as a shared SSH link would hold a pipe open."""
        with tempfile.TemporaryFile("w+") as output:
            status = self.start(script, stdout=output, stderr=subprocess.STDOUT).wait(timeout)
            output.seek(0)
            done = subprocess.CompletedProcess(script, status, output.read())
        assert not check or status == 0, f"{script}\n{done.stdout[-6000:]}"
        return done

    def python(self, code):
        return self.run(f"python -c {shlex.quote(code)}").stdout

    def serve_ssh(self, public_key):
        """Starts sshd, on a host that has the libraries and the bucket's credentials."""
        (self.home / ".ssh" / "authorized_keys").write_text(public_key)
        (self.home / ".bashrc").write_text("".join(f"export {k}={v}\n" for k, v in AWS.items()))
        (self.home / "storyray-env").symlink_to(sys.prefix)
        self.run(
            "ssh-keygen -q -t ed25519 -N '' -f /run/host_key && /usr/sbin/sshd -f /dev/null "
            "-h /run/host_key -o StrictModes=no -o PasswordAuthentication=no"
        )

    def serve_aws(self):
        self.start(f"moto_server -H {self.address} -p 5000")
        wait_for(lambda: not self.run(f": </dev/tcp/{self.address}/5000", check=False).returncode)

    def processes(self):
        """Returns the title of each process on the host."""
        return self.run("ps -eo args").stdout

    def kill(self):
        """Kills every process at once, as a power cut would."""
        if self._unshare.poll() is None:
            self._init.kill()
            self._unshare.wait()


def wait_for(condition, seconds=180, pause=0.5):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return found


def fill_in(file, **values):
    """Changes a cluster file as a user does: its placeholders, and only in the part at its top."""
    top, rule, rest = file.read_text().partition("-" * 80 + "\n")
    for name, value in values.items():
        assert name in top
        top = top.replace(name, value)
    file.write_text(top + rule + rest)
