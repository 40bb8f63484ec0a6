"""A CUDA device simulated on the CPU, with real values. It refuses what CUDA refuses, and float64, which MPS lacks.

A tensor is "on the device" if its storage is marked. Backward passes are counted, but not checked.
"""

import threading
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import checkpoint
from torch.utils._python_dispatch import TorchDispatchMode

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")

# The host needs these operators' results, or the sizes of those, before it can go on.
WAITING = {
    *("_local_scalar_dense", "equal", "allclose", "is_nonzero", "nonzero", "masked_select", "bincount"),
    *("_unique2", "unique_dim", "unique_consecutive", "_linalg_check_errors", "_linalg_eigh", "_linalg_svd"),
}
_MAY_MIX = {"copy_", "view_as", "expand_as", "reshape_as", "_has_compatible_shallow_copy_type", "__set__"}
_ANSWERS = {"device": CUDA, "is_cuda": True, "is_cpu": False, "get_device": 0}


class DeviceError(RuntimeError):
    pass


def _tensors(values):
    if isinstance(values, Tensor):
        return [] if values.is_meta else [values]
    if isinstance(values, dict):
        values = list(values.values())
    return [each for value in values for each in _tensors(value)] if isinstance(values, tuple | list) else []


def _storage(tensor):
    return (tensor.values() if tensor.is_sparse_csr else tensor).untyped_storage()


def _on_device(tensor):
    return not tensor.is_meta and getattr(_storage(tensor), "on_device", False)


def _mark(values):
    for tensor in _tensors(values):
        if tensor.dtype in (torch.float64, torch.complex128):
            raise DeviceError("float64 on the device")
        _storage(tensor).on_device = True
    return values


class _Reads(TorchDispatchMode):
    def __init__(self, simulation):
        super().__init__()
        self.simulation = simulation

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name = function.overloadpacket.__name__
        by_mask = name in ("index", "index_put_") and any(each.dtype is torch.bool for each in _tensors(arguments[1]))
        if threading.get_ident() in self.simulation.running and (name in WAITING or by_mask):
            self.simulation.reads[name] += 1
        return function(*arguments, **(options or {}))


class Simulation(TorchFunctionMode):
    """`reads` counts what came back to the host: copies, and inside `counting` the operators that wait, too."""

    def __init__(self):
        super().__init__()
        self.reads, self.most_values = Counter(), float("inf")  # a larger result runs out of memory
        self.running = set()  # the threads that are inside a call on the device
        self.threads = set()  # that sent something to the device
        self._in_backward = False

    def counting(self):
        self.reads.clear()
        return _Reads(self)

    def __torch_function__(self, function, types, arguments=(), options=None):
        options, name = dict(options or {}), getattr(function, "__name__", "")
        name = function.__self__.__name__ if name == "__get__" else name
        if name == "_parse_to":
            return function(*arguments, **options)
        if name in _ANSWERS and arguments and isinstance(arguments[0], Tensor) and _on_device(arguments[0]):
            return _ANSWERS[name]
        if name in ("to", "cpu", "cuda", "type_as", "pin_memory"):
            return self._move(name, *arguments, **options)
        if name == "backward" and function is Tensor.backward:
            return self._backward(arguments[0], *arguments[1:], **options)
        inputs = _tensors((arguments, options))
        here = any(map(_on_device, inputs))
        if here:
            self._check(name, arguments, inputs)
        if options.get("device") is not None and torch.device(options["device"]).type != "meta":
            here, options["device"] = torch.device(options["device"]).type == "cuda", CPU
            options |= {"copy": True} if name == "asarray" else {}
        if here and options.get("generator") is not None:
            raise DeviceError(f"{name} on the device got the host's generator")
        if here:
            self.running.add(threading.get_ident())
        try:
            result = function(*arguments, **options)
        finally:
            self.running.discard(threading.get_ident())
        if not here or name in _MAY_MIX:
            return result
        if name == "as_tensor" and inputs and not _on_device(inputs[0]):
            result = result.clone()
        if sum(each.numel() for each in _tensors(result)) > self.most_values:
            raise torch.OutOfMemoryError("simulated")
        return _mark(result)

    def _check(self, name, arguments, inputs):
        if name in ("numpy", "__array__"):
            raise DeviceError("numpy needs a tensor on the host")
        if name == "__setitem__" and not _tensors(arguments[1]):  # into a slice, that is a copy
            name = "copy_"
        if name == "tolist" or (name == "copy_" and not _on_device(arguments[0])):
            self.reads[name] += 1
        if name in ("__getitem__", "__setitem__") and _on_device(arguments[0]):
            inputs = _tensors((arguments[0], arguments[2:]))  # indices may be on the host
        strays = [each for each in inputs if each.ndim and not _on_device(each)]
        if strays and name not in _MAY_MIX and not self._in_backward:
            raise DeviceError(f"{name} got tensors on both devices. The host's has shape {tuple(strays[0].shape)}")

    def _move(self, name, tensor, *arguments, **options):
        source = _on_device(tensor)
        if name == "to" or name == "type_as":
            other = arguments[0] if arguments and isinstance(arguments[0], Tensor) else None
            copies = options.pop("copy", False)
            device, dtype, *_ = torch._C._nn._parse_to(*arguments, **options)
            if tensor.is_meta or (device is not None and device.type == "meta"):
                return tensor.to(*arguments, **options)
            target = _on_device(other) if other is not None else source if device is None else device.type == "cuda"
        else:
            target, dtype, copies = name == "cuda", None, False
        if source and not target:
            self.reads["copy"] += 1
        if target and not source:
            self.threads.add(threading.current_thread())
        result = tensor.to(dtype or tensor.dtype, copy=copies or source != target)
        return _mark(result) if target else result

    def _backward(self, loss, gradient=None, retain_graph=None, create_graph=False, inputs=None):
        """Straight to the engine, so that a recomputed forward pass still sees the device."""
        seed, self._in_backward = torch.ones_like(loss) if gradient is None else gradient, True
        try:
            with self:
                torch.autograd.graph._engine_run_backward(
                    (loss,), (seed,), bool(retain_graph), create_graph, tuple(inputs or ()), True, True
                )
        finally:
            self._in_backward = False


@contextmanager
def simulated_cuda():
    """Mixed precision runs as the CPU's, so that a clash of dtypes shows."""
    simulation, run, autocast = Simulation(), threading.Thread.run, torch.autocast.__init__

    def run_simulated(thread):
        with simulation:
            run(thread)

    def autocast_on_cpu(self, device_type, *arguments, **options):
        autocast(self, "cpu", *arguments, **options)

    def group_by_device(*arguments, group=torch._C._group_tensors_by_device_and_dtype):
        groups = group(*arguments).items()
        return {(CUDA if _on_device(own[0][0][0]) else device, dtype): own for (device, dtype), own in groups}

    stream = SimpleNamespace(synchronize=lambda: None)
    answers = {
        **dict.fromkeys(("is_available", "is_bf16_supported"), True),
        **dict.fromkeys(("set_device", "set_rng_state", "set_rng_state_all", "synchronize", "empty_cache")),
        **dict.fromkeys(("Stream", "current_stream"), stream),
        **{"device_count": 1, "current_device": 0, "is_current_stream_capturing": False, "stream": nullcontext()},
        **{"get_device_capability": (7, 0), "get_rng_state": None, "get_rng_state_all": []},
    }
    with ExitStack() as patches:
        for name, answer in answers.items():
            patches.enter_context(mock.patch.object(torch.cuda, name, lambda *_, answer=answer, **__: answer))
        patches.enter_context(mock.patch.object(Tensor, "record_stream", lambda *_: None))
        patches.enter_context(mock.patch.object(torch._C, "_group_tensors_by_device_and_dtype", group_by_device))
        patches.enter_context(mock.patch.object(threading.Thread, "run", run_simulated))
        patches.enter_context(mock.patch.object(torch.autocast, "__init__", autocast_on_cpu))
        # Activation checkpointing compares devices, once from inside a call, where the simulation is off.
        patches.enter_context(mock.patch.dict(checkpoint._allowed_determinism_checks_to_fns, default=Tensor.size))
        with simulation:
            yield simulation
