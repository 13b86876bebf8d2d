import numpy as np
import psutil

from inference.model.device import Device
from inference.onnx.sessions import operation, release_memory, to_device

ONES = """
ones (int64[1] size) => (float[] ones) { ones = ConstantOfShape<value = float[1] {1}>(size) }
"""


def test_sessions_share_their_memory_and_give_it_back():
    def used_mb():
        return psutil.Process().memory_info().rss / 1e6

    sessions = [operation(ONES + " " * number, Device.CPU) for number in range(3)]
    release_memory()
    before_mb = used_mb()
    for session in sessions:
        session.run(np.array([25_000_000]))
    assert 90 < used_mb() - before_mb < 150
    release_memory()
    assert used_mb() - before_mb < 20


def test_an_array_from_a_device_outlives_what_it_came_from():
    wrapped = to_device(np.ones(10**6, np.float32), Device.CPU).numpy()
    computed = operation(ONES, Device.CPU).run(np.array([10**6]))[0].numpy()
    release_memory()
    np.zeros(10**6, np.float32).fill(7)
    assert (wrapped == 1).all() and (computed == 1).all()
