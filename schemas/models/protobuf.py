"""Protobuf message classes, for the formats of which no package has generated ones."""

from functools import cached_property
from typing import Any


class Schema:
    """Describes proto3 messages to the protobuf library, which then encodes and decodes them.

    Each message is a mapping from field numbers to declarations, such as "repeated int64 value".
    The library is loaded by the first call of new(), which `gputrail run` may never make.
    """

    def __init__(self, **messages: dict[int, str]) -> None:
        self._messages = messages

    def new(self, message: str, /, **fields: Any) -> Any:
        return self._classes[message](**fields)

    @cached_property
    def _classes(self) -> Any:
        from google.protobuf import descriptor_pb2, message_factory

        file = descriptor_pb2.FileDescriptorProto(name="schema.proto", syntax="proto3")
        for message, fields in self._messages.items():
            described = file.message_type.add(name=message)
            for number, declaration in fields.items():
                *repeated, type_, name = declaration.split()
                label = "LABEL_REPEATED" if repeated else "LABEL_OPTIONAL"
                is_message = type_ in self._messages
                described.field.add(
                    name=name,
                    number=number,
                    label=label,
                    type="TYPE_MESSAGE" if is_message else f"TYPE_{type_.upper()}",
                    type_name=f".{type_}" if is_message else None,
                )
        return message_factory.GetMessages([file])
