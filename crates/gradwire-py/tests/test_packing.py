"""`encode` and `decode`, and how the native module behaves in its process."""

import dataclasses
import os
import subprocess
import sys
import threading

import gradwire
import numpy as np
import pytest
import torch
from gradwire import Packed, decode, encode
from ranks import DEVICE, context
from support import FLOATS, assert_error, needs_nccl, noise


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
def test_a_tensor_comes_back_with_its_codecs_error(dtype):
    values = noise((64, 1024), 0).to(dtype)
    for codec, size, error in [("rot1", 132, 0.571), ("Rot4", 516, 0.0116), ("cntk1", 136, 0.363)]:
        packed = encode(values, codec, seed=7)
        result = decode(packed)
        assert (result.dtype, result.shape, result.device) == (dtype, values.shape, values.device)
        assert dtype == torch.float64 or packed.data.shape == (64 * size,)
        assert_error(result, values, below=1.1 * error, above=0.9 * error)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_numpy_and_torch_read_each_others_bytes(dtype):
    values = np.random.default_rng(0).normal(size=(3, 1025)).astype(dtype)
    values.flags.writeable = False
    packed = encode(values, seed=2**64 - 1)
    data = torch.from_numpy(packed.data).to(DEVICE)
    result = decode(Packed(data, "rot4", (3, 1025), dtype, 2**64 - 1))
    assert np.array_equal(result.cpu().numpy(), decode(packed))
    assert_error(result.cpu(), torch.tensor(values), below=0.013)


def test_empty_arrays_and_scalars():
    for values in [np.zeros((0, 10), "float32"), np.array(3, "float32"), torch.tensor(3.0)]:
        result = decode(encode(values, "rot8"))
        assert result.shape == values.shape and np.allclose(result.tolist(), values.tolist(), 0.01)


def test_a_residual_holds_what_was_lost():
    values = noise((8, 256), 0).half()
    residual, out = torch.zeros(8, 256, device=DEVICE), torch.empty_like(values)
    assert decode(encode(values, "cntk1", residual=residual), out=out) is out
    assert_error(out, values, below=0.5, above=0.3)
    assert_error(out + residual, values, below=1e-6)


@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64], ids=str)
def test_values_that_a_codec_would_ruin_are_packed_exactly(dtype):
    for odd in [-torch.inf, torch.nan, torch.finfo(dtype).min]:
        values = noise((130, 1024), 0).to(dtype)
        values[-1, -1] = odd
        for codec in ["rot4", "cntk1"]:
            packed = encode(values, codec)
            assert packed.codec == "exact"
            torch.testing.assert_close(decode(packed), values, rtol=0, atol=0, equal_nan=True)
    for value in [1e300, 1e-300]:
        assert decode(encode(np.full(3, value))).tolist() == [value] * 3


def test_bad_arguments_raise_and_name_the_cause():
    array, tensor = np.ones((4, 8), "float32"), torch.ones(4, 8, device=DEVICE)
    packed, frozen, freed = encode(array), array.copy(), tensor.clone()
    frozen.flags.writeable = False
    freed.untyped_storage().resize_(0)
    unaligned = np.zeros(33, "uint8")[1:].view("float32")
    with torch._subclasses.FakeTensorMode():
        fake = torch.ones(3)

    def changed(**fields):
        return lambda: decode(dataclasses.replace(packed, **fields))

    for error, match, call in [
        (TypeError, "not list", lambda: encode([1.0])),
        (TypeError, "not int32", lambda: encode(array.astype("int32"))),
        (TypeError, "not >f4", lambda: encode(array.astype(">f4"))),
        (TypeError, "not complex64", lambda: encode(tensor.cfloat())),
        (TypeError, "plain tensor", lambda: encode(fake)),
        (ValueError, "contiguous", lambda: encode(array.T)),
        (ValueError, "contiguous", lambda: encode(tensor[:1].expand(4, 8))),
        (ValueError, "sparse", lambda: encode(tensor.to_sparse())),
        (ValueError, "negated", lambda: encode(tensor._neg_view())),
        (ValueError, "not on meta", lambda: encode(tensor.to("meta"))),
        (ValueError, "freed", lambda: encode(freed)),
        (ValueError, "not aligned", lambda: encode(unaligned)),
        (ValueError, "unknown codec", lambda: encode(array, "rot7")),
        (ValueError, "seed", lambda: encode(array, seed=-1)),
        (ValueError, "share memory", lambda: encode(array, residual=array)),
        (ValueError, "read-only", lambda: encode(array, residual=frozen)),
        (ValueError, "must have shape", lambda: encode(array, residual=array[:2].copy())),
        (TypeError, "must hold float32", lambda: encode(tensor.half(), residual=tensor.half())),
        (TypeError, "takes a gradwire.Packed", lambda: decode(packed.data)),
        (ValueError, "has 515 bytes", changed(data=packed.data[:-1])),
        (ValueError, "has 516 bytes", changed(shape=(2**40,))),
        (ValueError, "too large", changed(shape=(2**40, 2**40))),
        (ValueError, "cannot pack", changed(dtype="int8")),
        (TypeError, "no bfloat16", changed(dtype="bfloat16")),
        (ValueError, "read-only", lambda: decode(packed, out=frozen)),
        (ValueError, "must have shape", lambda: decode(packed, out=array.ravel())),
    ]:
        with pytest.raises(error, match=match):
            call()


@needs_nccl
def test_arguments_on_different_devices_are_refused():
    values = noise(100, 0)
    with pytest.raises(ValueError, match="one device"):
        encode(values, residual=torch.zeros(100))
    with pytest.raises(ValueError, match="one device"):
        decode(encode(values), out=np.zeros(100, "float32"))


def test_python_runs_while_a_codec_does():
    values, residual = np.ones(2**24, "float32"), np.zeros(2**24, "float32")
    values[::2] = 0.3
    for _ in range(50):
        residual[:] = 0
        worker = threading.Thread(target=encode, args=[values], kwargs={"residual": residual})
        worker.start()
        while worker.is_alive():
            # Holding the GIL, the call would go from none written to all at a stroke.
            if np.count_nonzero(residual[:: 2**20]) not in (0, 16):
                worker.join()
                return
    pytest.fail("this thread never saw the call half done")


def count_new_threads(answer):
    values = np.ones(2**20, "float32")
    for threads in [1, 3, 3]:
        torch.set_num_threads(threads)
        before = len(os.listdir("/proc/self/task"))
        encode(values)
        answer.put(len(os.listdir("/proc/self/task")) - before)


def test_the_codecs_use_torchs_number_of_threads():
    answer = context.SimpleQueue()
    process = context.Process(target=count_new_threads, args=[answer])
    process.start()
    process.join()
    assert process.exitcode == 0
    assert [answer.get() for _ in range(3)] == [0, 3, 0]


def test_numpy_users_need_no_torch_and_may_fork():
    script = """
import os, sys, numpy, gradwire
values = numpy.ones(2**20, "float32")
first = gradwire.encode(values).data
if os.fork() == 0:
    os._exit(0 if (gradwire.encode(values).data == first).all() else 1)
assert os.wait()[1] == 0 and "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


def test_the_stubs_match_the_native_module(tmp_path):
    pytest.importorskip("mypy")
    # The stub is checked alone, as reading torch's types would take a minute.
    (tmp_path / "gradwire").mkdir()
    (tmp_path / "gradwire/__init__.pyi").touch()
    stub = os.path.join(os.path.dirname(gradwire.__file__), "_gradwire.pyi")
    os.symlink(stub, tmp_path / "gradwire/_gradwire.pyi")
    command = [sys.executable, "-m", "mypy.stubtest", "gradwire._gradwire"]
    subprocess.run(command, check=True, env={**os.environ, "MYPYPATH": str(tmp_path)})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float8_e5m2, torch.int32], ids=str)
def test_lossless_keeps_every_bit_with_or_without_a_base(dtype):
    old = (torch.randn(300, 400, generator=torch.Generator().manual_seed(0)) * 9).to(DEVICE, dtype)
    new = old.clone()
    new.view(torch.uint8)[5, :8] = 255
    alone, changes = (gradwire.encode(new, "Lossless", base=base) for base in (None, old))
    assert len(changes.data) < 100 and len(alone.data) < new.nbytes
    assert changes.data.device == new.device and changes.codec == "lossless"
    with pytest.raises(ValueError, match="need the base"):
        gradwire.decode(changes)
    with pytest.raises(ValueError, match="only the lossless codec takes a base"):
        gradwire.encode(new, base=old)
    results = [gradwire.decode(alone), gradwire.decode(changes, base=old)]
    for result in [*results, gradwire.decode(changes, base=old, out=old), old]:
        assert torch.equal(result.view(torch.uint8), new.view(torch.uint8))


def test_lossless_packs_numpy_arrays_of_any_type():
    for values in np.arange(5000.0).reshape(50, 100), np.array(True), np.zeros((0, 3), "int16"):
        result = gradwire.decode(gradwire.encode(values, "lossless"))
        assert result.dtype == values.dtype and np.array_equal(result, values)
