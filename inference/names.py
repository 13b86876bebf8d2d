"""From ROI names as clinics type them to the names of AAPM TG-263."""

import re
import tomllib
import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

from inference.organs import side_of
from inference.refusal import Code, Refusal

IGNORE = "ignore"

# Besides the TG-263 name itself. Case, accents and separators do not matter.
_UNPAIRED = {
    "Bladder": "",
    "Body": "patient",
    "Bone_Mandible": "mandible, mandible bone, mandibule, mandibula",
    "Brain": "whole brain, cerveau",
    "Brainstem": "stem, tronc cerebral, hirnstamm",
    "Cavity_Oral": "oral cavity, mouth, cavite buccale, cavite orale, cavite oral",
    "Cricopharyngeus": "",
    "Esophagus": "oesophagus, oesophage",
    "External": "",
    "Glnd_Thyroid": "thyroid, thyroid gland, thyroid glnd, thyroide",
    "Glottis": "",
    "Heart": "",
    "Larynx": "",
    "Larynx_SG": "supraglottis, larynx supraglottic",
    "Lips": "",
    "Musc_Constrict": "constrict musc, pharynx const, pcm complete, pharyngeal constrictors",
    "Musc_Constrict_I": "ipc, pcm inf, pcm inferior, musc constric i",
    "Musc_Constrict_M": "mpc, pcm med, pcm mid, pcm middle, musc constric m",
    "Musc_Constrict_S": "spc, pcm sup, pcm superior, musc constric s",
    "OpticChiasm": "chiasm, chiasma, opt chiasm, optic chiasma",
    "Pharynx": "",
    "Pituitary": "pituitary gland",
    "Rectum": "",
    "SpinalCanal": "",
    "SpinalCord": "cord, moelle, moelle epiniere, myelon",
    "Trachea": "",
}
_PAIRED = {
    "A_Carotid": "carotid, carotid artery",
    "BrachialPlex": "brachial plexus",
    "Breast": "",
    "Cochlea": "",
    "Ear_Internal": "internal ear, inner ear",
    "Ear_Middle": "middle ear",
    "Eye": "eyeball, orbit, globe",
    "Femur_Head": "femoral head",
    "Glnd_Lacrimal": "lacrimal, lacrimal gland",
    "Glnd_Submand": "submand, submand glnd, submand gland, smg, submandibular, "
    "submandibular gland, submandibular glan",
    "Hippocampus": "",
    "Joint_TM": "tmj, tm joint, temporomandibular joint",
    "Lens": "eye lens",
    "Lobe_Temporal": "temporal lobe",
    "Lung": "",
    "OpticNrv": "optic nerve, optic n, opt nerve",
    "Parotid": "parotid gland, glnd parotid, parotis",
}
_FRENCH = {
    "Cochlea": "cochlee",
    "Ear_Internal": "oreille interne",
    "Eye": "oeil",
    "Glnd_Submand": "sous maxillaire, sous mandibulaire",
    "Lens": "cristallin",
    "OpticNrv": "nerf optique",
    "Parotid": "parotide",
}
_OCULAR = {"Eye": "eye", "Lens": "lens", "OpticNrv": "optic nerve"}
_SIDE_WORDS = {
    "L": "l lt left li links linke linker g gauche sin sinistra sx izq izquierda os",
    "R": "r rt right re rechts rechte rechter d dt droit droite dex dx destra dcha derecha od",
}


def fold(name: str) -> str:
    """What is left of a name without case, accents and separators."""
    letters = unicodedata.normalize("NFKD", name.casefold().replace("œ", "oe"))
    return re.sub(r"[\s_.,()\[\]\-\u0300-\u036f\u2010-\u2015]", "", letters)


def _spellings() -> dict[str, str]:
    table = {
        fold(spelling): organ
        for organ, others in _UNPAIRED.items()
        for spelling in f"{organ},{others}".strip(",").split(",")
    }
    english = {organ: f"{organ},{others}".strip(",") for organ, others in _PAIRED.items()}
    # A side's word counts only in its own language: "Lung D" is no right lung.
    for organs, sides in (
        (english, {"L": "l lt left", "R": "r rt right"}),
        (_FRENCH, {"L": "g gche gauche", "R": "d dt dte droit droite"}),
        (_OCULAR, {"L": "os", "R": "od"}),
    ):
        table |= {
            fold(whole): f"{organ}_{side}"
            for organ, spellings in organs.items()
            for spelling in spellings.split(",")
            for side, words in sides.items()
            for word in words.split()
            for whole in (word + spelling, spelling + word)
        }
    return table


_SPELLINGS = _spellings()


def standard_name(name: str) -> str | None:
    """The TG-263 name, if the whole of `name` spells it. "A/B" needs both to spell the same."""
    organs = {_SPELLINGS.get(fold(part)) for part in name.split("/")}
    return organs.pop() if len(organs) == 1 else None


def sides_in(name: str) -> set[str]:
    """The sides that a reader might see in it. Broad, so only for refusing a name."""
    words = {word.casefold() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+", name)}
    sides = {side for side, own in _SIDE_WORDS.items() if words.intersection(own.split())}
    return sides or set(side_of(standard_name(name) or "") or "")


def plain_name(name: str) -> str:
    """`name` as a file or a model's manifest can hold it."""
    letters = unicodedata.normalize("NFKC", name).strip()
    return re.sub(r"[^\w .+-]", "_", letters).lstrip(" .+-")[:64].strip() or "_"


@dataclass(frozen=True)
class Names:
    """TG-263, overruled by a site's map from folded ROI names to an organ or to IGNORE."""

    site: Mapping[str, str] = field(default_factory=dict)

    def organ(self, name: str) -> str | None:
        """None for a name that is unknown or ignored."""
        return None if self.ignores(name) else self.site.get(fold(name)) or standard_name(name)

    def ignores(self, name: str) -> bool:
        return self.site.get(fold(name)) == IGNORE

    def including(self, names: Iterable[str]) -> Self:
        """With each unknown one of `names` as an organ of its own, under its first spelling."""
        unknown = [name for name in names if not self.organ(name)]
        return type(self)({**{fold(n): plain_name(n) for n in reversed(unknown)}, **self.site})


def read_names(path: Path | None) -> Names:
    """A TOML file with lines like `SpinalCord = ["SC", "spine"]`; None gives TG-263 alone."""
    if path is None:
        return Names()
    try:
        entries = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError as error:
        raise _bad_map(path, "it is not UTF-8 text") from error
    except tomllib.TOMLDecodeError as error:
        raise _bad_map(path, str(error)) from error
    own: dict[str, str] = {}
    site: dict[str, str] = {}
    for key, spellings in entries.items():
        # A bare string is refused: `SC = "SpinalCord"` reads as well one way as the other.
        if not isinstance(spellings, list) or not all(isinstance(s, str) for s in spellings):
            raise _bad_map(path, f"{key} is not given a list of names")
        organ = IGNORE if fold(key) == IGNORE else standard_name(key) or plain_name(key)
        own[fold(key)] = organ
        for spelling in spellings:
            if (other := site.setdefault(fold(spelling), organ)) != organ:
                raise _bad_map(path, f"{spelling!r} stands under both {other} and {organ}")
    return Names(own | site)


def _bad_map(path: Path, fault: str) -> Refusal:
    return Refusal(
        Code.INVALID_CONFIG,
        f'{path}: {fault}. Save it as UTF-8, with lines like SpinalCord = ["SC", "spine"].',
    )
