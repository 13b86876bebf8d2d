import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from dicomnode.store.database import migrate, open_sqlite
from dicomnode.store.tables import metadata
from inference.refusal import Refusal


def test_the_migrations_build_the_tables_that_the_code_uses(tmp_path):
    database = open_sqlite(tmp_path / "db")
    migrate(database)
    migrate(database)
    with database.connect() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []
        assert connection.exec_driver_sql("PRAGMA synchronous").scalar() == 2


def test_a_newer_releases_database_is_left_alone(tmp_path):
    database = open_sqlite(tmp_path / "db")
    migrate(database)
    with database.begin() as connection:
        connection.exec_driver_sql("UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(Refusal, match="A newer dicomnode"):
        migrate(database)
