import random
import time

import pytest

from benchmarks.web import simulated_series
from dicomnode.config import NodeSettings
from dicomnode.dicom.patient import Patient
from dicomnode.store import database, series, tables
from dicomnode.store.listing import series_page


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    database.migrate(engine := database.open_sqlite(tmp_path_factory.mktemp("list") / "db"))
    rows = list(simulated_series(120))
    rows[6] |= {"state": "held", "description": "50% iodine"}
    # A page ends among these.
    for row in rows[60:80]:
        row["received_at"] = rows[60]["received_at"]
    with engine.begin() as connection:
        connection.execute(tables.series.insert(), rows)
    return engine


@pytest.fixture
def connection(engine):
    """What a test changes is rolled back."""
    with engine.connect() as connection:
        yield connection


def found(connection, words):
    return [row.id for row in series_page(connection, None, words).rows]


def name_series_7(connection, name):
    series.set_patient(connection, series.get(connection, 7), Patient("S6", "", name, "", ""))


def test_pages_show_every_series_once_and_the_last_received_first(connection):
    series.update(connection, 1, received_at=time.time())
    pages = [series_page(connection, None, "")]
    while pages[-1].older:
        pages.append(series_page(connection, None, "", **pages[-1].older))
    assert [row.id for page in pages for row in page.rows] == [1, *range(120, 1, -1)]
    assert [row.id for row in series_page(connection, "held", "").rows] == [7]


def test_postgresql_pages_and_searches_alike_and_indexes_the_longest_names(postgresql, tmp_path):
    engine = database.open_database(NodeSettings(data_dir=tmp_path, database_url=postgresql.url))
    database.migrate(engine)
    # Rare letters of four bytes each, which do not compress.
    name = "".join(map(chr, random.Random(0).sample(range(0x20000, 0x2A000), 900)))
    with engine.begin() as connection:
        connection.execute(tables.series.insert(), list(simulated_series(60)))
        series.update(connection, 7, patient_id=name[300:600], description=name[600:])
        name_series_7(connection, name[:300])
        older = series_page(connection, None, "", **series_page(connection, None, "").older)
        assert [row.id for row in older.rows] == list(range(10, 0, -1))
        assert found(connection, name[:2]) == [7]
    engine.dispose()


def test_a_search_needs_every_word_and_has_no_wildcards(connection):
    name_series_7(connection, "MÜLLER^Anna")
    for words in "anna müller", "Müller^Anna", "%", "s6 IODINE", f"2.25.{6:039}":
        assert found(connection, words) == [7]
    assert not found(connection, "anna nobody") and not found(connection, "m_ller")


@pytest.mark.parametrize(
    ("name", "typed"),
    [
        ("Smith^Jane^M.", ["Smith, Jane", "smith,jane m", "Jane M. Smith"]),
        ("Núñez-García^JOSÉ", ["nunez garcia", "NÚÑEZ-GARCÍA, josé", "Jose\u0301"]),
        ("MULLER LANG^Jo", ["Müller-Lang"]),
        ("Weiß^Søren^Łukasz", ["WEISS soren lukasz"]),
        ("IŞIK^İpek", ["\u0131\u015f\u0131k ipek", "isik"]),
        ("O'Brien^Pat", ["O\u2019Brien", "obrien"]),
        ("Παπαδόπουλος^Νίκος", ["ΠΑΠΑΔΟΠΟΥΛΟΣ"]),
        ("ИВАНОВ^Пётр", ["Иванов, Петр"]),
        ("Yamada^Tarou=山田^太郎=ﾔﾏﾀﾞ", ["山田, 太郎", "ヤマダ"]),
    ],
)
def test_a_name_is_found_as_people_type_it(connection, name, typed):
    name_series_7(connection, name)
    assert [found(connection, words) for words in typed] == [[7]] * len(typed)
