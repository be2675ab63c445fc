import pickle

import numpy as np
import pytest
import torch
from gymnasium import spaces
from processes import run_together

from fastrl_lite import PytorchTensorStorage, StorageError

SPACE = spaces.Box(-9, 9, (2, 3), np.int16)
VALUES = torch.arange(24, dtype=torch.int16).view(4, 2, 3)


@pytest.fixture(params=["memory", "shared", "file", "temporary"])
def create(request, tmp_path):
    options = {
        "memory": {"is_memmap": False},
        "shared": {"is_memmap": False, "multiprocessing": True},
        "file": {"cache_path": tmp_path / "values.memmap"},
        "temporary": {},
    }[request.param]
    return lambda capacity: PytorchTensorStorage.create(SPACE, capacity=capacity, **options)


def test_get_set_clear(create):
    storage = create(4)
    assert storage.backend is torch and storage.single_instance_space is SPACE and storage.is_mutable
    assert (storage.capacity, storage.device.type, storage.data.dtype) == (4, "cpu", torch.int16)
    storage.set(slice(0, 2), VALUES[:2])
    storage.set(torch.tensor([3, 2]), VALUES[[3, 2]].long())
    storage.get(0).zero_()
    storage.extend_length(3)
    storage.shrink_length(1)
    assert storage.get(slice(None)).equal(VALUES) and storage.get(-1).equal(VALUES[3])
    for bad in (torch.full((2, 3), 0.5), torch.zeros(3)):
        with pytest.raises(ValueError, match="value"):
            storage.set(0, bad)
    storage.clear()
    assert len(storage) == 4 and not storage.data.any()
    storage.close()
    with pytest.raises(StorageError, match="closed"):
        storage.get(0)


def test_a_growable_storage(create):
    storage = create(None)
    assert len(storage) == 0
    storage.extend_length(4)
    storage.set(slice(None), VALUES)
    held = storage.data
    storage.shrink_length(3)
    storage.extend_length(1)
    assert storage.data.equal(torch.stack([VALUES[0], VALUES[0] * 0])) and held.equal(VALUES)
    storage.clear()
    assert storage.capacity == 0


def test_a_handle_on_a_file_that_was_shrunk_says_so():
    storage = PytorchTensorStorage.create(SPACE, capacity=None)
    storage.extend_length(2)
    other = pickle.loads(pickle.dumps(storage))
    storage.shrink_length(1)
    with pytest.raises(StorageError, match="shrunk"):
        other.set(0, VALUES[0])


def test_other_processes_see_it_when_it_says_so(create):
    storage = create(4)
    pickled = pickle.dumps(storage)
    run_together(lambda: pickle.loads(pickled).set(1, VALUES[1]))
    assert storage.get(1).equal(VALUES[1]) == storage.is_multiprocessing_safe


@pytest.mark.parametrize("is_memmap", [True, False])
def test_the_file_is_raw_bytes(create, tmp_path, is_memmap):
    storage, path = create(4), tmp_path / "values.memmap"
    storage.set(slice(None), VALUES)
    storage.dumps(path)
    assert path.read_bytes() == VALUES.numpy().tobytes()
    loaded = PytorchTensorStorage.load_from(path, SPACE, is_memmap=is_memmap)
    assert (loaded.capacity, loaded.is_mutable, loaded.is_memmap) == (4, False, is_memmap)
    assert loaded.cache_filename == (str(path) if is_memmap else None) and loaded.data.equal(VALUES)
    with pytest.raises(StorageError, match="read-only"):
        loaded.set(0, VALUES[1])
    loaded.data.zero_()
    assert path.read_bytes() == VALUES.numpy().tobytes()


def test_existing_bytes_are_kept(tmp_path):
    path = tmp_path / "values.memmap"
    VALUES.numpy().tofile(path)
    assert PytorchTensorStorage.create(SPACE, capacity=5, cache_path=path).get(slice(4)).equal(VALUES)
    with pytest.raises(StorageError, match="memmap_existok"):
        PytorchTensorStorage.create(SPACE, capacity=5, cache_path=path, memmap_existok=False)
    with pytest.raises(StorageError, match=r"values\.memmap is cut short"):
        PytorchTensorStorage.load_from(path, SPACE, capacity=6)
    with pytest.raises(StorageError, match=r"other\.memmap is missing"):
        PytorchTensorStorage.load_from(tmp_path / "other.memmap", SPACE)


def test_wrapping_a_tensor_and_other_spaces():
    assert PytorchTensorStorage(SPACE, VALUES, mutable=False).data is VALUES
    for space, shape in ((spaces.MultiBinary(3), (2, 3)), (spaces.Discrete(4), (2,))):
        assert PytorchTensorStorage.create(space, capacity=2).data.shape == shape
    with pytest.raises(ValueError, match="data"):
        PytorchTensorStorage(SPACE, VALUES.float())
    with pytest.raises(TypeError, match="Dict"):
        PytorchTensorStorage.create(spaces.Dict(a=SPACE), capacity=1)
