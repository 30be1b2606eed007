"""Lets JAX and torch use the same GPUs in one process."""

from jaxsync._gpu.builds import cuda_build_error, require_matching_cuda_builds
from jaxsync._gpu.current import decorate_entries, keeps_current_gpu, on_callers_gpu
from jaxsync._gpu.memory import leave_gpu_memory_for_torch, with_memory_check

leave_gpu_memory_for_torch()
