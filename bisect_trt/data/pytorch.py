"""Run and export a PyTorch module. This is the only file that imports PyTorch."""

from __future__ import annotations

import contextlib
import inspect
import io
from collections.abc import Callable, Iterator, Mapping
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
    from torch.overrides import TorchFunctionMode
    from torch.utils._pytree import tree_leaves, tree_map_only
    from torch.utils.weak import WeakIdKeyDictionary
except ImportError as error:
    raise SetupError(f"check_export needs PyTorch ({error}). Run `pip install 'bisect-trt[torch]'`.") from error

# A trace is right for its own example by construction. These factors change sizes and signs, and so flip branches.
_FACTORS = (-1.5, 0.5)
_MOST_SHUFFLES = 16
_TO_PYTHON = {"__bool__", "__float__", "__index__", "__int__", "is_nonzero", "item", "numpy", "tolist"}


class _Readings(TorchFunctionMode):
    """Tells of each Python value that is made from the arguments' values. A trace keeps those of its example."""

    def __init__(self, arguments: list[Any], note: Callable[[object], None]) -> None:
        super().__init__()
        self._derived = WeakIdKeyDictionary(dict.fromkeys(arguments))
        self._note = note

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if any(tensor in self._derived for tensor in _tensors((args, kwargs))):
            self._derived.update(dict.fromkeys(_tensors(result)))
            if getattr(function, "__name__", "") in _TO_PYTHON:
                self._note(result)
        return result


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
        eager = Eager(calls, any(tensor.is_cuda for tensor in _tensors((self._args, self._keywords))))
        for factor in _FACTORS if varied else ():
            calls += self._if_finite(partial(_varied, factor))
        # A branch that has not flipped yet gets more tries, of which only those that flip one are kept.
        for seed in range(_MOST_SHUFFLES if varied else 0):
            if unvaried := eager.unvaried():
                found = self._if_finite(partial(_shuffled, seed))
                calls += found if Eager([*calls, *found]).unvaried() != unvaried else []
        return eager

    def export(self, path: Path) -> bool:
        """With the default exporter or, if that refuses the module, by tracing it. Says whether it was traced."""
        failures = []
        for dynamo in (True, False):
            args, keywords = tree_map_only(torch.Tensor, torch.clone, (self._args, self._keywords))
            try:
                # An exporter that gives up prints the whole graph.
                with self._evaluating(), contextlib.redirect_stderr(io.StringIO()):
                    torch.onnx.export(self._module, args, path, kwargs=keywords, dynamo=dynamo, verbose=False)
                return not dynamo
            except Exception as error:
                failures.append(error)
        raise InputError(
            f"Neither of PyTorch's exporters takes the module: {printable(repr(failures[-1]))}. "
            "Export it yourself, and give the file as `model`."
        ) from failures[0]

    def _if_finite(self, change: Any) -> list[Call]:
        with contextlib.suppress(Exception):
            call = self._call(change)
            return [call] if all(np.isfinite(array).all() for array in call.outputs) else []
        return []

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
            with _Readings(_tensors((args, keywords)), lambda value: call.read(running[-1], value)):
                results = self._module(*args, **keywords)
            for tensor in _tensors(results):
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
    with torch._C.DisableTorchFunction():  # This reading is not the module's.
        if tensor.dtype == torch.bfloat16:
            return tensor.detach().float().cpu().numpy().astype(BFLOAT16)
        return tensor.detach().cpu().numpy().copy()


def _varied(factor: float, tensor: Any) -> Any:
    """Integers only change places, so that they stay valid as indices."""
    if tensor.is_floating_point():
        return tensor * factor
    return tensor.flip(-1) if factor < 0 and tensor.ndim else tensor.clone()


def _shuffled(seed: int, tensor: Any) -> Any:
    """The same values in another order and, for floats, at another scale and sign."""
    random = np.random.default_rng(seed)
    moved = tensor.flatten()[torch.from_numpy(random.permutation(tensor.numel()))].reshape(tensor.shape)
    return moved * float(random.choice([-1, 1]) * 4 ** random.uniform(-1, 1)) if tensor.is_floating_point() else moved
