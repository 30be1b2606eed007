"""Which globals a piece of code names."""

import dis
import functools
import types
from typing import NamedTuple

_ATTRIBUTE_OPS = {"LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR", "DELETE_ATTR"}
_GLOBAL_OPS = {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"}


class Read(NamedTuple):
    """A dotted name. It starts in the code's globals, or for an import in `sys.modules`."""

    names: tuple[str, ...]
    is_import: bool = False


@functools.lru_cache(4096)
def reads_of(code: types.CodeType, package: str | None) -> list[Read]:
    """Each global with the attributes that follow it, so that a module is read only in part.

    Many packages ask `sys.modules` whether torch is there, which reads only that entry.

    Examples:
        >>> def loss(x):
        ...     from options import decay
        ...     return config.loss.weight * helper(x, config) * decay
        >>> [".".join(read.names) for read in reads_of(loss.__code__, None)]
        ['config.loss.weight', 'helper', 'config', 'options.decay']
    """
    ops = [op for op in dis.get_instructions(code) if op.opname != "EXTENDED_ARG"]
    reads, imported, module = [], dict[str, Read](), ""
    for i, op in enumerate(ops):
        start = None
        if op.opname == "IMPORT_NAME":
            level, wanted = ops[i - 2].argval, ops[i - 1].argval
            parent = (package or "").rsplit(".", level - 1)[0] if level else ""
            module = f"{parent}.{op.argval}".strip(".")
            module = module if wanted else module.partition(".")[0]
        if op.opname in ("IMPORT_NAME", "IMPORT_FROM"):
            found = Read((module, op.argval) if op.opname == "IMPORT_FROM" else (module,), True)
            if ops[i + 1].opname == "STORE_FAST":  # it is read where that variable is
                imported[ops[i + 1].argval] = found
            elif ops[i + 1].opname != "IMPORT_FROM":
                reads.append(found)
        elif op.opname in _GLOBAL_OPS:
            start = Read((op.argval,))
        elif op.opname.startswith(("LOAD_FAST", "STORE_FAST_LOAD")):
            # Since Python 3.13 one instruction may load two variables.
            *others, last = op.argval if isinstance(op.argval, tuple) else (op.argval,)
            reads += [imported[name] for name in others if name in imported]
            start = imported.get(last)
        if start:
            end = next(j for j in range(i + 1, len(ops)) if ops[j].opname not in _ATTRIBUTE_OPS)
            attributes = tuple(attribute.argval for attribute in ops[i + 1 : end])
            names, after = start.names + attributes, ops[end]
            if (
                names[:2] == ("sys", "modules")
                and isinstance(after.argval, str)
                and after.opname == "LOAD_CONST"
            ):
                reads.append(Read((after.argval,), is_import=True))
            elif names != ("sys", "modules") or after.opname != "CONTAINS_OP":
                reads.append(start._replace(names=names))
    return list(dict.fromkeys(reads))
