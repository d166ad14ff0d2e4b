"""The messages of a .mindir file, as far as they are read. Protobuf skips the other fields."""

from typing import Any, TypeAlias

from google.protobuf import descriptor_pb2, message_factory

# Their classes are made at run time, so a type checker knows nothing of them.
Message: TypeAlias = Any

# Each field is "number name type", with a star if it repeats. Enums are integers, so that unknown members survive.
_FIELDS = {
    "Model": "1 ir_version string, 2 producer_name string, 7 graph Graph, 8 functions Graph*, 10 little_endian bool, "
    "12 primitives Primitive*, 13 mind_ir_version int64",
    "Graph": "1 node Node*, 2 name string, 3 parameter Tensor*, 5 input Port*, 6 output Port*, 10 map_parameter bytes*",
    "Node": "1 input string*, 2 output string*, 3 name string, 4 op_type string, 5 attribute Attribute*, "
    "7 domain string",
    "Primitive": "1 name string, 2 op_type string, 3 attribute Attribute*",
    "Port": "1 name string, 2 tensor Tensor*, 4 denotation string, 5 attr_info Attribute",
    "Tensor": "1 dims int64*, 2 data_type int32, 3 float_data float*, 4 int32_data int32*, 6 int64_data int64*, "
    "7 name string, 9 raw_data bytes, 10 double_data double*, 11 uint64_data uint64*, 12 external_data External, "
    "13 ref_key string, 16 compression_type int32",
    "External": "1 location string, 2 offset int64, 3 length int64",
    "Attribute": "1 name string, 2 f float, 3 i int64, 4 d double, 5 s bytes, 6 t Tensor, 8 floats float*, "
    "9 doubles double*, 10 ints int64*, 11 strings bytes*, 12 tensors Tensor*, 15 ref_attr_name string, "
    "16 type int32, 17 values Attribute*, 18 seq_info Sequence, 19 functor Functor",
    "Functor": "2 name string, 3 values Attribute*",
    "Sequence": "1 is_dyn_len bool",
}


def _declare() -> Any:
    file = descriptor_pb2.FileDescriptorProto(name="mindir.proto", package="mindir", syntax="proto2")
    for message, fields in _FIELDS.items():
        declared = file.message_type.add(name=message)
        for number, name, written in map(str.split, fields.split(",")):
            field, kind = declared.field.add(name=name, number=int(number)), written.rstrip("*")
            field.label = field.LABEL_OPTIONAL if kind == written else field.LABEL_REPEATED
            if kind in _FIELDS:
                field.type, field.type_name = field.TYPE_MESSAGE, f".mindir.{kind}"
            else:
                field.type = getattr(field, f"TYPE_{kind.upper()}")
    # They get a pool of their own, which cannot clash with MindSpore's, should a program import both.
    return message_factory.GetMessages([file])["mindir.Model"]


Model = _declare()
