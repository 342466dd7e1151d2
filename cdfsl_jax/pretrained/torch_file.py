"""Reading a PyTorch state dict without PyTorch, and without running anything that the file names."""

import collections
import dataclasses
import io
import math
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np

from cdfsl_jax.errors import UserError

_STORAGE_TYPES = {"FloatStorage": "<f4", "DoubleStorage": "<f8", "HalfStorage": "<f2", "LongStorage": "<i8"}


@dataclasses.dataclass(frozen=True)
class _Tensor:
    storage: tuple[str, str]  # its key and its type
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read(self, content: bytes) -> np.ndarray:
        values = np.frombuffer(content, self.storage[1])
        if math.prod(self.shape) > len(values):
            raise ValueError("a tensor is larger than its storage")
        strides = [stride * values.itemsize for stride in self.strides]  # the constructor checks the bounds
        return np.ndarray(self.shape, values.dtype, content, self.offset * values.itemsize, strides).astype(np.float32)


class _Unpickler(pickle.Unpickler):
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, encoding="latin1")  # the published files date from Python 2
        self.types: dict[str, str] = {}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if module == "torch._utils" and name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return lambda *arguments: _Tensor(*arguments[:4])
        if module in ("torch", "torch.cuda") and name in _STORAGE_TYPES:
            return _STORAGE_TYPES[name]
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")

    def persistent_load(self, identifier: tuple) -> tuple[str, str]:
        _, dtype, key, *_ = identifier
        self.types[key] = dtype
        return key, dtype


def load(path: str) -> dict[str, np.ndarray]:
    content = Path(path).read_bytes()
    try:
        tensors, storages = (_read_zip if content.startswith(b"PK") else _read_legacy)(io.BytesIO(content))
        return {name: tensor.read(storages[tensor.storage[0]]) for name, tensor in tensors.items()}
    except Exception as error:  # a damaged pickle can raise nearly anything
        raise UserError(f"{path} is not a plain PyTorch state dict: {error}.") from error


def _read_zip(file: IO[bytes]) -> tuple[dict[str, _Tensor], dict[str, bytes]]:
    with zipfile.ZipFile(file) as archive:
        root = archive.namelist()[0].split("/")[0]
        unpickler = _Unpickler(io.BytesIO(archive.read(f"{root}/data.pkl")))
        return unpickler.load(), {key: archive.read(f"{root}/data/{key}") for key in unpickler.types}


def _read_legacy(file: IO[bytes]) -> tuple[dict[str, _Tensor], dict[str, bytes]]:
    """Five pickles (magic number, protocol, system, tensors, storage keys), then each storage after its length."""
    for _ in range(3):
        _Unpickler(file).load()
    unpickler = _Unpickler(file)
    tensors, storages = unpickler.load(), {}
    for key in _Unpickler(file).load():
        storages[key] = file.read(int.from_bytes(file.read(8), "little") * np.dtype(unpickler.types[key]).itemsize)
    return tensors, storages
