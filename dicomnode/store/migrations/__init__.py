"""Alembic migrations, which `serve` applies as it starts."""
