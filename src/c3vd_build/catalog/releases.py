"""The C3VD releases, with their lenses and licenses."""

import math
import re
from collections.abc import Collection
from dataclasses import astuple, dataclass, replace
from typing import Literal

from c3vd_build.core.cameras import Fisheye

ReleaseKey = Literal["c3vdv2", "c3vd", "unknown", "synthetic"]

_COMPARABLE_LICENSE = re.compile(r"mit|cc0-1\.0|cc-by(-nc)?(-sa|-nd)?-4\.0")
_LICENSE_CONDITION = re.compile("by|nc|sa|nd")


@dataclass(frozen=True)
class Release:
    """The origin of a video, which determines its default lens and its license."""

    key: ReleaseKey  # in the manifest
    label: str  # in messages
    title: str  # of the card
    dataset_name: str  # in the rows
    lens: Fisheye
    calibration_file: str
    license: str
    credit_template: str  # the template that credits it in the card


V2 = Release(
    key="c3vdv2",
    label="v2",
    title="C3VDv2",
    dataset_name="c3vdv2",
    lens=Fisheye(
        width=1350,
        height=1080,
        cx=677.739464094188,
        cy=543.057997844875,
        a0=767.733695862103,
        a1=0.0,
        a2=-0.000592506426558248,
        a3=-2.69440266600040e-07,
        a4=-2.16380341010063e-10,
        c=0.9999,
        d=1.10e-4,
        e=-1.83e-4,
    ),
    calibration_file="camera_intrinsics.txt",
    license="cc-by-4.0",
    credit_template="credit.md",
)
V1 = Release(
    key="c3vd",
    label="v1",
    title="C3VD",
    dataset_name="c3vd",
    lens=Fisheye(
        width=1350,
        height=1080,
        cx=679.544839263292 - 1,
        cy=543.975887548343 - 1,
        a0=769.243600037458,
        a1=0.0,
        a2=-0.000812770624150226,
        a3=6.25674244578925e-07,
        a4=-1.19662182144280e-09,
        c=0.999986882249990,
        d=0.00288273829525059,
        e=-0.00296316513429569,
    ),
    calibration_file="cfhq190l_omnidirectional_values.txt",
    license="cc-by-nc-sa-4.0",
    credit_template="credit.md",
)
# A video of an undetermined release gets the more likely lens and the stricter license.
UNKNOWN = replace(V2, key="unknown", label="unknown", title=V1.title, license=V1.license)
SYNTHETIC = replace(
    V2, key="synthetic", label="synthetic", title="Synthetic colon", license="mit", credit_template="synthetic.md"
)

RELEASES = {release.key: release for release in (V2, V1, UNKNOWN, SYNTHETIC)}
REAL_RELEASES = (V2, V1)


def find_release_by_lens(lens: Fisheye) -> Release | None:
    """Return the release whose lens equals `lens` within rounding error, or None."""
    for release in REAL_RELEASES:
        pairs = zip(astuple(lens), astuple(release.lens), strict=True)
        if all(math.isclose(actual, expected, rel_tol=1e-4) for actual, expected in pairs):
            return release
    return None


def get_alternative_lenses(lens: Fisheye) -> dict[str, Fisheye]:
    """Return the other releases' lenses that have the image size of `lens`, by release label."""
    return {
        release.label: release.lens
        for release in REAL_RELEASES
        if release is not find_release_by_lens(lens)
        and (release.lens.width, release.lens.height) == (lens.width, lens.height)
    }


def resolve_license(releases: Collection[Release], requested_license: str | None, archive_license: str | None) -> str:
    """Return the license of a dataset with videos from `releases`."""
    if V1 in releases:
        return V1.license  # share-alike, so it applies to the entire dataset
    if requested_license:
        return requested_license
    if UNKNOWN in releases:
        return UNKNOWN.license
    if V2 in releases:
        return archive_license or V2.license
    return SYNTHETIC.license


def select_stricter_license(first: str, second: str) -> str | None:
    """Return the license that includes all conditions of the other, or None if neither is known to."""
    if first == second:
        return first
    if not (_COMPARABLE_LICENSE.fullmatch(first) and _COMPARABLE_LICENSE.fullmatch(second)):
        return None
    first_conditions, second_conditions = _get_license_conditions(first), _get_license_conditions(second)
    if first_conditions >= second_conditions:
        return first
    return second if second_conditions > first_conditions else None


def _get_license_conditions(license_id: str) -> set[str]:
    """Every license except CC0 requires its notice to be kept."""
    return set() if license_id == "cc0-1.0" else {"notice", *_LICENSE_CONDITION.findall(license_id)}
