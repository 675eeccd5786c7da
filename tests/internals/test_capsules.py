"""Our DLPack capsules, against NumPy's."""

import weakref

import numpy as np
import pytest

from aiogpu._interop import dlpack, dtypes


class Owner:
    pass


@pytest.mark.parametrize("dtype", ["?", "i1", "u2", "f2", "i8", "f8", "c8"])
def test_numpys_capsule_is_read_and_consumed(dtype):
    array = np.zeros((4, 6), dtype)[1:, ::2]
    capsule, address, alive = array.__dlpack__(), array.ctypes.data, weakref.ref(array)
    tensor = dlpack.Tensor(capsule)
    assert (tensor.address, tensor.shape, tensor.strides) == (address, (3, 3), (6, 2))
    assert tensor.device == (1, 0) and dtypes.of_kind(tensor.kind) == dtype
    with pytest.raises(BufferError):
        dlpack.Tensor(capsule)
    del array, capsule
    assert alive() is not None
    del tensor
    assert alive() is None


@pytest.mark.parametrize("versioned", [False, True])
@pytest.mark.parametrize("used", [False, True])
def test_our_capsule_keeps_its_owner_until_it_or_its_consumer_goes(versioned, used):
    owner = Owner()
    alive = weakref.ref(owner)
    held = dlpack.export(owner, 4096, 1, (2, 32, 1), (2, 3, 4), versioned, versioned)
    del owner
    if used:
        held = dlpack.Tensor(held)
        assert (held.address, held.device, held.kind) == (4096, (2, 1), (2, 32, 1))
        assert (held.shape, held.strides, held.readonly) == ((2, 3, 4), (12, 4, 1), versioned)
    assert alive() is not None
    del held
    assert alive() is None
