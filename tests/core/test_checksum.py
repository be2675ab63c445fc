import numpy as np
import pytest

from fastrl_lite._core.checksum import Sections, crc32c


def test_crc32c_gives_the_standard_check_value():
    assert crc32c(b"123456789") == crc32c(b"123456789", portable=True) == 0xE3069283
    assert crc32c(b"6789", crc32c(b"12345")) == 0xE3069283 and crc32c(b"") == 0


def test_the_instruction_and_the_table_agree_at_every_size_and_alignment():
    data = np.random.default_rng(0).bytes(5000)
    for size in [*range(40), *range(1000, 1050), 2048, 4990]:
        for start in (0, 1, 7):
            piece = memoryview(data)[start : start + size]
            assert crc32c(piece, 5) == crc32c(piece, 5, portable=True)


@pytest.mark.parametrize("wide", [[], [(0, 48)], [(8, 8), (16, 9), (40, 4)]])
def test_every_changed_byte_of_a_slot_is_found(wide):
    sections = Sections(48, wide)
    records = np.random.default_rng(0).integers(256, size=(3, 48), dtype=np.uint8)
    slots = sections.seal(records)
    assert slots.shape == (3, 48 + 4 * (1 + len(wide))) and (slots[:, :48] == records).all()
    assert sections.first_damaged(slots) is None and sections.first_damaged(slots * 0) == 0
    for position in range(sections.slot_bytes):
        damaged = slots.copy()
        damaged[1, position] ^= 1
        assert sections.first_damaged(damaged) == 1


@pytest.mark.parametrize("wide", [[(-1, 4)], [(0, 9)], [(0, 0)], [(0, 4), (3, 2)], [(2**62, 2**62)]])
def test_wide_arrays_outside_the_record_are_refused(wide):
    with pytest.raises(ValueError, match="within the record"):
        Sections(8, wide)


@pytest.mark.parametrize("records", [None, np.zeros((2, 7), "u1"), np.zeros((2, 8)), np.zeros((2, 16), "u1")[:, ::2]])
def test_records_of_another_form_are_refused(records):
    for call in (Sections(8).seal, Sections(4).first_damaged):
        with pytest.raises(ValueError, match="records of 8 bytes"):
            call(records)
