"""A Linen module and its variables as an NNX model, with a mode that `eval()` switches."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NoReturn

import flax.linen as nn
import jax
from flax import nnx
from flax.traverse_util import flatten_dict, unflatten_dict

from jaxsync._core import AXIS, as_nnx, warn_user
from jaxsync._model import attributes
from jaxsync._norm import synchronizing

#: The names under which Linen code takes the mode, and the value that each has in training.
_MODE_NAMES = {
    **dict.fromkeys(["train", "training", "is_train", "is_training"], True),
    **dict.fromkeys(["deterministic", "use_running_average"], False),
}


def as_model(model: object) -> nnx.Module:
    """The NNX model that a trainer works on."""
    if isinstance(model, tuple) and len(model) == 2 and isinstance(model[0], nn.Module):
        return LinenModel(*model)
    if not isinstance(model, nn.Module):
        return as_nnx(model, "model")
    if model.scope is None:
        raise TypeError(
            f"`model` is a Linen {type(model).__name__} without its variables. Pass "
            "`module.bind(module.init(key, example))`."
        )
    keys = {name: lazy.as_jax_rng() for name, lazy in model.scope.rngs.items()}
    return LinenModel(*model.unbind(), keys)


class _Definition:
    """Makes a Linen module hashable, as a graph definition must be, whatever its fields hold."""

    #: The class of its `params`, which the masks that were written for them have too.
    container: type = dict

    def __init__(self, module: nn.Module, container: type) -> None:
        self.module, self.container = module, container

    def __deepcopy__(self, memo: object) -> "_Definition":
        return self


class LinenScope(nnx.Module):
    """The variables of one Linen submodule, from all collections, and its own submodules."""

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            "A Linen submodule runs only inside its model. Call it as in "
            "`model(x, method=lambda module, x: module.encoder(x))`."
        )


class LinenModel(nnx.Module):
    """Calls like `module.apply`, and keeps what the call does to the variables.

    Each variable is an attribute under its Linen path, as in `model.Dense_0.kernel`. Batch norm is
    synchronized. An argument such as `train` or `deterministic` that a call leaves out is set from
    the model's mode.
    """

    def __init__(
        self,
        module: nn.Module,
        variables: Mapping[str, Mapping[str, object]],
        keys: Mapping[str, jax.Array] | None = None,
    ) -> None:
        if not isinstance(variables, Mapping) or (variables and "params" not in variables):
            raise TypeError(
                "A Linen module's variables must be what `init` returns, with `'params'` among "
                "their keys. For parameters alone, pass `{'params': params}`."
            )
        container = nn.FrozenDict if isinstance(variables.get("params"), nn.FrozenDict) else dict
        self._definition, self.deterministic = _Definition(module, container), False
        defaults = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
        self._rngs = nnx.Rngs(**{**defaults, **(keys or {})})
        for (collection, *path), value in flatten_dict(nn.FrozenDict(variables).unfreeze()).items():
            node: nnx.Module = self
            for name in path[:-1]:
                if not isinstance(vars(node).get(name), LinenScope):
                    _add(node, name, LinenScope())
                node = vars(node)[name]
            kind = nnx.variable_type_from_name(collection, allow_register=True)
            _add(node, path[-1], kind(value))

    @property
    def training(self) -> bool:
        return not self.deterministic

    @property
    def variables(self) -> dict[str, Any]:
        """The present variables, as `module.apply` takes them."""
        return unflatten_dict({path: v.get_raw_value() for path, v in _variables(self).items()})

    def __call__(
        self,
        *args: object,
        method: Callable[..., object] | str | None = None,
        mutable: str | Collection[str] = (),
        **kwargs: Any,
    ) -> Any:
        """With `mutable`, it also returns those collections, such as what layers have sown."""
        module, held = self._definition.module, _variables(self)
        function = getattr(module, method or "__call__") if not callable(method) else method
        if callable(method) and not inspect.ismethod(method):
            function = functools.partial(method, module)
        kwargs, is_training = self._with_mode(function, args, kwargs)
        if not self.training:
            fields = (name for name in _MODE_NAMES if name in module.__dataclass_fields__)
            stated = (name for name in fields if isinstance(getattr(module, name), bool))
            modes: dict[str, Any] = {name: not _MODE_NAMES[name] for name in stated}
            module = module.clone(**modes)

        # What is sown grows with each call, so it is no state.
        sown = {path[0] for path, v in held.items() if isinstance(v.get_raw_value(), tuple)}
        kept = {path[0] for path in held} - sown - {"params"}
        kept -= set() if is_training else {"batch_stats"}
        asked = {mutable} if isinstance(mutable, str) else set(mutable)
        variables = {name: tree for name, tree in self.variables.items() if name not in sown}
        rngs = {name: stream() for name, stream in self._rngs.items()}
        with synchronizing(AXIS):
            result, updates = module.apply(
                variables, *args, method=method, rngs=rngs, mutable=sorted(kept | asked), **kwargs
            )
        for path, value in flatten_dict(updates).items():
            if path[0] in kept and path in held:
                held[path].set_raw_value(value)
        return (
            (result, {name: updates[name] for name in asked & updates.keys()}) if asked else result
        )

    def __getattr__(self, name: str) -> Any:
        """The module's methods and fields."""
        definition = vars(self).get("_definition")
        if definition is None or name.startswith("_") or hasattr(nn.Module, name):
            raise AttributeError(
                f"A Linen model under a trainer has no `{name}`. Call it directly."
            )
        value = getattr(definition.module, name)
        return functools.partial(self, method=name) if inspect.ismethod(value) else value

    def _with_mode(
        self, function: Callable[..., object], args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[dict[str, Any], bool]:
        """The keywords with the mode filled in, and whether the call is in training mode."""
        signature = inspect.signature(function)
        given = signature.bind_partial(*args, **kwargs).arguments
        is_training = self.training
        for name in (name for name in _MODE_NAMES if name in signature.parameters):
            if name not in given and getattr(self._definition.module, name, None) is None:
                kwargs = {**kwargs, name: _MODE_NAMES[name] == self.training}
            elif given.get(name) is _MODE_NAMES[name] and not self.training:
                is_training = True
                warn_user(
                    f"The model is in eval mode, but is called with `{name}={given[name]}`. Leave "
                    "that argument out, and the model's mode sets it."
                )
        return kwargs, is_training


def _add(node: nnx.Module, name: str, child: LinenScope | nnx.Variable) -> None:
    if name in vars(node) or hasattr(type(node), name):
        raise ValueError(f"The Linen variables use the name `{name}`, which is taken. Rename it.")
    setattr(node, name, child)


def _variables(node: nnx.Module, path: tuple[str, ...] = ()) -> dict[tuple[str, ...], nnx.Variable]:
    """By collection and path."""
    found: dict[tuple[str, ...], nnx.Variable] = {}
    for name, child in attributes(node).items():
        if isinstance(child, LinenScope):
            found |= _variables(child, (*path, name))
        elif isinstance(child, nnx.Variable):
            found[nnx.variable_name_from_type(type(child)), *path, name] = child
    return found
