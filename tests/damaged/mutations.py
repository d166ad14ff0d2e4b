"""Ways to damage bytes, text, JSON and protobuf messages. Each draws on a `random.Random`, so a seed repeats it."""

import copy
import math
import re
from collections import defaultdict

import numpy as np

SMALL = (-3, -2, -1, -1, 0, 0, 0, 1, 1, 2, 2, 3, 4, 5, 7, 16, 100)
HUGE = (2**31 - 1, 2**31, -(2**31), 2**32, 2**40, 2**62, 2**63 - 1, -(2**63))
FLOATS = (0.0, -0.0, 1.0, -1.0, 0.5, 2.5, 1e-30, 1e10, 3e38, -3e38, math.inf, -math.inf, math.nan)
# ONNX and MindIR number these alike.
DTYPES = {1: "f4", 2: "u1", 3: "i1", 4: "u2", 5: "i2", 6: "i4", 7: "i8", 9: "?", 10: "f2", 11: "f8", 12: "u4", 13: "u8"}
_WORDS = ("", "-1", "0", "1e999", "nan", "9" * 30, "9" * 5000, "4294967295", "true", '"', "{", "[" * 2000, "é\0", "\n")


def integer(random, old=0):
    return random.choice(random.choice((SMALL, SMALL, SMALL, HUGE, (old - 1, old + 1, -old, 2 * old))))


def mutate_bytes(random, data, other):
    """Headers lie at the start, so half of the damage does."""
    at = random.randrange(min(len(data), random.choice((256, len(data)))) or 1)
    count, start = random.choice((1, 1, 2, 4, 8, 64)), random.randrange(len(other) or 1)
    match random.choice(("cut", "flip", "flip", "flip", "overwrite", "insert", "delete", "splice")):
        case "cut":
            return data[:at]
        case "flip":
            return data[:at] + bytes(byte ^ 1 << random.randrange(8) for byte in data[at : at + 1]) + data[at + 1 :]
        case "overwrite":
            return data[:at] + random.choice((b"\0", b"\xff", b"\x7f")) * count + data[at + count :]
        case "insert":
            return data[:at] + random.randbytes(count) + data[at:]
        case "delete":
            return data[:at] + data[at + count :]
    return data[:at] + other[start:]


def mutate_text(random, data):
    words = re.findall(rb"[\w.+-]+|.", data, re.DOTALL)
    if random.random() < 0.5 and (numbers := [n for n, word in enumerate(words) if word.isdigit()]):
        words[random.choice(numbers)] = str(integer(random)).encode()
    else:
        at = random.choice([n for n, word in enumerate(words) if word.strip()] or [0])
        words[at : at + 1] = [random.choice((random.choice(words or [b""]), random.choice(_WORDS).encode()))]
    return b"".join(words)


def mutate_json(random, value, forge=True):
    """Drop, add or retype one field. Only with `forge` may a value change within its type, or a list lose an item."""
    root, places = [copy.deepcopy(value)], defaultdict(list)

    def visit(parent, key, path):
        places[path].append((parent, key))
        if isinstance(item := parent[key], dict | list):
            for inner in item if isinstance(item, dict) else range(len(item)):
                visit(item, inner, (*path, inner if isinstance(item, dict) else None))

    visit(root, 0, ())
    parent, key = random.choice(random.choice(list(places.values())))
    action, old = random.random(), parent[key]
    if action < 0.3 and parent is not root and (forge or isinstance(parent, dict)):
        del parent[key]
    elif action < 0.4 and isinstance(old, dict):
        old["novelty"] = 1
    else:
        values = ("text", 1.5, {"a": 1}, [[]], ["text"], True)
        values += (None, "", [], {}, integer(random), [integer(random)], [old, old]) if forge else ()
        parent[key] = random.choice([x for x in values if forge or type(x) is not type(old)])
    return root[0]


def messages_in(message):
    yield message
    for field, value in message.ListFields():
        if field.message_type:
            for item in value if field.is_repeated else [value]:
                yield from messages_in(item)


def mutate_message(random, root):
    """Change one field in place. Each kind of message has an equal chance, however many there are of it."""
    kinds, texts = defaultdict(list), [""]
    for message in messages_in(root):
        kinds[message.DESCRIPTOR.name].append(message)
        texts += [x for f, value in message.ListFields() if f.type == f.TYPE_STRING for x in _items(f, value)]
    message = random.choice(random.choice(list(kinds.values())))
    present = [field for field, _ in message.ListFields()]
    field = random.choice(present if present and random.random() < 0.85 else message.DESCRIPTOR.fields)
    mutate_field(random, message, field, texts)


def mutate_field(random, message, field, texts=("",)):
    old = getattr(message, field.name)
    if random.random() < 0.1 or (field.message_type and not field.is_repeated):
        message.ClearField(field.name)
    elif not field.is_repeated:
        setattr(message, field.name, _scalar(random, field, old, texts))
    else:
        items = copy.deepcopy(list(old))
        at, action = random.randrange(len(items) or 1), random.random()
        if action < 0.15:
            del items[at : at + 1]
        elif action < 0.3 and items:
            items.insert(at, random.choice(items))
        elif action < 0.4 or field.message_type:
            random.shuffle(items)
        else:
            items[at : at + 1] = [_scalar(random, field, items[at] if items else None, texts)]
        del old[:]
        old.extend(items)


def mutate_tensor(random, tensor):
    """Give a tensor other elements, another shape or another type, with data of the right length."""
    code, shape = tensor.data_type if tensor.data_type in DTYPES else 1, list(tensor.dims)
    array = np.frombuffer(tensor.raw_data, DTYPES[code], len(tensor.raw_data) // np.dtype(DTYPES[code]).itemsize)
    items = array.tolist() or [*tensor.int64_data, *tensor.int32_data, *tensor.float_data] or [1]
    if (action := random.random()) < 0.5:
        at = random.randrange(len(items))
        items[at] = random.choice(FLOATS) if isinstance(items[at], float) else integer(random, items[at])
    elif action < 0.85:
        shape = other_shape(random, shape)
    else:
        code = random.choice(list(DTYPES))
    if min(shape, default=0) >= 0 and math.prod(shape) < 1 << 16 and max(shape, default=0) < 1 << 16:
        wide = np.array([x if isinstance(x, float) else (x + 2**63) % 2**64 - 2**63 for x in items])
        for name in ("dims", "int64_data", "int32_data", "float_data", "double_data", "uint64_data"):
            tensor.ClearField(name)
        tensor.dims.extend(shape)
        tensor.data_type, tensor.raw_data = code, np.resize(wide, shape).astype(DTYPES[code]).tobytes()


def other_shape(random, shape):
    at, size = random.randrange(len(shape) + 1), random.choice((0, 0, 1, 1, 2, 3, 5))
    changed, added = [*shape[:at], size, *shape[at + 1 :]], [*shape[:at], size, *shape[at:]]
    return random.choice((changed, changed, added, [*shape[:at], *shape[at + 1 :]], shape[1:], shape[:1], []))


def _items(field, value):
    return [x for x in (value if field.is_repeated else [value]) if isinstance(x, str)]


def _scalar(random, field, old, texts):
    match field.type:
        case field.TYPE_STRING:
            return random.choice(texts)
        case field.TYPE_BYTES:
            return random.choice((b"", b"\xff\xfe", mutate_bytes(random, old or b"", b"")))
        case field.TYPE_FLOAT | field.TYPE_DOUBLE:
            return random.choice(FLOATS)
        case field.TYPE_BOOL:
            return not old
        case field.TYPE_ENUM:
            return random.choice(field.enum_type.values).number
        case field.TYPE_INT32:
            return random.choice((random.randrange(42), (integer(random, old or 0) + 2**31) % 2**32 - 2**31))
        case field.TYPE_UINT64:
            return integer(random, old or 0) % 2**64
    return (integer(random, old or 0) + 2**63) % 2**64 - 2**63
