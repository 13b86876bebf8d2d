import pytest
import torch

from finetune.data.cohort import prepare_case
from tests.finetune import department
from tests.finetune.phantom import FEW, phantom


@pytest.fixture(autouse=True, scope="package")
def _one_thread():
    """Plans depend on the number of threads, and tests may run side by side."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def make_case(tmp_path):
    def make(seed, organs=FEW, spacing_zyx_mm=(3.0, 3.0, 3.0)):
        volume, masks = phantom(seed, organs, spacing_zyx_mm)
        return prepare_case(
            f"case{seed}", f"patient{seed}", volume, masks, tmp_path / f"case{seed}"
        )

    return make


@pytest.fixture(scope="package")
def unet_model(tmp_path_factory, _one_thread):
    """A small trained model of the toy's four balls, which can be taught."""
    return department.unet_model(tmp_path_factory.mktemp("unet") / "base")
