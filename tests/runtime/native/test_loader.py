"""The C loader alone: damaged files under AddressSanitizer, its imports, and another CPU."""

import io
import os
import random as randomness
import shutil
import struct
import subprocess

import numpy as np
import pytest
import xxhash

from tests.compiler.every_kernel import every_kernel
from tests.provider.models import lookup
from tests.runtime.standalone import build_host, check_stored, manifest_name, store
from tests.support import check_node, parse, random
from tvm_ep.runtime.host import cpu
from tvm_ep.runtime.loading import wire
from tvm_ep.runtime.storage.archive import Archive, ArchiveWriter

AWKWARD = (0, 1, 7, 8, 63, 64, 65, 2**31, 2**32, 2**63 - 1, 2**63, 2**64 - 8, 2**64 - 1)


@pytest.fixture(scope="module")
def sanitized(tmp_path_factory):
    flags = "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    return build_host(tmp_path_factory.mktemp("host"), "cc", *flags)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    data, node = store(lookup(), tmp_path_factory.mktemp("stored"))
    return data, manifest_name(node)


def verdicts(host, files, name):
    request = wire.encode([(data, name, []) for data in files])
    done = subprocess.run([host], input=request, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    lines = done.stdout.splitlines()
    assert len(lines) == len(files)
    return lines


def damage(rng, data):
    """Cuts it, flips a bit, or puts an awkward number somewhere."""
    place = rng.randrange(len(data))
    match rng.randrange(4):
        case 0:
            return data[:place]
        case 1:
            return data[:place] + bytes([data[place] ^ 1 << rng.randrange(8)]) + data[place + 1 :]
    number = rng.choice((*AWKWARD, len(data), len(data) - place, rng.randrange(len(data))))
    return (data[:place] + struct.pack("<Q", number) + data[place + 8 :])[: len(data)]


def rebuilt(blobs):
    """An archive whose checksums are right, whatever its blobs hold."""
    writer = ArchiveWriter()
    writer._blobs = {name: memoryview(blob) for name, blob in blobs.items()}
    writer.write(file := io.BytesIO())
    return file.getvalue()


def resealed(data, index):
    """With another index, under the right checksum."""
    body = data[64 : len(data) - struct.unpack_from("<Q", data, 24)[0]]
    sizes = struct.pack("<2Q", 64 + len(body) + len(index), len(index))
    checksum = struct.pack(
        "<Q", xxhash.xxh64_intdigest(index) ^ struct.unpack_from("<Q", data, 32)[0]
    )
    return data[:16] + sizes + data[32:40] + checksum + data[48:64] + body + index


@pytest.mark.linux
def test_damage_to_anything_that_is_used_is_noticed(sanitized, stored):
    (data, name), rng = stored, randomness.Random(0)
    archive = Archive(memoryview(data))
    used = [(len(data) - struct.unpack_from("<Q", data, 24)[0], len(data))]
    manifest = bytes(archive.blob(name))
    used += [
        (offset, offset + size)
        for blob, (offset, size) in archive._places.items()
        if blob == name or blob.encode() in manifest
    ]
    places = [rng.randrange(*span) for span in used for _ in range(60)]
    flips = [(at, 1) for at in places] + [(at, 1 << bit) for at in range(48) for bit in range(8)]
    files = [data[:at] + bytes([data[at] ^ bit]) + data[at + 1 :] for at, bit in flips]
    files += [data[: rng.randrange(len(data))] for _ in range(100)] + [b"", data + b"\0"]
    intact, *damaged = verdicts(sanitized, [data, *files], name)
    assert len(used) >= 4 and intact == b"ok" and b"ok" not in damaged


@pytest.mark.linux
def test_no_size_or_offset_is_trusted_even_under_a_right_checksum(sanitized, stored):
    (data, name), rng = stored, randomness.Random(1)
    archive = Archive(memoryview(data))
    blobs = {each: bytes(archive.blob(each)) for each in archive._places}
    (image,) = (each for each in blobs if b"queue_kernel\0" in blobs[each])
    code_end = 8 + struct.unpack_from("<Q", blobs[image])[0]
    code, fixups = blobs[image][:code_end], blobs[image][code_end:]
    index = data[len(data) - struct.unpack_from("<Q", data, 24)[0] :]

    files = [rebuilt(blobs | {name: damage(rng, blobs[name])}) for _ in range(1500)]
    files += [rebuilt(blobs | {image: code + damage(rng, fixups)}) for _ in range(200)]
    files += [rebuilt(blobs | {image: damage(rng, code[:8]) + code[8:]}) for _ in range(50)]
    files += [resealed(data, damage(rng, index)) for _ in range(500)]
    files += [damage(rng, data[:64]) + data[64:] for _ in range(200)]
    answers = b"\n".join(verdicts(sanitized, files, name))
    for cause in (b"ABI", b"malformed", b"CPU lacks", b"upgrade tvm_ep", b"altered", b"ok"):
        assert cause in answers


@pytest.mark.linux
def test_blobs_of_every_length_have_the_checksum_that_python_gives_them(sanitized):
    blobs = [os.urandom(size) for size in range(100)]
    answers = verdicts(sanitized, [rebuilt({"n" * 32: blob}) for blob in blobs], "n" * 32)
    assert all(b"ABI" in answer for answer in answers)  # which is read after the checksum


@pytest.mark.skipif(cpu.host().architecture != "x86_64", reason="only x86 converts in software")
def test_float16_converts_exactly_without_the_instructions_for_it():
    halves = np.arange(1 << 16).astype(np.uint16).view(np.float16)
    options = {"options": {"target": "x86-64"}, "exact": True}
    check_node("Cast", halves, to=1, **options)
    sizes = np.sort(halves[np.isfinite(halves)]).astype(np.float32)
    ties = (sizes[1:] + sizes[:-1]) / 2
    edges = np.array([65519.996, 65520, 1e30, np.inf, -np.inf, np.nan, 1e-30], np.float32)
    floats = np.concatenate([sizes, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), edges])
    check_node("Cast", floats, to=10, **options)


@pytest.mark.emulated
@pytest.mark.skipif(not shutil.which("qemu-aarch64"), reason="needs qemu-user")
def test_code_linked_for_aarch64_runs_there(tmp_path):
    command = ["qemu-aarch64", build_host(tmp_path, "aarch64-linux-gnu-gcc", "-static")]
    where = {"command": command, "folder": tmp_path, "target": "neoverse-n1"}
    check_stored(*every_kernel(), **where)
    calls = "g (double[n] x) => (double[n] y) { a = Sin(x) b = Tanh(a) y = Pow(x, b) }"
    check_stored(parse(calls), {"x": abs(random(9, dtype="f8"))}, **where)
