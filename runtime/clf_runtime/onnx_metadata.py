"""Reading fields of an ONNX file without the onnx package, which a device lacks."""

from pathlib import Path
from typing import Any

from clf_runtime.errors import ModelError
from clf_runtime.spec import SPEC_KEY, ModelSpec

# Field numbers in onnx.proto.
_METADATA_PROPS = 14
_KEY, _VALUE = 1, 2
_EXTERNAL_DATA, _DATA_LOCATION = 13, 14
# For each message type that can contain a tensor: the types of those fields, by field number.
_TENSOR_CONTAINERS = {
    "model": {7: "graph", 20: "training info", 25: "function"},
    "training info": {1: "graph", 2: "graph"},
    "function": {7: "node", 11: "attribute"},
    "graph": {1: "node", 5: "tensor", 15: "sparse tensor"},
    "node": {5: "attribute"},
    "attribute": {
        5: "tensor",
        6: "graph",
        10: "tensor",
        11: "graph",
        22: "sparse tensor",
        23: "sparse tensor",
    },
    "sparse tensor": {1: "tensor", 2: "tensor"},
}


def read_field(message: bytes, field_number: int) -> list[Any]:
    """Return the values of one field of a serialized protobuf message."""
    # protobuf comes with ONNX Runtime, and is slow to import.
    from google.protobuf.empty_pb2 import Empty
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    try:
        fields = UnknownFieldSet(Empty.FromString(message))
    except DecodeError as error:
        raise ModelError("it is not an ONNX file, or it is truncated or corrupt") from error
    return [field.data for field in fields if field.field_number == field_number]


def has_external_data(model_bytes: bytes) -> bool:
    """Whether any tensor, in any subgraph or function, is stored in another file."""
    pending = [("model", model_bytes)]
    while pending:
        message_type, message = pending.pop()
        if message_type != "tensor":
            for field_number, field_type in _TENSOR_CONTAINERS[message_type].items():
                values = read_field(message, field_number)
                pending += [(field_type, value) for value in values if isinstance(value, bytes)]
        elif read_field(message, _EXTERNAL_DATA) or any(read_field(message, _DATA_LOCATION)):
            return True
    return False


def read_onnx_spec(path: Path) -> ModelSpec | None:
    """Return None for an external model. Raises `ModelError` if the file is corrupt."""
    try:
        if not (model_bytes := path.read_bytes()):
            raise ModelError("it is empty")
        for entry in read_field(model_bytes, _METADATA_PROPS):
            if read_field(entry, _KEY) == [SPEC_KEY.encode()]:
                text = b"".join(read_field(entry, _VALUE)).decode(errors="replace")
                return ModelSpec.from_json(text)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from error
    return None
