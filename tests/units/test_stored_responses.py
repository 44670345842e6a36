import sqlalchemy as sql

from hostler_master.store.migrations import create_responses
from tests.support.stored_responses import check_bounds


def test_an_owners_least_recent_conversations_go_whole_by_size_number_and_age(monkeypatch):
    engine = sql.create_engine("sqlite://", poolclass=sql.NullPool)
    with engine.begin() as connection:
        create_responses(connection)
        check_bounds(connection, monkeypatch)
