"""Watches the torch modules that a function calls without being given them."""

import contextlib
import threading
from collections.abc import Collection, Hashable, Iterator

from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from torch_bridge._state import Fingerprints


class ClosedOverModules:
    """Such a module is a constant: whatever a capture assigns to it is taken back.

    Args:
        own: The `id`s of the modules to leave alone.
    """

    def __init__(self, own: Collection[int]) -> None:
        self._own = own
        self._saved: dict[int, tuple[nn.Module, list[dict[str, object]]]] = {}

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        thread = threading.get_ident()

        def note(module: nn.Module, args: object) -> None:
            if threading.get_ident() == thread and id(module) not in self._own:
                self._saved.setdefault(id(module), (module, list(map(dict, _tables(module)))))

        with register_module_forward_pre_hook(note):
            try:
                yield
            finally:
                for module, saved in self._saved.values():
                    for table, before in zip(_tables(module), saved, strict=True):
                        table.update(before)
                        for name in table.keys() - before.keys():
                            del table[name]

    def assignments(self) -> dict[tuple[int, str], Hashable]:
        """A fingerprint of each attribute that has been assigned, by module and name."""
        fingerprint = Fingerprints()
        return {
            (key, f"{type(module).__name__}.{name}"): fingerprint(value)
            for key, (module, saved) in self._saved.items()
            for table, before in zip(_tables(module), saved, strict=True)
            for name, value in table.items()
            if value is not before.get(name)
        }


def _tables(module: nn.Module) -> list[dict]:
    return [vars(module), module._parameters, module._buffers]
