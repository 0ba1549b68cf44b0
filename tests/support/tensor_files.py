"""safetensors as plain bytes, in any type, without PyTorch."""

import json
import struct


def read_header(path):
    """Gives the entries by name, and where the data starts."""
    with open(path, "rb") as file:
        (length,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    return header, 8 + length


def stored_tensors(folder):
    """name: (type, shape, bytes), over all of a folder's files."""
    tensors = {}
    for path in sorted(folder.glob("*.safetensors")):
        (header, start), content = read_header(path), memoryview(path.read_bytes())
        assert not header.keys() & tensors.keys()
        for name, entry in header.items():
            first, end = entry["data_offsets"]
            tensors[name] = (entry["dtype"], entry["shape"], bytes(content[start + first : start + end]))
    assert tensors, f"{folder} has no tensors"
    return tensors


def assert_same_tensors(found, expected):
    ours, theirs = stored_tensors(found), stored_tensors(expected)
    assert ours.keys() == theirs.keys()
    assert [name for name in theirs if ours[name] != theirs[name]] == []


def write_tensors(path, tensors):
    """Takes what stored_tensors gives. A number in place of the bytes stands for that many zeros, kept as a hole."""
    header, end = {}, 0
    for name, (dtype, shape, content) in tensors.items():
        first, end = end, end + (content if isinstance(content, int) else len(content))
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [first, end]}
    text = json.dumps(header).encode()
    with open(path, "wb") as file:
        file.write(struct.pack("<Q", len(text)) + text)
        for _, _, content in tensors.values():
            file.seek(content, 1) if isinstance(content, int) else file.write(content)
        file.truncate(8 + len(text) + end)
