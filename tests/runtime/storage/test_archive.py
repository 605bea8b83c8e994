import io

import numpy as np
import pytest

from tvm_ep.runtime.program.program import ALIGNMENT, Entry, Fault, KernelCall, Port, Program
from tvm_ep.runtime.program.recipe import Recipe
from tvm_ep.runtime.storage import records
from tvm_ep.runtime.storage.archive import Archive, ArchiveWriter, FormatError


def written(writer):
    writer.write(file := io.BytesIO())
    return file.getvalue()


def test_equal_blobs_stand_once_and_each_is_aligned():
    writer, array = ArchiveWriter(), np.arange(1000, 1100, dtype=np.float32)
    names = [writer.add(data) for data in (b"odd", array, b"", array.copy())]
    data = written(writer)
    assert names[1] == names[3] and data.count(array.tobytes()) == 1
    assert data.index(array.tobytes()) % ALIGNMENT == 0
    archive = Archive(memoryview(data))
    assert [bytes(archive.blob(name)) for name in names[:3]] == [b"odd", array.tobytes(), b""]


def test_a_program_survives_as_a_record():
    source = Recipe("source", (2, np.int64(3)), "float32", argument=("wé",))
    recipe = Recipe("transform", (2, 3), "float32", (source,), (0.5, 1, float("inf")))
    ports, calls = (Port("x", "bool", 0),), (KernelCall("k", ("a", "b"), profile_slot=9),)
    entry = Entry("p0", ports, ports, (recipe,), 12, (Fault("no", True),), calls)
    program = Program(b"code", (("p0_plan", 0),), b"", "x86_64", ("avx2",), (entry,))
    name = records.save(program, writer := ArchiveWriter())
    assert records.load(Program, Archive(memoryview(written(writer))), name) == program


def test_no_flipped_bit_and_no_cut_goes_unnoticed():
    name = (writer := ArchiveWriter()).add(bytes(range(64)))
    data = written(writer)
    for position in range(len(data)):
        flipped = data[:position] + bytes([data[position] ^ 1]) + data[position + 1 :]
        for damaged in (flipped, data[:position]):
            with pytest.raises(FormatError):
                Archive(memoryview(damaged)).blob(name)
