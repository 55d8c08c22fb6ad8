"""Reading pickled arrays and containers without running anything that the file names."""

import pickle
from collections import OrderedDict
from pathlib import Path
from typing import IO, Any

import numpy as np

from leadnet_ext.data.errors import DataError

# NumPy's own unpickling hooks trust their arguments, down to raw pointers. So the file gets
# stand-ins, which only ever copy checked bytes into an array.


class _Dtype:
    def __init__(self, code: str, *_: object) -> None:
        self.dtype = np.dtype(str(code))
        if self.dtype.kind not in "biufSUO":
            raise pickle.UnpicklingError(f"arrays of {self.dtype} are not supported")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.dtype = self.dtype.newbyteorder(state[1])


class _Array:
    def __init__(self, *_: object) -> None:
        self.array = np.empty(0)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        shape, dtype, fortran, data = state[-4:]
        self.array = _from_buffer(data, dtype, shape, "F" if fortran else "C")


def _from_buffer(data: Any, dtype: _Dtype, shape: Any, order: Any) -> np.ndarray:
    if dtype.dtype.kind == "O":
        return np.fromiter(data, object).reshape(shape)
    data = data.encode("latin1") if isinstance(data, str) else data  # written by Python 2
    return np.frombuffer(data, dtype.dtype).reshape(shape, order=order)


def _wrapped_buffer(*arguments: Any) -> _Array:
    wrapper = _Array()
    wrapper.array = _from_buffer(*arguments)
    return wrapper


_ALLOWED: dict[str, Any] = {
    "numpy.ndarray": _Array,
    "numpy.dtype": _Dtype,
    "numpy.core.multiarray._reconstruct": _Array,
    "numpy.core.multiarray.scalar": lambda dtype, data: _from_buffer(data, dtype, (), "C").item(),
    "numpy.core.numeric._frombuffer": _wrapped_buffer,
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "collections.OrderedDict": OrderedDict,
    "collections.defaultdict": lambda *_: {},
    "builtins.list": list,
}


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = f"{module}.{name}".replace("._core.", ".core.").replace("__builtin__", "builtins")
        if key not in _ALLOWED:
            raise pickle.UnpicklingError(
                f"it refers to {module}.{name}, and only arrays, numbers, text, lists and "
                "dictionaries are loaded"
            )
        allowed = _ALLOWED[key]
        return lambda *arguments: allowed(*arguments)  # so the file cannot alter the original


def _unwrap(value: Any, seen: dict[int, Any]) -> Any:
    if isinstance(value, _Array):
        return value.array
    if isinstance(value, dict | list | tuple) and id(value) not in seen:
        seen[id(value)] = (
            {key: _unwrap(item, seen) for key, item in value.items()}
            if isinstance(value, dict)
            else [_unwrap(item, seen) for item in value]
        )
    return seen.get(id(value), value)


def read_pickle(stream: IO[bytes], name: str | Path) -> Any:
    """The plain data in a pickle; `DataError` if it holds anything else."""
    try:
        return _unwrap(_Unpickler(stream, encoding="latin1").load(), {})
    except Exception as error:  # a damaged pickle can raise anything
        raise DataError(f"{name}: cannot read this pickle: {error}") from error


def load_pickle(path: Path) -> Any:
    with path.open("rb") as stream:
        return read_pickle(stream, path)
