"""Protobuf message classes, built at run time from the few fields that a reader needs."""

from collections.abc import Mapping
from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from google.protobuf.message import DecodeError

from opforge.core.errors import ModelError

_Field = descriptor_pb2.FieldDescriptorProto


def message_classes(package: str, schema: Mapping[str, Mapping[str, tuple[int, str]]]) -> dict[str, Any]:
    """A class for each message of `schema`, which maps message names to `{field: (number, type)}`.

    A type is a protobuf scalar type or a message's name, followed by `*` where it repeats. Read an enum as `int32`.
    Every single field supports `HasField`, and strings are checked to be UTF-8. Fields that are left out are kept
    unread, so a parsed message serialises with them.

    >>> classes = message_classes("example", {"Tensor": {"name": (1, "string"), "dims": (2, "int64*")}})
    >>> parse(classes["Tensor"], b"\\n\\x01w\\x10\\x03\\x10\\x04", "a tensor").dims
    [3, 4]
    """
    # Only proto3 validates strings: proto2 would hand out bytes in place of a damaged one.
    file = descriptor_pb2.FileDescriptorProto(name=f"{package}.proto", package=package, syntax="proto3")
    for message_name, fields in schema.items():
        message = file.message_type.add(name=message_name)
        for name, (number, type) in fields.items():
            field = message.field.add(name=name, number=number)
            element = type.removesuffix("*")
            if element in schema:
                field.type, field.type_name = _Field.TYPE_MESSAGE, f".{package}.{element}"
            else:
                field.type = _Field.Type.Value(f"TYPE_{element.upper()}")
            if type.endswith("*"):
                field.label = _Field.LABEL_REPEATED
            else:
                field.label, field.proto3_optional = _Field.LABEL_OPTIONAL, True
                field.oneof_index = len(message.oneof_decl)
                message.oneof_decl.add(name=f"_{name}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{package}.{name}")) for name in schema}


def parse(message_class: Any, data: bytes | memoryview, what: str) -> Any:
    """`data` as a message. `what` completes the sentence "this is not ..."."""
    try:
        return message_class.FromString(data)
    except (DecodeError, UnicodeDecodeError):
        raise ModelError(f"this is not {what}, or it is truncated or damaged") from None
