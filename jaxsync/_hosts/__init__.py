"""The processes of a run: what they tell each other, and what they do about signals."""

from jaxsync._hosts.hosts import HostBatch, Hosts
from jaxsync._hosts.interrupts import interruptible_until_donated, signals_held
from jaxsync._hosts.preemption import EXIT_STATUS, Notice, Preemption, expect_preemption
