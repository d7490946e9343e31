"""Memory-maps the tensors of safetensors and PyTorch .bin files, without importing PyTorch."""

import collections
import dataclasses
import json
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from jaxsyn.errors import UserError

_WEIGHT_DTYPES = ("float64", "float32", "float16", "bfloat16")
_SAFETENSORS_DTYPES = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    "C64": "complex64",
    "BOOL": "bool",
    **{f"I{bit_count}": f"int{bit_count}" for bit_count in (8, 16, 32, 64)},
    **{f"U{bit_count}": f"uint{bit_count}" for bit_count in (8, 16, 32, 64)},
}
_TORCH_STORAGE_DTYPES = {
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "BFloat16Storage": "bfloat16",
    "LongStorage": "int64",
    "IntStorage": "int32",
    "ShortStorage": "int16",
    "CharStorage": "int8",
    "ByteStorage": "uint8",
    "BoolStorage": "bool",
}
_SAFETENSORS_HEADER_LENGTH = struct.Struct("<Q")
_ZIP_LOCAL_HEADER = struct.Struct("<26xHH")  # ends with the lengths of the file name and of the extra field


@dataclasses.dataclass(frozen=True, slots=True)
class StoredTensor:
    """The location and layout of a tensor in a file. `element_strides` is None for row-major order."""

    path: Path
    byte_offset: int
    dtype: np.dtype
    shape: tuple[int, ...]
    element_strides: tuple[int, ...] | None = None

    def read_array(self) -> np.ndarray:
        """Returns a read-only, memory-mapped view. Its pages are read on access, and unmapped with the view."""
        byte_strides = self.element_strides and tuple(stride * self.dtype.itemsize for stride in self.element_strides)
        try:
            return np.ndarray(self.shape, self.dtype, np.memmap(self.path, mode="r"), self.byte_offset, byte_strides)
        except (TypeError, ValueError):
            raise UserError(f"{self.path} is truncated: download it again") from None


def read_tensor_index(weight_path: Path) -> dict[str, StoredTensor]:
    """Returns every tensor of a .safetensors or .bin file by name, without reading the tensor data.

    Raises:
        UserError: If the file is damaged, or has a dtype that NumPy cannot represent.
    """
    import ml_dtypes  # noqa: F401 (registers bfloat16 and float8 with NumPy; slow to import)

    return (
        _read_safetensors_index(weight_path) if weight_path.suffix == ".safetensors" else _read_torch_index(weight_path)
    )


def check_weight_dtype(tensor_name: str, tensor: StoredTensor) -> None:
    """Raises `UserError` if `tensor` has a quantized dtype, whose values are meaningless without their scales."""
    if tensor.dtype.name not in _WEIGHT_DTYPES:
        raise UserError(
            f"{tensor_name} in {tensor.path} has dtype {tensor.dtype.name}, but weights must be one of "
            f"{', '.join(_WEIGHT_DTYPES)}: use the unquantized weights"
        )


def _read_safetensors_index(weight_path: Path) -> dict[str, StoredTensor]:
    import safetensors

    try:
        # `safe_open` validates the header against the file size, but exposes no offsets.
        safetensors.safe_open(weight_path, "numpy")
    except safetensors.SafetensorError as error:
        raise UserError(f"{weight_path} is not a complete safetensors file ({error}): download it again") from None
    with weight_path.open("rb") as weight_file:
        [header_length] = _SAFETENSORS_HEADER_LENGTH.unpack(weight_file.read(_SAFETENSORS_HEADER_LENGTH.size))
        header = json.loads(weight_file.read(header_length))
        data_offset = weight_file.tell()
    header.pop("__metadata__", None)
    tensors_by_name = {}
    for tensor_name, header_entry in header.items():
        if header_entry["dtype"] not in _SAFETENSORS_DTYPES:
            raise UserError(
                f"{tensor_name} in {weight_path} has the unsupported dtype {header_entry['dtype']}: use the "
                "unquantized weights"
            )
        dtype = np.dtype(_SAFETENSORS_DTYPES[header_entry["dtype"]])
        tensors_by_name[tensor_name] = StoredTensor(
            weight_path, data_offset + header_entry["data_offsets"][0], dtype, tuple(header_entry["shape"])
        )
    return tensors_by_name


def _read_torch_index(weight_path: Path) -> dict[str, StoredTensor]:
    try:
        with zipfile.ZipFile(weight_path) as archive:
            [pickle_name] = (member_name for member_name in archive.namelist() if member_name.endswith("/data.pkl"))
            state_dict = _TensorUnpickler(weight_path, archive, pickle_name).load()
            return {
                tensor_name: tensor for tensor_name, tensor in state_dict.items() if isinstance(tensor, StoredTensor)
            }
    except (zipfile.BadZipFile, pickle.UnpicklingError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(f"{weight_path} is not a PyTorch zip file that contains only tensors: {error}") from None


class _TensorUnpickler(pickle.Unpickler):
    """An unpickler that builds only dictionaries and `StoredTensor`s. It imports and runs nothing from the file."""

    def __init__(self, weight_path: Path, archive: zipfile.ZipFile, pickle_name: str) -> None:
        super().__init__(archive.open(pickle_name))
        self._weight_path = weight_path
        self._archive = archive
        self._member_prefix = pickle_name.removesuffix("data.pkl")

    def find_class(self, module_name: str, global_name: str) -> Any:
        if (module_name, global_name) == ("collections", "OrderedDict"):
            return collections.OrderedDict
        if (module_name, global_name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, start_index, shape, strides, *_: _create_view(storage, start_index, shape, strides)
        if (module_name, global_name) == ("torch._utils", "_rebuild_parameter"):
            return lambda tensor, *_: tensor
        if module_name == "torch" and global_name in _TORCH_STORAGE_DTYPES:
            return global_name
        raise pickle.UnpicklingError(f"the pickle references {module_name}.{global_name}, which is not allowed")

    def persistent_load(self, persistent_id: Any) -> StoredTensor:
        """Returns the storage that `persistent_id` refers to, as a one-dimensional tensor."""
        _, storage_type, storage_key, *_ = persistent_id
        zip_member = self._archive.getinfo(f"{self._member_prefix}data/{storage_key}")
        if zip_member.compress_type != zipfile.ZIP_STORED:
            raise pickle.UnpicklingError(f"the archive member {zip_member.filename} is compressed")
        with self._weight_path.open("rb") as weight_file:
            weight_file.seek(zip_member.header_offset)
            name_length, extra_length = _ZIP_LOCAL_HEADER.unpack(weight_file.read(_ZIP_LOCAL_HEADER.size))
            byte_offset = weight_file.tell() + name_length + extra_length
        dtype = np.dtype(_TORCH_STORAGE_DTYPES[storage_type])
        return StoredTensor(self._weight_path, byte_offset, dtype, (zip_member.file_size // dtype.itemsize,))


def _create_view(
    storage: StoredTensor, start_index: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> StoredTensor:
    """Returns a strided view of `storage`, after a bounds check. `start_index` and `strides` are in elements."""
    last_index = start_index + sum(
        (dimension_size - 1) * stride for dimension_size, stride in zip(shape, strides, strict=True)
    )
    if min(start_index, 0, *shape, *strides) < 0 or (all(shape) and last_index >= storage.shape[0]):
        raise pickle.UnpicklingError(
            f"a tensor with shape={shape}, strides={strides} and start_index={start_index} exceeds the bounds of its "
            f"storage of {storage.shape[0]} elements"
        )
    byte_offset = storage.byte_offset + start_index * storage.dtype.itemsize
    return StoredTensor(storage.path, byte_offset, storage.dtype, tuple(shape), tuple(strides))
