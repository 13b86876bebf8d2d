import numpy as np
import pytest
import torch

from finetune.data import accessories, augment

SPACING_MM = (1.0, 1.0, 1.0)
# The skin is the plane between rows 29 and 30.
SLAB_HU = torch.where(torch.arange(48)[:, None] >= 30, 40.0, -1000.0).expand(32, 48, 32)
OFFSETS_MM = torch.from_numpy(np.moveaxis(np.indices((32, 48, 32))[::-1], 0, -1) - 16.0).float()


@pytest.mark.parametrize("seed", range(10))
def test_bolus_and_tubes_take_the_place_of_air_and_leave_the_patient_alone(seed):
    rng = np.random.default_rng(seed)
    covered = accessories.add_bolus(rng, SLAB_HU, SPACING_MM)
    intubated = accessories.add_tube(rng, SLAB_HU, OFFSETS_MM)
    assert torch.equal(covered[:, 30:], SLAB_HU[:, 30:])
    assert torch.equal(intubated[:, 30:], SLAB_HU[:, 30:]) and (intubated[:, :30] > -800).any()
    assert covered.max() <= 200 and (covered[:, :3] == -1000).all()


@pytest.mark.parametrize("seed", range(10))
def test_tight_bolus_lies_on_all_the_skin_with_no_air_beneath(seed):
    covered = accessories.add_tight_bolus(np.random.default_rng(seed), SLAB_HU, SPACING_MM)
    assert torch.equal(covered[:, 30:], SLAB_HU[:, 30:]) and (covered[:, :13] == -1000).all()
    assert covered[:, 25:30].min() > -400 and covered[:, :30].max() <= 10


def test_bolus_comes_thin_and_thick_and_with_and_without_a_gap():
    thicknesses_mm, gaps = [], []
    for seed in range(30):
        column = accessories.add_bolus(np.random.default_rng(seed), SLAB_HU, SPACING_MM)[
            16, :30, 16
        ]
        if (column > -150).any():
            thicknesses_mm.append(int((column > -150).sum()))
            gaps.append(bool(column[-1] < -500))
    assert min(thicknesses_mm) <= 4 and max(thicknesses_mm) >= 12
    assert set(gaps) == {True, False}


@pytest.mark.parametrize("seed", range(10))
def test_a_coarser_scanner_moves_nothing(seed):
    ball = (OFFSETS_MM.norm(dim=-1) < 8) * 2000.0
    scanned = augment.coarsen(np.random.default_rng(seed), ball, SPACING_MM)
    weights = scanned * (scanned > 200)
    centre_mm = (OFFSETS_MM * weights[..., None]).sum((0, 1, 2)) / weights.sum()
    assert centre_mm.abs().max() < 0.5
    assert float(weights.sum()) == pytest.approx(float(ball.sum()), rel=0.15)


@pytest.mark.parametrize("seed", range(10))
def test_streaks_run_from_left_to_right(seed):
    hu = augment.add_streaks(np.random.default_rng(seed), torch.zeros(8, 32, 48))
    assert hu.diff(dim=1).std() > 3 * hu.diff(dim=2).std() > 0
