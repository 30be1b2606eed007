"""Makes another method of a module its call."""

from typing import Any

from jaxsync._core import as_nnx, bridge, is_torch_module
from jaxsync._wrappers.forwarding import Wrapper, WrapperType


class _AdaptorType(WrapperType):
    def __call__(cls, module: object, *args: Any, **kwargs: Any) -> Any:
        if cls is ForwardAdaptor and is_torch_module(module):
            return bridge().ForwardAdaptor(module, *args, **kwargs)
        return super().__call__(module, *args, **kwargs)


class ForwardAdaptor(Wrapper, metaclass=_AdaptorType):
    """A module whose call runs `module.<name>`, on the same weights.

    `DataParallel` runs only a module's call in parallel, so `DataParallel(ForwardAdaptor(model,
    "encode"))` is how `encode` runs in parallel. Around a torch module it is a `torch.nn.Module`.
    """

    def __init__(self, module: object, name: str) -> None:
        module = as_nnx(module)
        if not isinstance(name, str) or not callable(getattr(module, name, None)):
            raise ValueError(f"{type(module).__name__} has no method {name!r} to adapt.")
        self.name = name
        self.module = module

    def __call__(self, *args: object, **kwargs: object) -> Any:
        return self.forward(*args, **kwargs)

    def forward(self, *args: object, **kwargs: object) -> Any:
        return getattr(self.module, self.name)(*args, **kwargs)
