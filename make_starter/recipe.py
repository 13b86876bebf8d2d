"""The starter's networks, and how long each is trained."""

from dataclasses import replace

from finetune.train.plan import Framing, Phase, StagePlan, channel_per_organ, channel_per_pair
from inference.model.manifest import EdgeRule, NetworkDesign, Shape
from make_starter.teacher import FINE


def _both(*organs: str) -> list[str]:
    return [f"{organ}_{side}" for organ in organs for side in "LR"]


def _each_side(*organs: str) -> tuple[tuple[str, ...], ...]:
    return tuple(tuple(f"{organ}_{side}" for organ in organs) for side in "LR")


def _refiner(
    name: str, regions: tuple[tuple[str, ...], ...], window_zyx: Shape, batch: int
) -> StagePlan:
    return StagePlan(
        name=name,
        share_of_budget=1,
        design=NetworkDesign(
            network="unet",
            widths=(16, 32, 48, 64),
            channels=channel_per_pair([organ for region in regions for organ in region]),
            spacing_zyx_mm=(1.25, 1.0, 1.0),
            window_zyx=window_zyx,
            resolution_mm=(1.0, 1.0, 1.0),
            regions=regions,
        ),
        phases=(Phase(0.8, window_zyx, batch), Phase(1, window_zyx, batch, fixed_norm=True)),
        framing=Framing.CENTRED,
        coarsened=True,
        streaked=True,
    )


REFINERS = (
    _refiner("orbit", _each_side("Eye", "Lens", "OpticNrv", "Glnd_Lacrimal"), (48, 80, 56), 1),
    _refiner("sella", (("OpticChiasm", "Pituitary"),), (40, 48, 48), 2),
    _refiner("ear", _each_side("Cochlea"), (32, 40, 40), 3),
)
SMALL_ORGANS = [organ for plan in REFINERS for organ in plan.design.organ_names]
LANDMARKS = [
    *("Bone_Mandible", "Brain", "Brainstem", "Esophagus", "Larynx", "SpinalCord"),
    *_both("Eye", "Parotid"),
]
ORGANS = sorted(
    {
        *LANDMARKS,
        *SMALL_ORGANS,
        *("Cavity_Oral", "Glnd_Thyroid", "Lips", "Pharynx", "SpinalCanal"),
        *_both("Glnd_Submand", "Joint_TM"),
    }
)

# These are learned once as the clinics draw them and once as DeepMind's observers do. The model
# that ships has one output for each, which gives the observers this share.
TWO_PROTOCOLS = ("Bone_Mandible", "Brainstem", "Parotid_L", "Parotid_R", "SpinalCord")
OBSERVERS_SHARE = 0.5
# The teacher's submandibular glands have a median of 7.7 ml, and the observers' have 8.6. Adding
# this to their logits makes up for that.
LOGIT_OFFSETS = dict.fromkeys(_both("Glnd_Submand"), 1.5)

LOCATOR = StagePlan(
    name="locator",
    share_of_budget=1,
    design=NetworkDesign(
        network="unet",
        widths=(16, 32, 48, 64),
        channels=channel_per_organ(sorted(LANDMARKS)),
        spacing_zyx_mm=(6, 6, 6),
        window_zyx=(64, 48, 80),
    ),
    phases=(Phase(0.8, (32, 32, 32), 3), Phase(1, (48, 40, 48), 2, fixed_norm=True)),
    framing=Framing.LANDMARKS,
    negative_share=0.2,
    resected_share=0,
    streaked=True,
)
SEGMENTER = StagePlan(
    name="segmenter",
    share_of_budget=1,
    design=NetworkDesign(
        network="unet",
        widths=(16, 48, 80, 128, 160),
        channels=channel_per_organ([*ORGANS, *(FINE + organ for organ in TWO_PROTOCOLS)]),
        spacing_zyx_mm=(2.5, 2.5, 2.5),
        window_zyx=(176, 112, 80),
    ),
    phases=(Phase(0.8, (48, 48, 48), 2), Phase(1, (96, 64, 64), 1, fixed_norm=True)),
    negative_share=0.02,
    streaked=True,
)
# The segmenter ends its second round with this. Ordinary training shows it too little bolus of a
# parotid's own density, and it draws the gland out into that.
BOLUS_FINISH = replace(
    SEGMENTER,
    name="bolus-finish",
    rate=SEGMENTER.rate / 5,
    phases=(
        Phase(0.7, (48, 48, 48), 2, fixed_norm=True),
        Phase(1, (96, 64, 64), 1, fixed_norm=True),
    ),
)
BOLUS_FINISH_STEPS = 1_400
BOLUS_FINISH_SHARE = 0.35

# The first round starts from random weights.
STEPS = {
    "teacher": 10_000,
    "orbit": 14_000,
    "sella": 4_000,
    "ear": 3_000,
    "locator": 5_000,
    "segmenter": 19_000,
}
# The second starts from the first round's networks, and makes every label again.
FURTHER_STEPS = {
    "teacher": 3_000,
    "orbit": 7_000,
    "sella": 5_000,
    "ear": 4_000,
    "locator": 2_000,
    "segmenter": 12_000,
}
PAINTED_SCANS = 600

_BETWEEN_AIR_AND_BONE = ("Glnd_Thyroid", "Lips", *_both("Glnd_Lacrimal", "Glnd_Submand", "Parotid"))
EDGES = {
    "Bone_Mandible": EdgeRule(low_hu=250, grows=True),
    **dict.fromkeys(("Brain", "Brainstem", "SpinalCanal"), EdgeRule(high_hu=350)),
    **dict.fromkeys(_BETWEEN_AIR_AND_BONE, EdgeRule(low_hu=-400, high_hu=400)),
    **dict.fromkeys(("OpticChiasm", "Pituitary"), EdgeRule(unbroken=True)),
    **dict.fromkeys(_both("OpticNrv"), EdgeRule(unbroken=True, reaches="OpticChiasm")),
}
# No public contour of these has been at hand to score them against.
NEVER_SCORED = ("Glnd_Thyroid", "Joint_TM_L", "Joint_TM_R", "Lips", "Pharynx", "Pituitary")
