"""Python runs this in each process that a test starts with this folder on its path."""

import logging

# Whether a compilation is announced depends on the time, and a child's output must not.
logging.getLogger("jaxsync.compile").disabled = True
