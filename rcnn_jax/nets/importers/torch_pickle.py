"""Reads a PyTorch state dict without PyTorch, and without running any code that it names."""

import math
import pickle
import pickletools
import zipfile
from collections import OrderedDict
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
STORAGE_TYPES = {
    "HalfStorage": "<f2",
    "FloatStorage": "<f4",
    "DoubleStorage": "<f8",
    "LongStorage": "<i8",
}
CHECKPOINT_KEYS = ("model", "state_dict", "model_state_dict")
"""The keys under which training checkpoints usually store the state dict."""


def read_state_dict(path: Path) -> dict[str, np.ndarray]:
    """Read the tensors that ``torch.save`` wrote, in its zip format or its legacy format.

    Raises:
        ValueError: if the file is corrupt, or holds anything other than tensors.
    """
    state = _read_zip(path) if zipfile.is_zipfile(path) else _read_legacy(path)
    if isinstance(state, dict):
        state = next((state[key] for key in CHECKPOINT_KEYS if key in state), state)
    if not isinstance(state, dict) or not all(isinstance(v, np.ndarray) for v in state.values()):
        raise ValueError("the file does not hold a state dict of tensors")
    return dict(state)


class _TensorUnpickler(pickle.Unpickler):
    """Builds tensors as views of empty storages, which the caller fills afterwards."""

    def __init__(self, file: IO[bytes]) -> None:
        start = file.tell()
        # The unpickler allocates its memo up to the largest index, which may be gigabytes.
        for opcode_index, (operation, argument, _) in enumerate(pickletools.genops(file)):
            if operation.name.endswith("PUT") and int(argument or 0) > opcode_index:
                raise ValueError(f"the pickle is corrupt: memo index {argument} is out of range")
        file.seek(start)
        super().__init__(file, encoding="utf-8")
        self.storages: dict[str, np.ndarray] = {}

    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "collections", "OrderedDict" | "Counter":
                return OrderedDict
            case "argparse", "Namespace":
                return SimpleNamespace
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _make_tensor_view(*arguments[:4])
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "torch", _ if name in STORAGE_TYPES:
                return STORAGE_TYPES[name]
        raise ValueError(f"the pickle refers to {module}.{name}; only tensors are supported")

    def persistent_load(self, saved_id: Any) -> np.ndarray:
        _, dtype, key, _, element_count = saved_id[:5]
        if dtype not in STORAGE_TYPES.values():
            raise ValueError(f"unsupported storage type {dtype!r}")
        return self.storages.setdefault(key, np.empty(element_count, dtype))


def _make_tensor_view(storage: np.ndarray, offset: int, shape: Any, strides: Any) -> np.ndarray:
    if math.prod(shape) > storage.size:
        raise ValueError(f"a tensor of shape {shape} exceeds its storage of size {storage.size}")
    # Unlike as_strided, the constructor rejects a view that exceeds its buffer.
    byte_strides = [stride * storage.itemsize for stride in strides]
    return np.ndarray(shape, storage.dtype, storage, offset * storage.itemsize, byte_strides)


def _read_storage(storage: np.ndarray, file: IO[bytes]) -> None:
    storage[:] = np.frombuffer(file.read(storage.nbytes), storage.dtype, count=storage.size)


def _read_zip(path: Path) -> Any:
    with zipfile.ZipFile(path) as archive:
        root = archive.namelist()[0].split("/")[0]
        with archive.open(f"{root}/data.pkl") as file:
            unpickler = _TensorUnpickler(file)
            state = unpickler.load()
        for key, storage in unpickler.storages.items():
            with archive.open(f"{root}/data/{key}") as file:
                _read_storage(storage, file)
    return state


def _read_legacy(path: Path) -> Any:
    with path.open("rb") as file:
        if _TensorUnpickler(file).load() != LEGACY_MAGIC:
            raise ValueError("the file lacks the magic number of torch.save")
        for _ in ("format version", "system description"):
            _TensorUnpickler(file).load()
        unpickler = _TensorUnpickler(file)
        state = unpickler.load()
        for key in _TensorUnpickler(file).load():
            file.read(8)  # the storage's length, which is already known
            _read_storage(unpickler.storages[key], file)
    return state
