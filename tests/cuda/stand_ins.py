"""What Triton's interpreter lacks: libdevice, dependent launch, the kernels' few lines of PTX, and Gluon.

Gluon's warp groups become threads, and its barriers keep their phases and byte counts, so a kernel that would hang
raises an error. A product reads its stages only when it is waited for, so a stage that is freed too early is noticed.
"""

import re
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import triton
import triton.language as tl
from triton.runtime import interpreter
from triton.tools.tensor_descriptor import TensorDescriptor

from truefuse.backends.cuda.codegen.device_functions import CHECKED_PACKS
from truefuse.ir import DType
from truefuse.ir.scalar import SCALAR_OPS

PATIENCE = 20
FLOAT8 = {"fp8e4nv": DType.F8E4M3, "fp8e5": DType.F8E5M2}
changed, in_flight, boxes = threading.Condition(), threading.local(), {}


def number(x):
    return x.handle.data.item() if isinstance(x, tl.tensor) else x


def patch_tensor(kind, scope, original=interpreter._patch_lang_tensor):
    """Triton 3.6 turns a loop's bound into an int in a way that NumPy 2.4 refuses."""
    original(kind, scope)
    scope.set_attr(kind, "__index__", number)


def reduce(self, operands, original=interpreter.ReduceOps.apply_impl):
    """The interpreter would call the kernels' own combiners once for each element."""
    quick = {"nan_max": np.max, "nan_min": np.min}.get(self.combine_fn.fn.__name__)
    return self.min_max(operands[0], quick) if quick else original(self, operands)


def binary_op(self, a, b, op, original=interpreter.InterpreterBuilder.binary_op):
    """The interpreter gives a comparison its operands' type, and so makes floats of it when it spreads a scalar."""
    result = original(self, a, b, op)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def broadcast(self, x, shape):
    """The interpreter's atomics would read a broadcast view as if it were dense."""
    return interpreter.TensorHandle(np.broadcast_to(x.data, shape).copy(), x.dtype.scalar)


interpreter._patch_lang_tensor = patch_tensor
interpreter.InterpreterBuilder.create_broadcast = broadcast
interpreter.InterpreterBuilder.binary_op = binary_op
interpreter.ReduceOps.apply_impl = reduce


def tensor(data, like):
    handle = interpreter.TensorHandle(data, like.dtype)
    return tl.tensor(handle, tl.block_type(like.dtype, list(data.shape)) if like.type.is_block() else like.type)


def from_numpy(function):
    return lambda *args: tensor(
        np.asarray(function(*(x.handle.data for x in args)), args[0].handle.data.dtype), args[0]
    )


def vector_load(count):
    def load(pointer, at):
        assert not (pointer.handle.data[at.handle.data >= 0] % (4 * count)).any(), "a vector is not aligned"
        return [tl.load(pointer.to(tl.pointer_type(tl.int32)) + i, mask=at >= 0, other=0) for i in range(count)]

    return load


def narrow(dtype):
    def convert(x):
        levels = np.clip(x.handle.data, -dtype.largest, dtype.largest).astype(dtype.numpy)
        return tensor(np.asarray(levels).view(np.uint8), x.to(tl.uint8))

    return convert


def float_to_float(self, x, to, rounding, original=interpreter.InterpreterBuilder.create_fp_to_fp):
    """The interpreter reads the subnormals and NaNs of 8-bit floats wrongly."""
    if (dtype := FLOAT8.get(x.dtype.scalar.name)) is None:
        return original(self, x, to, rounding)
    return interpreter.TensorHandle(x.data.view(dtype.numpy).astype(interpreter._get_np_dtype(to.scalar)), to.scalar)


interpreter.InterpreterBuilder.create_fp_to_fp = float_to_float


def checked(x, code, status):
    size = np.abs(x.handle.data)
    if ((size >= 65520) & (size < np.inf)).any():
        tl.store(status, tl.load(code))
    return x


def levels(dtype, flips=False):
    def convert(x):
        found = np.clip(np.rint(np.nan_to_num(x.handle.data)), dtype.lowest, dtype.highest) - 128 * flips
        name = "int8" if flips else dtype.value
        return tensor(np.asarray(found).astype(name), x.to(getattr(tl, name)))

    return convert


def and_or_halves(x, mask, bits):
    halves = x.handle.data >> np.arange(x.shape[-1].value) % 2 * 16
    return tensor((halves & mask | bits).astype(np.int16), x.to(tl.int16))


class Cell:
    """A barrier, or the piece of a `ring` that starts at an element."""

    def __init__(self, ring, start):
        self.phase, self.bytes, self.ring, self.start = 0, 0, ring, start

    def init(self, arrivals):
        self.arrivals = self.needed = number(arrivals)

    def reshape(self, shape):
        return View(self, lambda x: x[: np.prod(shape)].reshape(shape))

    def _reinterpret(self, dtype, shape, layout):
        assert shape[-1] * dtype.primitive_bitwidth <= 8 * 128, "longer rows lie in pieces, which a view would miss"
        return self.reshape(shape)

    def signal(self, arrivals=0, size=0):
        with changed:
            self.arrivals, self.bytes = self.arrivals - arrivals, self.bytes + size
            assert self.arrivals >= 0, "a barrier got too many arrivals in one phase"
            if self.arrivals == self.bytes == 0:
                self.phase, self.arrivals = self.phase ^ 1, self.needed
                changed.notify_all()

    def wait(self, phase, pred=True):
        with changed:
            has_ended = changed.wait_for(lambda: not number(pred) or self.phase != number(phase), PATIENCE)
            assert has_ended, "the kernel hangs"


class View:
    def __init__(self, cell, arrange):
        self.ring, self.start, self.arrange = cell.ring, cell.start, arrange

    def permute(self, order):
        return View(self, lambda x: self.arrange(x).T)

    def slice(self, first, count):
        return View(self, lambda x: self.arrange(x)[first : first + count])

    def read(self):
        data, dtype = self.arrange(self.ring.data[self.start :]).copy(), self.ring.dtype
        return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def allocate(dtype, shape, layout):
    ring = types.SimpleNamespace(dtype=dtype, data=np.zeros(np.prod(shape), interpreter._get_np_dtype(dtype)))
    cells = [Cell(ring, i * np.prod(shape[1:])) for i in range(shape[0])]
    ring.index = lambda i: cells[number(i)]
    return ring


def descriptor(base, shape, strides, block, layout=None):
    """Triton's blocks are powers of two. `copy` cuts them down to the true box."""
    padded = [1 << (side - 1).bit_length() for side in block]
    boxes[tuple(padded)] = block
    return TensorDescriptor(base, shape, strides, padded)


def copy(descriptor, at, barrier, stage, pred=True):
    if number(pred):
        data = descriptor.load(at).handle.data
        data = data[tuple(map(slice, boxes[data.shape]))].reshape(-1)
        stage.ring.data[stage.start : stage.start + data.size] = data.view(stage.ring.data.dtype)
        barrier.signal(size=-data.nbytes)


class Product:
    """It has no value until its warp group has waited for it."""

    def __init__(self, a, b, acc):
        self.operands, self.value = (a, b, acc), None
        in_flight.__dict__.setdefault("products", []).append(self)

    def finish(self):
        a, b, acc = (x.read() if isinstance(x, View | Product) else x for x in self.operands)
        self.value = tl.dot(a, b, acc, out_dtype=tl.float32 if acc is None else acc.dtype)

    def read(self):
        return self if self.value is None else self.value


def product(a, b, acc, is_async=False, use_acc=True):
    started = Product(a, b, acc if use_acc else None)
    return started if is_async else product_wait(0, [started])


def product_wait(allowed, deps):
    while len(getattr(in_flight, "products", ())) > allowed:
        in_flight.products.pop(0).finish()
    results = [x.read() if isinstance(x, Product) else x for x in deps]
    return results if len(results) > 1 else results[0]


def specialise(roles, warps, registers):
    with ThreadPoolExecutor(len(roles)) as pool:
        for job in [pool.submit(function, *args) for function, args in roles]:
            job.result()


def nothing(*args, **kwargs):
    return None


def namespace():
    space, renamed = types.SimpleNamespace, {"round": "rint", "rem": "fmod"}
    barriers = space(
        MBarrierLayout=nothing,
        init=Cell.init,
        wait=Cell.wait,
        expect=lambda barrier, size, pred=True: number(pred) and barrier.signal(1, size),
        arrive=lambda barrier, pred=True: number(pred) and barrier.signal(1),
    )
    to_bytes = {f"narrow_{dtype}": narrow(dtype) for dtype in FLOAT8.values()}
    to_bytes |= {f"{dtype.value}_levels": levels(dtype) for dtype in (DType.U8, DType.I8)}
    to_bytes["flipped_levels"] = levels(DType.U8, flips=True)
    return {
        "libdevice": space(**{renamed.get(name, name): from_numpy(op.numpy) for name, op in SCALAR_OPS.items()}),
        **dict.fromkeys(
            ["gdc_wait", "gdc_launch_dependents", "prefetch", "prefetch_maps", "keep_order", "NVMMASharedLayout"],
            nothing,
        ),
        "quick_exp2": from_numpy(np.exp2),
        "fused": from_numpy(lambda a, b, c: a.astype(float) * b + c),
        "and_or": from_numpy(lambda x, mask, bits: x & mask | bits),
        "quick_inverse": from_numpy(np.reciprocal),
        "from_neighbour": from_numpy(lambda x: x[np.arange(len(x)) ^ 1]),
        **{f"{kind}_{count}": vector_load(count) for kind in ("load", "stream") for count in (1, 2, 4)},
        **{f"checked_{pack}": checked for pack in CHECKED_PACKS},
        **{f"{name}{suffix}": convert for name, convert in to_bytes.items() for suffix in ("", "_alone")},
        **dict.fromkeys(["widen_int8", "widen_uint8"], lambda x: x.to(tl.float32)),
        "and_or_halves": and_or_halves,
        "mma_v2": lambda a, b, acc: tl.dot(a, b, acc),
        "at_least": from_numpy(np.fmax),
        "whole_plus": lambda x, zero: from_numpy(np.rint)(x) + zero,
        "TensorDescriptor": descriptor,
        "gluon": space(jit=lambda f: triton.jit(f) if re.search("_[0-9a-f]{8}$", f.__name__) else f),
        "gl": space(
            **dict.fromkeys(["BlockedLayout", "SliceLayout", "NVMMADistributedLayout"], nothing),
            **dict.fromkeys(["DotOperandLayout", "DistributedLinearLayout", "constexpr"], nothing),
            **{name: lambda *args, name=name: getattr(tl, name)(*args) for name in ("max", "min", "sum")},
            arange=lambda start, stop, layout: tl.arange(start, stop),
            zeros=lambda shape, dtype, layout: tl.full(shape, 0, dtype),
            full=lambda *args: tl.full(*args[:3]),
            broadcast=lambda *args: tl.broadcast(*args),
            convert_layout=lambda x, layout: x,
            static_range=range,
            allocate_shared_memory=allocate,
            warp_specialize=specialise,
        ),
        "hopper": space(
            mbarrier=barriers,
            tma=space(async_copy_global_to_shared=copy),
            warpgroup_mma_init=lambda x: x,
            warpgroup_mma=product,
            warpgroup_mma_wait=product_wait,
        ),
    }


def without_what_they_replace(source):
    parts = [part for part in source.split("\n\n\n") if "inline_asm_elementwise" not in part]
    source = re.sub(r"from triton.(language.extra|experimental).*", "", "\n\n\n".join(parts))
    source = re.sub(r"\w+\.type\.layout", "None", source)
    return re.sub(
        r"map\d\.layout|(?<=\w): gl.constexpr(?= =)", lambda found: "None" if found[0].startswith("map") else "", source
    )
