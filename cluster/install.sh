#!/usr/bin/env bash
# Run on every node by `ray up`: the pinned Python and libraries, in ~/storyray-env.
set -euo pipefail
PYTHON=3.11 UV=0.14.0
here=$(dirname "$0") environment=$HOME/storyray-env

if [[ ! -x $environment/bin/python ]]; then # uv fetches a Python where the system has none
  curl -LsSf "https://astral.sh/uv/$UV/install.sh" | UV_UNMANAGED_INSTALL=$here/uv sh
  "$here/uv/uv" venv --seed --python "$PYTHON" "$environment"
fi
"$environment/bin/python" -V | grep -q " $PYTHON\." || {
  echo "$environment does not have Python $PYTHON. Move it away, and run \`ray up\` again." >&2
  exit 1
}
"$environment/bin/python" -m pip install --quiet --disable-pip-version-check \
  --constraint "$here/constraints.txt" --requirement "$here/requirements.txt"

# Ray runs its commands in a new shell each time. It would also refuse a worker whose system has
# another patch release of Python than the head's.
line='export PATH=$HOME/storyray-env/bin:$PATH RAY_DEFAULT_PYTHON_VERSION_MATCH_LEVEL=minor'
grep -qxF "$line" ~/.bashrc 2>/dev/null || echo "$line" >>~/.bashrc
