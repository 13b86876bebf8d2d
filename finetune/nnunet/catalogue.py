"""The catalogue of published nnU-Net models: where they are, their licence, and how they run.

Neither publisher lists checksums. docs/models/published.md says where each value here comes from.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path

import numpy as np

from inference.errors import Code, Refusal
from inference.model.manifest import NnUnetPart, Resampling, TypicalOrgan, Vector

CHECKPOINT = "checkpoint_final.pth"


@dataclass(frozen=True)
class Publisher:
    """A project that publishes weights, and how its own program runs them.

    `order` is that of the splines with which it resamples a scan.
    """

    credit: str
    releases: str
    licence: str
    licence_url: str
    fold: str
    order: int


@dataclass(frozen=True)
class PublishedModel:
    """One archive of weights, and the organ that each of the labels taken from it becomes.

    Without `archive_sha256`, `archive_bytes` is exact, and is checked in its place. `field_mm` is
    the part of the scan that the network is shown, from the brainstem's centre.
    """

    publisher: Publisher
    tag: str
    dataset: str
    organs: dict[str, str]
    archive_bytes: int
    archive_sha256: str | None = None
    checkpoint_sha256: str | None = None
    field_mm: tuple[Vector, Vector] | None = None
    step: float = 0.5

    @property
    def organ_names(self) -> list[str]:
        """What it draws. Several labels may make one organ."""
        return sorted(set(self.organs.values()))

    @property
    def size(self) -> str:
        """The size of the download, in words."""
        return f"{self.archive_bytes / 1e6:.0f} MB"

    @property
    def checked_by(self) -> str:
        """How a download is known to be the published one."""
        if self.archive_sha256 or self.checkpoint_sha256:
            return "SHA-256"
        return "size only"

    def url(self, mirror: str | None = None) -> str:
        """Return the archive's address at the publisher, or at a mirror of its releases."""
        return f"{(mirror or self.publisher.releases).rstrip('/')}/{self.tag}/{self.dataset}.zip"

    def as_served(self, part: NnUnetPart, landmarks: Iterable[TypicalOrgan]) -> NnUnetPart:
        """Return the part with the crop and resampling that the publisher adds to nnU-Net's."""
        brainstem_mm = next(organ.centre_mm for organ in landmarks if organ.name == "Brainstem")
        order = self.publisher.order
        changes = {
            "scan_resampling": Resampling(order=order, order_z=order, separate_z=False),
            "score_resampling": Resampling(order=1, order_z=1, separate_z=False),
            "field_mm": self.field_mm and np.add(self.field_mm, brainstem_mm).round(1).tolist(),
            "step": self.step,
        }
        return NnUnetPart.model_validate(part.model_dump() | changes)


CADS = Publisher(
    credit="CADS (Xu et al., arXiv:2507.22953)",
    releases="https://github.com/murong-xu/CADS/releases/download",
    licence="CC BY-SA 4.0",
    licence_url="https://creativecommons.org/licenses/by-sa/4.0/",
    fold="all",
    order=3,
)
TOTALSEGMENTATOR = Publisher(
    credit="TotalSegmentator (Wasserthal et al.)",
    releases="https://github.com/wasserth/TotalSegmentator/releases/download",
    licence="Apache-2.0",
    licence_url="https://www.apache.org/licenses/LICENSE-2.0",
    fold="0",
    order=1,
)

_CADS_OPEN = "cads-model-open_v1.0.0"
_CADS_ROUGH_BYTES = 760_000_000
_HEAD_MM = ((-105, -145, -160), (105, 115, 130))
_NECK_MM = ((-170, -110, -260), (170, 120, 10))
# Just under the 288 mm of a CADS window, so that one window spans it from side to side.
_HEAD_AND_NECK_MM = ((-142, -142, -260), (142, 142, 130))
_CADS_TG263_LABELS = (
    "A_Carotid_L A_Carotid_R Arytenoid Bone_Mandible Brainstem BuccalMucosa Cavity_Oral Cochlea_L "
    "Cochlea_R Cricopharyngeus Esophagus_S Glnd_Lacrimal_L Glnd_Lacrimal_R Glnd_Submand_L "
    "Glnd_Submand_R Glnd_Thyroid Glottis Larynx_SG Lips OpticChiasm OpticNrv_L OpticNrv_R "
    "Parotid_L Parotid_R Pituitary"
)


def _paired(**organs: str) -> dict[str, str]:
    paired = {}
    for label, organ in organs.items():
        paired[f"{label}_left"] = f"{organ}_L"
        paired[f"{label}_right"] = f"{organ}_R"
    return paired


MODELS = {
    "cads-head-neck": PublishedModel(
        CADS,
        _CADS_OPEN,
        "Dataset558_OAR258",
        {
            **{f"OAR_{organ}": organ for organ in _CADS_TG263_LABELS.split()},
            # The anterior and the posterior segment.
            **{"OAR_Eye_AL": "Eye_L", "OAR_Eye_PL": "Eye_L"},
            **{"OAR_Eye_AR": "Eye_R", "OAR_Eye_PR": "Eye_R"},
        },
        _CADS_ROUGH_BYTES,
        archive_sha256="8fa72c933bd33d5a30b1bc9f2f0bee18f8a3e6c445589255e58327a80447b831",
        field_mm=_HEAD_AND_NECK_MM,
    ),
    "cads-brain": PublishedModel(
        CADS,
        _CADS_OPEN,
        "Dataset553_Totalseg253",
        {"brain": "Brain", "esophagus": "Esophagus", "trachea": "Trachea"},
        _CADS_ROUGH_BYTES,
        archive_sha256="927dbe88f9873fc9598702884c11cf3adc4535749146cd3e6424ac40579b3e45",
    ),
    "cads-larynx": PublishedModel(
        CADS,
        _CADS_OPEN,
        "Dataset556_GC256",
        {"larynx": "Larynx", "spinal_canal": "SpinalCanal"},
        _CADS_ROUGH_BYTES,
        archive_sha256="a2110a2501de85c3dfc63298fcda1d19fb3b935e6d012692c0d749b97b2c8d1e",
    ),
    "cads-cord": PublishedModel(
        CADS,
        _CADS_OPEN,
        "Dataset559_Saros259",
        {"spinal_cord": "SpinalCord"},
        _CADS_ROUGH_BYTES,
        archive_sha256="1b1b546f27e7c548dbaf49951cd1974c376719e6714a1f4c3def40a1c4c0dca9",
    ),
    "totalseg-glands": PublishedModel(
        TOTALSEGMENTATOR,
        "v2.3.0-weights",
        "Dataset775_head_glands_cavities_492subj",
        {
            **_paired(eye="Eye", eye_lens="Lens", optic_nerve="OpticNrv"),
            **_paired(parotid_gland="Parotid", submandibular_gland="Glnd_Submand"),
            **dict.fromkeys(("nasopharynx", "oropharynx", "hypopharynx"), "Pharynx_Air"),
        },
        231_091_065,
        checkpoint_sha256="8d7a9ef4ff8455b9f0c2926fa11b507c05d83ebd016e64a772fec814271767ab",
        field_mm=_HEAD_MM,
    ),
    "totalseg-constrictors": PublishedModel(
        TOTALSEGMENTATOR,
        "v2.3.0-weights",
        "Dataset778_headneck_muscles_part1_492subj",
        {
            "superior_pharyngeal_constrictor": "Musc_Constrict_S",
            "middle_pharyngeal_constrictor": "Musc_Constrict_M",
            "inferior_pharyngeal_constrictor": "Musc_Constrict_I",
        },
        230_197_164,
        checkpoint_sha256="8649ba0793ad782457de7dbbeb9327a6a244b7bf1dd65d693208d50044894b70",
        field_mm=_NECK_MM,
    ),
    "totalseg-thyroid": PublishedModel(
        TOTALSEGMENTATOR,
        "v2.0.0-weights",
        "Dataset291_TotalSegmentator_part1_organs_1559subj",
        {"thyroid_gland": "Glnd_Thyroid", "esophagus": "Esophagus"},
        233_742_255,
        checkpoint_sha256="98c429f89fd9b3b08890fbb2b4c08c365ad4655fdcadb45efaa29380129fd890",
        step=0.8,
    ),
    "totalseg-brain": PublishedModel(
        TOTALSEGMENTATOR,
        "v2.0.0-weights",
        "Dataset294_TotalSegmentator_part4_muscles_1559subj",
        {"brain": "Brain", "spinal_cord": "SpinalCanal"},
        233_625_081,
        checkpoint_sha256="655eb40de03aa3de7348b69d7569a1cc3a2dc7969a11c0d60a7331e07df11c28",
        step=0.8,
    ),
    "totalseg-bones-vessels": PublishedModel(
        TOTALSEGMENTATOR,
        "v2.3.0-weights",
        "Dataset776_headneck_bones_vessels_492subj",
        {
            "hyoid": "Bone_Hyoid",
            "thyroid_cartilage": "Cartlg_Thyroid",
            "cricoid_cartilage": "Cricoid",
            "larynx_air": "Larynx_Air",
            **_paired(internal_carotid_artery="A_Carotid_Int"),
            **_paired(internal_jugular_vein="V_Jugular_Int"),
        },
        230_805_136,
        field_mm=_NECK_MM,
    ),
    "totalseg-muscles": PublishedModel(
        TOTALSEGMENTATOR,
        "v2.3.0-weights",
        "Dataset777_head_muscles_492subj",
        {
            "tongue": "Tongue",
            **_paired(masseter="Musc_Masseter", temporalis="Musc_Temporal"),
            **_paired(lateral_pterygoid="Pterygoid_Lat", medial_pterygoid="Pterygoid_Med"),
            **_paired(digastric="Musc_Digastric"),
        },
        230_370_685,
        field_mm=_HEAD_MM,
    ),
    "totalseg-mandible": PublishedModel(
        TOTALSEGMENTATOR,
        "v2.5.0-weights",
        "Dataset115_mandible",
        {"mandible": "Bone_Mandible"},
        230_321_497,
        field_mm=_HEAD_MM,
    ),
    "totalseg-orbits": PublishedModel(
        TOTALSEGMENTATOR,
        "v2.4.0-weights",
        "Dataset351_oculomotor_muscles_18subj",
        _paired(eyeball="Eye", optic_nerve="OpticNrv"),
        230_606_852,
        field_mm=_HEAD_MM,
    ),
}


class Task(StrEnum):
    """The values of `import-totalsegmentator --task`."""

    GLANDS = "glands"
    CONSTRICTORS = "constrictors"
    THYROID = "thyroid"
    BRAIN = "brain"

    @property
    def model(self) -> str:
        """Its name in the catalogue."""
        return f"totalseg-{self}"


# Names that stand for several models.
BUNDLES = {
    "cads": [name for name, model in MODELS.items() if model.publisher is CADS],
    "totalsegmentator": [task.model for task in Task],
}


def choose(names: Sequence[str]) -> dict[str, PublishedModel]:
    """Return the models that `names` stand for. Refuse two that draw the same organ."""
    chosen = {}
    for typed in names:
        for name in BUNDLES.get(typed.lower(), [typed.lower()]):
            if name not in MODELS:
                known = ", ".join([*BUNDLES, *MODELS])
                raise Refusal(Code.INVALID_INPUT, f"No model is called {typed}. Known are {known}.")
            chosen[name] = MODELS[name]
    drawn_by: dict[str, str] = {}
    for name, model in chosen.items():
        for organ in model.organ_names:
            if drawn_by.setdefault(organ, name) != name:
                raise Refusal(
                    Code.INVALID_INPUT,
                    f"{drawn_by[organ]} and {name} both draw {organ}. Add them one at a time, and "
                    "let a template say which model draws which organ.",
                )
    return chosen


def recognise(folder: Path) -> PublishedModel | None:
    """Return the published model that a configuration's folder belongs to, by its name."""
    for model in MODELS.values():
        if model.dataset == folder.resolve().parent.name:
            return model
    return None
