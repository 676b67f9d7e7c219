"""Serialization of fits and statistics as "plain data": a JSON tree, with NumPy arrays stored beside it by name."""

import dataclasses
import io
import json
import threading
from collections.abc import Mapping
from typing import IO, Any, BinaryIO, Self

import numpy as np

from ..errors import ConfigError, listing

_ARRAY = "$array"

# NumPy parses a header with `ast`, which in CPython 3.11 can raise a SystemError if two threads use it at once.
NPY_HEADER_LOCK = threading.RLock()


class Plain:
    """A mixin for a dataclass of JSON values and arrays. One with nested objects must override `from_plain`."""

    def to_plain(self) -> dict[str, Any]:
        """Serialize the object.

        Returns:
            Its fields, as a dict of JSON values and NumPy arrays.
        """
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: _to_plain(getattr(self, field.name)) for field in fields}

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any]) -> Self:
        """Rebuild a serialized object.

        Args:
            plain: The result of `to_plain`.
        """
        return cls(**plain)


class Registry(dict[str, Any]):
    """Maps a saved name to its class. `key` is the class attribute that holds the name, such as "form"."""

    def __init__(self, key: str) -> None:
        super().__init__()
        self.key = key

    def add(self, cls: type) -> None:
        """Register `cls` if it defines the name itself. A subclass never replaces its parent; other clashes raise."""
        if self.key not in vars(cls):
            return
        name = vars(cls)[self.key]
        registered = self.get(name, cls)
        if (registered.__module__, registered.__qualname__) == (cls.__module__, cls.__qualname__):  # New or redefined.
            self[name] = cls
        elif not issubclass(cls, registered):
            raise ConfigError(f"the {self.key} {name!r} belongs to {registered.__name__}. Give {cls.__name__} another.")

    def to_plain(self, value: Plain, methods: tuple[str, ...]) -> dict[str, Any]:
        """Serialize `value` as the registered class. Raises `ConfigError` if a subclass overrides any of `methods`."""
        name, cls = getattr(value, self.key), type(value)
        # After a class is redefined, as in a notebook, instances of the old definition remain.
        saved_cls: Any = self[name] if issubclass(cls, self[name]) else cls
        if overridden := [method for method in methods if getattr(cls, method) is not getattr(saved_cls, method)]:
            raise ConfigError(
                f"{cls.__name__} overrides {listing(overridden)}, but it is saved as plain data and read back as "
                f"{saved_cls.__name__}, which would behave differently. Use {saved_cls.__name__} with other values."
            )
        fields = dataclasses.fields(saved_cls)
        return {self.key: name, **{field.name: _to_plain(getattr(value, field.name)) for field in fields}}

    def from_plain(self, plain: Mapping[str, Any]) -> Any:
        """Load an object with the class that its saved name is registered to."""
        return self[plain[self.key]].from_plain({key: item for key, item in plain.items() if key != self.key})


def _to_plain(value: Any) -> Any:
    if isinstance(value, Plain):
        return value.to_plain()
    if isinstance(value, Mapping):
        return {key: _to_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_plain(item) for item in value]
    return value.item() if isinstance(value, np.generic) else value


def split_arrays(tree: Any) -> tuple[Any, dict[str, np.ndarray]]:
    """Replace each array by `{"$array": dotted path}`. Returns the JSON tree, and the arrays by path."""
    arrays: dict[str, np.ndarray] = {}
    return _split(tree, (), arrays), arrays


def _split(node: Any, path: tuple[str, ...], arrays: dict[str, np.ndarray]) -> Any:
    """Not a closure: one that calls itself is a reference cycle, and would keep the arrays until a collection."""
    if isinstance(node, np.ndarray):
        arrays[".".join(path)] = node
        return {_ARRAY: ".".join(path)}
    if isinstance(node, Mapping):
        return {key: _split(item, (*path, key), arrays) for key, item in node.items()}
    if isinstance(node, list):
        return [_split(item, (*path, str(index)), arrays) for index, item in enumerate(node)]
    return node


def join_arrays(tree: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """The inverse of `split_arrays`."""
    if isinstance(tree, dict):
        if set(tree) == {_ARRAY}:
            return arrays[tree[_ARRAY]]
        return {key: join_arrays(item, arrays) for key, item in tree.items()}
    return [join_arrays(item, arrays) for item in tree] if isinstance(tree, list) else tree


def pack_arrays(arrays: Mapping[str, np.ndarray]) -> bytes:
    """Return the bytes of an uncompressed .npz file."""
    buffer = io.BytesIO()
    np.savez(buffer, **arrays)  # type: ignore[arg-type]
    return buffer.getvalue()


def unpack_arrays(data: bytes) -> Mapping[str, np.ndarray]:
    """The inverse of `pack_arrays`. Never unpickles."""
    with NPY_HEADER_LOCK:
        return dict(np.load(io.BytesIO(data), allow_pickle=False))


def write_plain(file: BinaryIO, plain: Mapping[str, Any]) -> None:
    """Write plain data as one .npz file, with the JSON tree as its member `json`."""
    tree, arrays = split_arrays(plain)
    np.savez(file, json=np.frombuffer(json.dumps(tree).encode(), np.uint8), **arrays)  # type: ignore[arg-type]


def to_bytes(plain: Mapping[str, Any]) -> bytes:
    """Return the bytes that `write_plain` writes."""
    write_plain(buffer := io.BytesIO(), plain)
    return buffer.getvalue()


def read_plain(file: IO[bytes]) -> Any:
    """The inverse of `write_plain`. Never unpickles."""
    with NPY_HEADER_LOCK:
        arrays = dict(np.load(file, allow_pickle=False))
    return join_arrays(json.loads(arrays["json"].tobytes()), arrays)


def from_bytes(data: bytes) -> Any:
    """The inverse of `to_bytes`."""
    return read_plain(io.BytesIO(data))


def checked_array(name: str, value: Any, dtype: type, *shape: int | None, copy: bool = True) -> np.ndarray:
    """Convert `value` to a read-only C-contiguous array that is safe to pass to a kernel, or raise `ValueError`.

    `None` in `shape` allows any length. With `copy=False` the result may share memory with `value`, so a kernel can
    rely on its shape but not on its contents.
    """
    array = np.asarray(value)
    if np.issubdtype(dtype, np.integer):
        if array.size and array.dtype.kind not in "iub":
            raise ValueError(f"{name} must hold integers, not {array.dtype}")
        if not np.can_cast(array.dtype, dtype) and (array.astype(dtype) != array).any():
            raise ValueError(f"{name} holds numbers outside the range of {np.dtype(dtype)}")
    array = np.array(array, dtype, order="C") if copy else np.require(array, dtype, ["C", "A"]).view()
    if array.ndim != len(shape) or any(want not in (None, got) for want, got in zip(shape, array.shape, strict=True)):
        raise ValueError(f"{name} has shape {array.shape}, expected {shape}")
    array.flags.writeable = False
    return array
