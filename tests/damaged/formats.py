"""For each kind of file: how to make a damaged one, and everything that a user would then do with it."""

import io
import json
import math
import struct
import zipfile
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from damaged.graph_samples import mindir_sample, mindir_samples, mutate_mindir, mutate_onnx, onnx_sample, onnx_samples
from damaged.mutations import integer, mutate_bytes, mutate_json, mutate_text
from small_models import compiled, dense, parse

import graphkiln as gk
from graphkiln import symbolic as sym
from graphkiln.compiler.sources import read_source
from graphkiln.format.file import VERSION, check_weights
from graphkiln.frontends.common.aipp import read_aipp
from graphkiln.frontends.common.signature import Signature
from graphkiln.ops.primitives.elementwise import Elementwise
from graphkiln.ops.primitives.views import View, offsets_of
from graphkiln.tools.arrays import read_feed

STORED = Path(__file__).parents[1] / "format" / "stored"
_WEIGHTS = STORED / f"kiln-{VERSION}" / "weights"
_LARGEST_INPUT, _LARGEST_GRAPH = 1 << 18, 200
# Damage may make a loop endless, and the model is then right to run until it is stopped.
_RUN_SECONDS = 0.5
_CSV = (
    b"id,lower,upper,size\ninput,0,2,4096\nhidden,1,3,8192\noutput,2,4,4096\n",
    b"title\nbuffer;start;end;size;alignment;offset;gaps;pool\n"
    b'"a b";0;9;64;16;;3-5@0:8;x\nb;2;6;0x20;8;64;;x\nc;1;4;7;;;2-2;y\n',
)
_AIPP = (
    b"""aipp_op { aipp_mode: static related_input_rank: 0 input_format: YUV420SP_U8
    src_image_size_w: 16 src_image_size_h: 12 # a comment
    crop: true load_start_pos_w: 2 load_start_pos_h: 2 crop_size_w: 6 crop_size_h: 8
    padding: true left_padding_size: 1 right_padding_size: 1 top_padding_size: 0 padding_value: 0
    csc_switch: true matrix_r0c0: 256 matrix_r1c1: 256 matrix_r2c2: 256 input_bias_0: 16
    mean_chn_0: 124 min_chn_1: 1 var_reci_chn_2: 0.5 }""",
    b"aipp_op { aipp_mode: dynamic max_src_image_size: 4096 }",
)


@dataclass(frozen=True)
class Format:
    """`prepare()` loads the samples. `make(random)` gives the bytes and a feed for `use(path, feed, random, deep)`.

    That says how far it got. Unless `deep`, it may stop short of generating code.
    """

    suffix: str
    prepare: Callable
    make: Callable
    use: Callable


def _feed(model, original, random):
    """The sample's own arrays where they still fit. Symbols get small sizes, which need not suit the model."""
    feed, sizes = {}, {}
    for spec in model.inputs:
        array = original.get(spec.name, np.array([1, 0, 2, 1, random.choice((1, 1, 1, -1, 3, 1000))]))
        usual = array.shape if array.ndim == len(spec.shape) else [2] * len(spec.shape)
        drawn = (random.choice((n, n, n, n, n, 0, 1, 3)) for n in usual)
        shape = [sizes.setdefault(n, size) if isinstance(n, str) else n for n, size in zip(spec.shape, drawn)]
        if math.prod(max(n, 1) for n in shape) > _LARGEST_INPUT or len(shape) > 32:
            return None
        feed[spec.name] = np.resize(array.astype(float), shape).astype(spec.dtype)
    return feed


def _run(model, original, random):
    if (feed := _feed(model, original, random)) is None:
        return "compiled"
    with gk.Executor(model, threads=2) as executor:
        executor.run(feed, timeout=_RUN_SECONDS)
    return "ran"


def _structured(sample, mutate):
    def make(random):
        model, feed = sample(random)
        if random.random() < 0.15:
            return mutate_bytes(random, model.SerializeToString(), sample(random)[0].SerializeToString()), feed
        for _ in range(random.choice((1, 1, 1, 2, 3))):
            mutate(random, model)
        return model.SerializeToString(), feed

    return make


def _use_source(path, feed, random, deep):
    """Generating code takes a hundred times as long as reading, so NumPy picks out the graphs that most need it."""
    if random.random() < 0.25:
        with suppress(gk.KilnError):
            str(gk.check(path))
    graph = read_source(path, Signature())
    if (deep and len(graph.nodes) < _LARGEST_GRAPH) or _is_suspect(graph):
        return _run(gk.compile(path, checked=not deep or random.random() < 0.5), feed, random)
    return "read"


def _is_suspect(graph):
    """Whether a view reaches outside its operand, or a primitive has operands for which it has no meaning."""
    for node in graph.nodes if len(graph.nodes) < _LARGEST_GRAPH else ():
        values = (*node.inputs, *node.outputs)
        if any(sym.symbols(*x.shape) or not 0 < x.size <= 4096 for x in values):
            continue
        if isinstance(node.op, View) and node.op.foldable:
            offsets = offsets_of(node.op.offset, node.op.shape, {})
            if offsets.min() < 0 or offsets.max() >= node.inputs[0].size:
                return True
        elif node.inputs and node.op.foldable and not node.op.regions and not isinstance(node.op, Elementwise):
            try:
                results = node.op.evaluate({}, *(np.zeros(x.shape, x.dtype.numpy) for x in node.inputs))
            except (gk.RunError, KeyError, NotImplementedError):  # an index, a symbol, or an effect
                continue
            except Exception:
                return True
            if [np.shape(y) for y in (results if isinstance(results, tuple) else [results])] != [
                x.shape for x in node.outputs
            ]:
                return True
    return False


def _plain(samples, restructure=None):
    def make(random):
        data = random.choice(samples())
        if restructure and random.random() < 0.6:
            return restructure(random, data), {}
        return mutate_bytes(random, data, random.choice(samples())), {}

    return make


@cache
def _kiln_files():
    return [path.read_bytes() for path in sorted(_WEIGHTS.parent.glob("*.kiln"))]


def with_index(data, change):
    """A .kiln file whose index is changed, and whose header agrees, as a newer or a faulty writer would leave it."""
    magic, version, index_bytes, code_bytes, _ = struct.unpack_from("<8sIQQQ", data)
    end = 40 + index_bytes + code_bytes
    index, code = json.dumps(change(json.loads(data[40 : 40 + index_bytes]))).encode(), data[end - code_bytes : end]
    rest = bytes(-(40 + len(index) + len(code)) % 4096) + data[end + -end % 4096 :]
    header = struct.pack("<8sIQQQ", magic, version, len(index), len(code), 40 + len(index) + len(code) + len(rest))
    return header + struct.pack("<I", zlib.crc32(header + index + code)) + index + code + rest


def _mutate_index(random, data):
    return with_index(data, lambda index: mutate_json(random, index, forge=False))


def _use_kiln(path, feed, random, deep):
    model = gk.load(path, weight_folder=_WEIGHTS)
    repr((model.description, model.schedules, model.image_inputs, len(model.weights)))
    outcome = _run(model, feed, random)
    check_weights(path, _WEIGHTS)
    return outcome


@cache
def _checkpoints():
    return [path.read_bytes() for path in sorted(STORED.glob("*/*.safetensors"))]


def _mutate_header(random, data):
    end = 8 + int.from_bytes(data[:8], "little")
    header = json.dumps(mutate_json(random, json.loads(data[8:end]))).encode()
    return len(header).to_bytes(8, "little") + header + data[end:]


def _use_checkpoint(path, feed, random, deep):
    with gk.Executor(gk.load(min(STORED.glob("*/counter.kiln"))), threads=1) as executor:
        executor.load_checkpoint(path, partial=random.random() < 0.5)
        dict(executor.variables)
    return "read"


def _use_csv(path, feed, random, deep):
    gk.plan_buffers(path, time_limit=0.05)
    return "ran"


def _scheduled():
    return parse(
        "g (float[4, 20, 8] x) => (float[4, 1, 8] y) { e = Exp(x) [total] y = ReduceSum(e, a) }", a=np.array([1])
    )


@cache
def _schedules():
    entries = [json.loads(schedule.to_json()) for schedule in compiled(_scheduled).schedules]
    forms = ({"version": 1, "schedules": entries}, {entry["group"]: entry["order"] for entry in entries})
    return [json.dumps(form).encode() for form in forms]


def _mutate_schedule(random, data):
    return random.choice((json.dumps(mutate_json(random, json.loads(data))).encode(), mutate_text(random, data)))


def _use_schedule(path, feed, random, deep):
    return _run(gk.compile(_scheduled(), schedules=path, checked=True), feed, random)


def _use_aipp(path, feed, random, deep):
    read_aipp(path)
    if not deep:
        return "read"
    source = parse("g (float[1, 3, 8, 8] x) => (float[1, 3, 8, 8] y) { y = Relu(x) }")
    return _run(gk.compile(source, image_inputs=path, checked=True), feed, random)


@cache
def _arrays(save):
    compiled(dense)
    files = [io.BytesIO(), io.BytesIO()]
    for file, order in zip(files, "CF"):
        save(file, np.ones((3, 8), np.float32, order))
    return [file.getvalue() for file in files]


def _save_archive(file, x):
    (np.savez if x.flags.c_contiguous else np.savez_compressed)(file, x=x)


def _mutate_array_header(random, data):
    end = 10 + int.from_bytes(data[8:10], "little")
    header = mutate_text(random, data[10:end])
    return data[:8] + len(header).to_bytes(2, "little") + header + data[end:]


def _use_arrays(path, feed, random, deep):
    compiled(dense).run(read_feed([(None, path)]))
    return "ran"


@cache
def _programs():
    import torch

    module = torch.nn.Sequential(
        torch.nn.Conv2d(2, 3, 3), torch.nn.MaxPool2d(2), torch.nn.Flatten(), torch.nn.Softmax(1)
    )
    torch.export.save(torch.export.export(module, (torch.ones(1, 2, 6, 6),)), file := io.BytesIO())
    gk.compile(torch.export.load(io.BytesIO(file.getvalue())))
    return [file.getvalue()]


def _mutate_argument(random, text):
    """PyTorch does not infer shapes again as it loads, so a node's arguments reach graphkiln as they are."""
    program = json.loads(text)
    argument = random.choice(random.choice(program["graph_module"]["graph"]["nodes"])["inputs"])
    number, numbers = integer(random), [integer(random) for _ in range(random.randrange(4))]
    own = {"as_int": number, "as_ints": numbers}
    others = own | {"as_none": True, "as_float": 1.5, "as_tensor": {"name": "input"}}
    kind = next((x for x in own if x in argument["arg"] and random.random() < 0.8), random.choice(list(others)))
    argument["arg"] = {kind: others[kind]}
    return json.dumps(program)


def _mutate_archive(random, data):
    with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        chosen = random.choice([name for name in old.namelist() if name.endswith("model.json")] * 9 + old.namelist())
        for name in old.namelist():
            contents = old.read(name)
            if name == chosen and name.endswith("model.json") and random.random() < 0.6:
                contents = _mutate_argument(random, contents)
            elif name == chosen and name.endswith(".json"):
                contents = json.dumps(mutate_json(random, json.loads(contents)))
            elif name == chosen:
                contents = contents[:-4]
            new.writestr(name, contents)
    return file.getvalue()


def _of(suffix, samples, restructure, use):
    return Format(suffix, samples, _plain(samples, restructure), use)


FORMATS = {
    "onnx": Format(".onnx", onnx_samples, _structured(onnx_sample, mutate_onnx), _use_source),
    "mindir": Format(
        ".mindir", mindir_samples, _structured(lambda r: (mindir_sample(r), {}), mutate_mindir), _use_source
    ),
    "kiln": _of(".kiln", _kiln_files, _mutate_index, _use_kiln),
    "checkpoint": _of(".safetensors", _checkpoints, _mutate_header, _use_checkpoint),
    "csv": _of(".csv", lambda: _CSV, mutate_text, _use_csv),
    "schedule": _of(".json", _schedules, _mutate_schedule, _use_schedule),
    "aipp": _of(".cfg", lambda: _AIPP, mutate_text, _use_aipp),
    "npy": _of(".npy", lambda: _arrays(np.save), _mutate_array_header, _use_arrays),
    "npz": _of(".npz", lambda: _arrays(_save_archive), None, _use_arrays),
    "pt2": _of(".pt2", _programs, _mutate_archive, _use_source),
}
