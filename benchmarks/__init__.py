"""Measurements, which `python -m benchmarks` runs. No test depends on them."""

import os

os.environ["JAXSYNC_CACHE"] = "off"  # one that needs the cache gives it a directory of its own
os.environ["JAXSYNC_QUIET_COMPILE"] = "1"
