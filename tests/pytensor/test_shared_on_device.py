"""Shared variables stay on a device until their values change."""

import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
import torch

import inspector
from inspector.pytensor.torch.shared import DeviceCopy


def test_an_array_is_sent_again_only_when_it_has_changed():
    sent, array = [], np.arange(4.0).reshape(2, 2)
    copy = DeviceCopy(lambda value: sent.append(value) or torch.tensor(value.copy()))
    assert copy(array) is copy(array) is copy(array.copy()) and len(sent) == 1
    array[0, 0] = 7
    for changed in (array, array.T, array[::-1], array.reshape(4), array.view(np.int64)):
        assert copy(changed).tolist() == changed.tolist()
    result = torch.ones(2)
    copy.updated(np.ones(2), result)
    assert copy(np.ones(2)) is result


def test_a_function_reads_the_same_tensor_until_the_value_is_set():
    weights = pytensor.shared(np.ones(3), "weights")
    fn = pytensor.function([], weights * 2, mode=inspector.mode(device="meta", backend="eager"))

    def on_device():
        return fn.vm.jit_fn.tensors([weights.get_value(borrow=True)])[0]

    before = on_device()
    assert fn().shape == (3,) and on_device() is before
    weights.set_value(np.ones(4))
    assert fn().shape == (4,)


@pytest.mark.cuda
def test_updates_and_writes_from_outside_reach_the_device():
    total, step = pytensor.shared(np.zeros(3), "total"), pt.dvector("step")
    mode = inspector.mode(device="cuda")
    add = pytensor.function([step], total.sum(), updates={total: total + step}, mode=mode)
    assert [add(np.ones(3)) for _ in range(3)] == [0, 3, 6]
    total.get_value(borrow=True)[:] = 10
    assert add(np.ones(3)) == 30 and list(total.get_value()) == [11] * 3
