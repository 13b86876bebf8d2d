"""Reading a sign-off as the clinician meant it: under which names, and for which models."""

from collections.abc import Collection, Mapping

from dicomnode.config import Config
from dicomnode.config.template import ModelList
from dicomnode.dicom.files import attribute_reader
from dicomnode.dicom.rtstruct.read import read_structure_set
from dicomnode.jobs import sent_names
from dicomnode.rules import carry_forward
from dicomnode.rules.carry_forward import SignedRois
from dicomnode.rules.roi_kinds import RoiKind, classify_roi
from dicomnode.rules.routing import ResultKind, resolve_route
from dicomnode.rules.template_returns import clinicians_rois
from dicomnode.store import arrivals, results, series
from dicomnode.store.database import Connection, Database
from dicomnode.store.sign_offs import SignOff
from dicomnode.store.spool import Spool
from inference.anatomy.names import NameMap


def general_models_for(
    config: Config, connection: Connection, spool: Spool, series_id: int
) -> ModelList:
    """Return the models of the way by which a CT first came, as its replan will."""
    attributes = attribute_reader(next(iter(spool.instances(series_id)), None))
    for sender, called in arrivals.calls(connection, series_id):
        resolved = resolve_route(config, sender, called, attributes)
        if resolved and resolved.route.contour and called != config.node.sign_off_ae_title:
            return resolved.models
    return config.default_models


def names_for(site: NameMap, organs: Collection[str], renames: Mapping[str, str]) -> NameMap:
    """Return the site's name map with the models' `organs` and the config's `renames`."""
    # A model's own organs are anatomy, whatever their names suggest, unless they are targets.
    own_organs = {}
    for organ in organs:
        if classify_roi(organ, "", site) is not RoiKind.TARGET:
            own_organs[organ] = organ
    return site.with_renames({**own_organs, **renames})


def read_signed_rois(
    config: Config, database: Database, spool: Spool, sign_off: SignOff, names: NameMap
) -> SignedRois:
    """Read a sign-off without what a template put there, knowing the names that were sent."""
    with database.connect() as connection:
        ct = series.get(connection, sign_off.scan.series_id)
        sent = results.published_of_series(connection, ct.id)
    signer = sign_off.row.sender
    sets = sent_names.read_sent_sets(spool, sent)
    names = names.with_renames(sent_names.sent_renames(config, signer, sets))
    seen = sent_names.seen_by(config, signer, sets)
    offered = None
    if any(result.kind is ResultKind.RTSTRUCT and result.delivered_at for result in sent):
        offered = carry_forward.drawn_structures(seen[-1] if seen else (), names)
    path = spool.submission(sign_off.row.series_id, sign_off.row.file)
    rois = read_structure_set(path).rois_in(sign_off.scan.frame_uid)
    templates = sent_names.templates_of(config, signer, ct.route)
    return SignedRois(clinicians_rois(rois, names, templates, seen), names, ct.id, offered)
