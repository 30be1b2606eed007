"""Python imports this at its start. JAX looks for /dev/nvidia0 before it tries its CUDA plugin."""

import os

_exists = os.path.exists
os.path.exists = lambda path: path == "/dev/nvidia0" or _exists(path)
