"""Runs torch code on a twin of a model, with tensors that have no values, and reports what it did.

`convert` and `function` raise for what in the report they cannot keep. The wrapper leaves such a
call to torch.
"""

from torch_bridge._capture.trial import Change, Report, Trial, traced_in
from torch_bridge._capture.watch import TorchWatch
