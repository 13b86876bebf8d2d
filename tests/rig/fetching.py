"""Running a fetch in the test's process, and looking at what it has written."""

from pydicom import dcmread

from dicomnode.fetch.patient_list import ListedPatient
from dicomnode.fetch.request import FetchRequest
from dicomnode.fetch.run import run_fetch


def fetch(node, output, *patients, **options):
    """The outcomes. A patient is an ID or a ListedPatient. Without any, the dates decide."""
    listed = [ListedPatient(one) if isinstance(one, str) else one for one in patients]
    request = FetchRequest("ARCHIVE", output, **options)
    return run_fetch(node.config, request, listed or None, lambda *_: None)


def statuses(outcomes):
    return [str(outcome.status) for outcome in outcomes]


def uids_in(output):
    """Of every file that `train` would see."""
    return sorted(dcmread(path).SOPInstanceUID for path in output.glob("[!.]*/*/*.dcm"))


def uids_of(*cases):
    return sorted(one.SOPInstanceUID for case in cases for one in case)
