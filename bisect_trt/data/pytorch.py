"""Run and export a PyTorch module. This is the only file that imports PyTorch."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..core.errors import InputError, SetupError
from ..core.text import printable
from ..model.values import BFLOAT16
from .eager import Call, Eager

try:
    import torch
    from torch.utils._pytree import tree_leaves, tree_map_only
except ImportError as error:
    raise SetupError(f"check_export needs PyTorch ({error}). Run `pip install 'bisect-trt[torch]'`.") from error

# A trace is right for its own example by construction. These factors change sizes and signs, and so flip branches.
_FACTORS = (-1.5, 0.5)


class Example:
    """A module with its arguments: a tensor, a tuple, or a mapping of keyword arguments."""

    def __init__(self, module: Any, args: Any) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"check_export takes a torch.nn.Module, not {type(module).__name__}. Give the module.")
        self._module = module
        keywords = isinstance(args, Mapping)
        self._args = () if keywords else tuple(args) if isinstance(args, tuple | list) else (args,)
        self._keywords = dict(args) if keywords else {}

    def record(self, varied: bool) -> Eager:
        """With `varied`, also on other values than the example's, as far as the module gives numbers for those."""
        try:
            calls = [self._call(torch.clone)]
        except Exception as error:
            raise InputError(f"The module fails on these arguments: {printable(repr(error))}. Check them.") from error
        for factor in _FACTORS if varied else ():
            with contextlib.suppress(Exception):
                call = self._call(partial(_varied, factor))
                calls += [call] if all(np.isfinite(array).all() for array in call.outputs) else []
        return Eager(calls, any(tensor.is_cuda for tensor in _tensors((self._args, self._keywords))))

    def export(self, path: Path) -> None:
        """With the default exporter or, if that refuses the module, by tracing it."""
        failures = []
        for dynamo in (True, False):
            args, keywords = tree_map_only(torch.Tensor, torch.clone, (self._args, self._keywords))
            try:
                with self._evaluating():
                    torch.onnx.export(self._module, args, path, kwargs=keywords, dynamo=dynamo, verbose=False)
                return
            except Exception as error:
                failures.append(error)
        raise InputError(
            f"Neither of PyTorch's exporters takes the module: {printable(repr(failures[-1]))}. "
            "Export it yourself, and give the file as `model`."
        ) from failures[0]

    def _call(self, change: Any) -> Call:
        args, keywords = tree_map_only(torch.Tensor, change, (self._args, self._keywords))
        named = inspect.signature(self._module.forward).bind(*args, **keywords).arguments
        call = Call([(name, _array(tensor)) for name, value in named.items() for tensor in _tensors(value)])
        # Holding each tensor keeps its id unique, and its version tells when it was changed in place.
        seen: dict[tuple[int, int], tuple[Any, np.ndarray | None]] = {
            _identity(tensor): (tensor, None) for tensor in _tensors((args, keywords))
        }
        running = [""]

        def keep(label: str, values: Any) -> None:
            for tensor in _tensors(values):
                if _identity(tensor) not in seen and not isinstance(tensor, torch.nn.Parameter):
                    seen[_identity(tensor)] = tensor, (array := _array(tensor))
                    call.add(running[-1], label, array)

        def entering(name: str, _: Any, *inputs: Any) -> None:
            keep(f"input of {name}", inputs)
            running.append(name)

        def leaving(name: str, _: Any, inputs: Any, outputs: Any) -> None:
            keep(name, outputs)
            running.pop()

        with contextlib.ExitStack() as stack, self._evaluating():
            for name, child in self._module.named_modules():
                if name and not isinstance(child, torch.jit.ScriptModule):
                    stack.enter_context(child.register_forward_pre_hook(partial(entering, name), with_kwargs=True))
                    stack.enter_context(child.register_forward_hook(partial(leaving, name)))
            for tensor in _tensors(self._module(*args, **keywords)):
                _, array = seen.get(_identity(tensor), (None, None))
                call.outputs.append(_array(tensor) if array is None else array)
        return call

    @contextlib.contextmanager
    def _evaluating(self) -> Iterator[None]:
        """A run in training mode would change the statistics of batch norms."""
        modes = {child: child.training for child in self._module.modules()}
        self._module.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for child, training in modes.items():
                child.training = training


def _tensors(values: Any) -> list[Any]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor) and not leaf.is_complex()]


def _identity(tensor: Any) -> tuple[int, int]:
    return id(tensor), 0 if tensor.is_inference() else tensor._version


def _array(tensor: Any) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().float().cpu().numpy().astype(BFLOAT16)
    return tensor.detach().cpu().numpy().copy()


def _varied(factor: float, tensor: Any) -> Any:
    """Integers only change places, so that they stay valid as indices."""
    if tensor.is_floating_point():
        return tensor * factor
    return tensor.flip(-1) if factor < 0 and tensor.ndim else tensor.clone()
