"""A wrapper through which the module inside can be used as if it were bare."""

import inspect
from typing import Any, Self

from flax import nnx
from flax.nnx.module import ModuleMeta

from jaxsync._watch import MISSING

# NNX looks for the first on every node, and hooks are found by the second: through a wrapper they
# would reach the module twice.
_NEVER_FORWARDED = ("set_view", "__", "_pytree__")


class WrapperType(ModuleMeta):
    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        wrapper = super().__call__(*args, **kwargs)
        wrapper._is_built = True
        return wrapper


class Wrapper(nnx.Module, metaclass=WrapperType):
    """Its own attributes are those of its class and of `__init__`. All others are the module's."""

    # Defaults for a copy that is being built, where a subclass's `__getattr__` would recurse.
    module: Any = None
    _is_built = False

    def __getattr__(self, name: str) -> Any:
        if self.module is None or name.startswith(_NEVER_FORWARDED):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        return getattr(self.module, name)

    def __setattr__(self, name: str, value: object) -> None:
        if self._is_own(name):
            super().__setattr__(name, value)
        else:
            setattr(self.module, name, value)

    def __delattr__(self, name: str) -> None:
        if self._is_own(name):
            super().__delattr__(name)
        else:
            delattr(self.module, name)

    def __dir__(self) -> list[str]:
        return sorted({*super().__dir__(), *dir(self.module)})

    def _is_own(self, name: str) -> bool:
        is_known = inspect.getattr_static(self, name, MISSING) is not MISSING
        return is_known or not self._is_built or name.startswith(_NEVER_FORWARDED)

    def train(self, mode: bool = True, **attributes: object) -> Self:  # type: ignore[override]
        """Calls the module's own `train`, or its `eval` if `mode` is false."""
        (self.module.train if mode else self.module.eval)(**attributes)
        return self

    def eval(self, **attributes: object) -> Self:
        return self.train(False, **attributes)
