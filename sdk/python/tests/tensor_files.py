"""safetensors files, made by hand so that they can be unaligned or wrong."""

import json

import torch


def raw(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def entry(dtype, shape, start, end):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, end]}


def bytes_of(tensor):
    return (
        tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().tobytes()
        if tensor.numel()
        else b""
    )


def assert_same(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        ours = actual[name]
        assert (ours.dtype, ours.shape, ours.is_contiguous()) == (tensor.dtype, tensor.shape, True)
        assert bytes_of(ours) == bytes_of(tensor), name
