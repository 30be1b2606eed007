"""What synchronizing costs: a ResNet-50 step beside the same step with `axis_name=None`."""

import jaxsync
from benchmarks.support.steps import jaxsync_step
from benchmarks.support.timing import compare_two
from benchmarks.support.workloads import ROWS

if __name__ == "__main__":
    jaxsync.use_cpu_devices(2)
    work = ROWS["resnet50"]()
    steps = {"synchronized": jaxsync_step(work), "each device alone": jaxsync_step(work, None)}
    compare_two(steps, rounds=8, repeats=2)
