"""Compiles a program, or loads it from an earlier run, and tells the user when that takes long."""

from jaxsync._cache.compile import cached_jit, compile_cached, remembered
from jaxsync._cache.digests import digest
from jaxsync._cache.reports import compiling
