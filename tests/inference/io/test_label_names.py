"""3D Slicer's segments, in files that are written here as Slicer writes them."""

import numpy as np
import pytest

from inference.errors import Refusal
from inference.io import nifti
from tests.rig.archives import GRID, LEFT, RIGHT, block, same


def write_segmentation(path, layers, tags, encoding="utf-8"):
    """`layers` are (slice, row, column, layer), from the first voxel of GRID."""
    lines = [
        *("NRRD0004", "type: unsigned char", "dimension: 4", "space: right-anterior-superior"),
        f"sizes: {' '.join(map(str, layers.shape[::-1]))}",
        "space directions: none (-2,0,0) (0,-2,0) (0,0,3)",
        *("kinds: list domain domain domain", "encoding: raw", "space origin: (30,20,10)"),
        *(f"Segment{key}:={value}" for key, value in tags.items()),
    ]
    path.write_bytes("\n".join([*lines, "", ""]).encode(encoding) + layers.astype("u1").tobytes())
    return dict(nifti.read_rois(path, GRID))


def voxels(mask):
    return mask.within(GRID.whole)


@pytest.mark.parametrize("count", [2, 12, 120])
@pytest.mark.parametrize("version", ["4.10", "5"])
def test_any_number_of_segments_keep_their_names(tmp_path, count, version):
    masks = [block((n % 12, n % 12 + 1), (n // 12, n // 12 + 1), (3, 9)) for n in range(count)]
    layers, tags = np.zeros((*GRID.shape_zyx, count if version == "4.10" else 2)), {}
    for number, mask in enumerate(masks):
        layer, value = number, 1
        tags[f"{number}_Name"] = f"part {number}"
        if version == "5":
            layer, value = number % 2, count - number
            tags |= {f"{number}_Layer": layer, f"{number}_LabelValue": value}
        layers[..., layer] += value * voxels(mask)
    found = write_segmentation(tmp_path / "Segmentation.seg.nrrd", layers, tags)
    assert list(found) == [f"part {number}" for number in range(count)]
    assert all(map(same, found.values(), masks))


@pytest.mark.parametrize("encoding", ["utf-8", "latin-1"])
def test_a_name_may_have_accents_or_be_missing(tmp_path, encoding):
    layers = np.stack([voxels(LEFT), voxels(RIGHT)], -1)
    tags = {"0_Name": "Moelle épinière", "1_ID": "Segment_2"}
    found = write_segmentation(tmp_path / "a.seg.nrrd", layers, tags, encoding)
    assert list(found) == ["Moelle épinière", "Segment_2"]


@pytest.mark.parametrize(
    ("file", "segment", "name"),
    [
        ("Segmentation", "Node II", "Node II"),
        ("patient 7", "Lt Parotid", "Lt Parotid"),
        ("case_01_OAR_Parotid_L", "Segment_1", "Parotid_L"),
        ("GTV", "Segment_1", "GTV"),
    ],
)
def test_a_lone_segment_takes_the_name_that_says_most(tmp_path, file, segment, name):
    path = tmp_path / f"{file}.seg.nrrd"
    found = write_segmentation(path, 3 * voxels(LEFT)[..., None], {"0_Name": segment})
    assert same(found[name], LEFT)


def test_a_segment_that_was_cropped_to_one_slice_is_read(tmp_path):
    layers = np.ones((1, 3, 4, 1))
    found = write_segmentation(tmp_path / "Lens_L.seg.nrrd", layers, {"0_Name": "Segment_1"})
    assert same(found["Lens_L"], block((0, 1), (0, 3), (0, 4)))


@pytest.mark.parametrize(
    ("tags", "reason"),
    [
        ({"0_Name": "Parotid_R"}, "named after Parotid_L, but its segment after Parotid_R"),
        ({"0_Name": "a", "1_Name": "b"}, "segment 'b' has a Segment1_Layer"),
    ],
)
def test_a_segmentation_that_contradicts_itself_is_refused(tmp_path, tags, reason):
    with pytest.raises(Refusal, match=reason):
        write_segmentation(tmp_path / "Parotid_L.seg.nrrd", voxels(LEFT)[..., None], tags)


def test_an_exported_label_map_is_named_by_its_colour_table(tmp_path):
    path = tmp_path / "Segmentation-label.nrrd"
    nifti.write_volume(path, (voxels(LEFT) + 5 * voxels(RIGHT)).astype("u1"), GRID)
    table = "# Color table file\n# 2 values\n0 Background 0 0 0 0\n1 Lt_Parotid 128 174 128 255\n"
    (tmp_path / "Segmentation-label_ColorTable.ctbl").write_text(table)
    found = dict(nifti.read_rois(path, GRID))
    assert list(found) == ["Lt_Parotid", "label 5"] and same(found["Lt_Parotid"], LEFT)
