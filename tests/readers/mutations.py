"""Seeded damage to model files: to their bytes, and to their structure, which reaches past the parsers."""

import copy
import json
import math
from collections.abc import MutableSequence

import onnx

from opforge.readers.mindir.schema import MESSAGES
from opforge.readers.paddle.messages import ProgramMessage

MESSAGE_CLASSES = {".onnx": onnx.ModelProto, ".mindir": MESSAGES["Model"], ".pdmodel": ProgramMessage}

INTEGERS = (0, 1, -1, 2, -2, 3, 4, 5, 7, 9, 64, 65, 255, 10**4, 10**6, 10**9, 2**31 - 1, -(2**31))
WIDE_INTEGERS = (*INTEGERS, 2**32 + 2, 2**40, 2**62, 2**63 - 1, -(2**63))
FLOATS = (0.0, -1.0, 0.5, 1e9, 1e30, 1e-30, math.inf, -math.inf, math.nan)
TEXTS = ("", "?", "[bold]\x1b[2J\n", "%1", "../outside", "名前")


def mutated(data, extension, random):
    """`data` with one to three changes."""
    if extension == ".pdiparams" or random.random() < 0.2:
        return _damage_bytes(data, random)
    if extension == ".json":
        root, places_of, damage = json.loads(data), _json_places, _damage_json
    else:
        root, places_of, damage = MESSAGE_CLASSES[extension].FromString(data), _message_places, _damage_field
    for _ in range(random.choice((1, 1, 2, 3))):
        # A kind of place is drawn first, so that the few shapes and axes are hit as often as the many names.
        kinds = {}
        for kind, *place in places_of(root):
            kinds.setdefault(kind, []).append(place)
        if kinds:
            places = random.choice(list(kinds.values()))
            damage(*random.choice(places), places, random)
    return json.dumps(root).encode() if extension == ".json" else root.SerializePartialToString()


def _damage_bytes(data, random):
    position, length = random.randrange(len(data) + 1), random.choice((1, 1, 2, 8, 64))
    if random.random() < 0.2:
        return data[:position]
    replacement = random.choice((random.randbytes(length), b"\xff" * length, bytes(length), b""))
    return data[:position] + replacement + data[position + length :]


def _damage_list(items, random):
    first, second = random.randrange(len(items)), random.randrange(len(items))
    choice = random.randrange(4)
    if choice == 0:
        del items[first]
    elif choice == 1:
        items.extend([copy.deepcopy(items[first])] * random.choice((1, 1, 70)))
    elif choice == 2:
        moved = copy.deepcopy(items[first])
        del items[first]
        items.insert(second, moved)
    else:
        del items[first:]


def _message_places(message):
    for field, value in message.ListFields():
        yield field.full_name, message, field
        if field.message_type is not None and not field.message_type.GetOptions().map_entry:
            for child in value if isinstance(value, MutableSequence) else [value]:
                yield from _message_places(child)


def _damage_field(message, field, peers, random):
    value, peer = getattr(message, field.name), getattr(random.choice(peers)[0], field.name)
    if isinstance(value, MutableSequence) and (field.message_type is not None or random.random() < 0.3):
        _damage_list(value, random)
    elif field.message_type is not None or random.random() < 0.1:
        message.ClearField(field.name)
    elif isinstance(value, MutableSequence):
        position = random.randrange(len(value))
        value[position] = _other_value(field, value[position], random.choice(peer), random)
    else:
        setattr(message, field.name, _other_value(field, value, peer, random))


def _other_value(field, value, peer, random):
    """Often the same field's value from elsewhere in the file, which rewires nodes and swaps operators."""
    if random.random() < (0.8 if isinstance(value, str) else 0.3):
        return peer
    if field.enum_type is not None:
        return random.choice(field.enum_type.values).number
    if isinstance(value, bytes):
        if len(value) % 8 == 0 and 0 < len(value) <= 64:  # Probably a shape or an axis.
            position = random.randrange(0, len(value), 8)
            number = random.choice(WIDE_INTEGERS).to_bytes(8, "little", signed=True)
            return value[:position] + number + value[position + 8 :]
        return _damage_bytes(value, random)
    if type(value) is int:
        return random.choice(WIDE_INTEGERS if field.cpp_type == field.CPPTYPE_INT64 else INTEGERS)
    return random.choice({str: TEXTS, float: FLOATS, bool: (not value,)}[type(value)])


def _json_places(node, path=()):
    for key, child in node.items() if isinstance(node, dict) else enumerate(node):
        here = (*path[-2:], key if isinstance(key, str) else None)
        yield (here, type(child)), node, key
        if isinstance(child, dict | list):
            yield from _json_places(child, here)


def _damage_json(parent, key, peers, random):
    value, chance = parent[key], random.random()
    if chance < 0.1:
        del parent[key]
    elif chance < 0.2:
        parent[key] = random.choice((None, [], {}, "text", 3, 0.5, True, [[1]]))
    elif isinstance(value, list) and value:
        _damage_list(value, random)
    elif chance < 0.6 or type(value) not in (int, float, str):
        other, other_key = random.choice(peers)
        parent[key] = copy.deepcopy(other[other_key])
    else:
        parent[key] = random.choice({int: (*WIDE_INTEGERS, 10**30), float: FLOATS, str: TEXTS}[type(value)])
