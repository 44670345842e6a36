"""Brings a database's tables up to date, by numbered steps under a lock. Blocking.

To add a step, append a function to STEPS. Never edit, remove or reorder a step that has been released.
"""

import time
from collections.abc import Callable, Sequence

import sqlalchemy as sql

from hostler_common.errors import StoreError

Step = Callable[[sql.Connection], None]

# How long a master waits for another one's migration, and the most that one statement may take.
MIGRATION_SECONDS = 60
_ADVISORY_LOCK = int.from_bytes(b"hostler")

_applied = sql.Table(
    "hostler_migrations",
    sql.MetaData(),
    sql.Column("step", sql.Integer, primary_key=True, autoincrement=False),
    sql.Column("name", sql.Text, nullable=False),
)


def create_ledger(connection: sql.Connection) -> None:
    """Creates the ledger's table, which a store from before migrations has already."""
    ledger = sql.Table(
        "hostler_ledger",
        sql.MetaData(),
        sql.Column("id", sql.Integer, primary_key=True, autoincrement=False),
        sql.Column("format", sql.Integer, nullable=False),
        sql.Column("revision", sql.BigInteger, nullable=False),
        sql.Column("document", sql.Text, nullable=False),
    )
    ledger.create(connection, checkfirst=True)
    if connection.execute(sql.select(ledger.c.id)).first() is None:
        connection.execute(ledger.insert().values(id=1, format=1, revision=0, document="{}"))


def create_sightings(connection: sql.Connection) -> None:
    sql.Table(
        "hostler_sightings",
        sql.MetaData(),
        sql.Column("master", sql.Text, primary_key=True),
        sql.Column("beat", sql.BigInteger, nullable=False),
        sql.Column("nodes", sql.Text, nullable=False),
    ).create(connection)


def create_accounts(connection: sql.Connection) -> None:
    tables = sql.MetaData()
    counters = sql.Table(
        "hostler_counters",
        tables,
        sql.Column("name", sql.Text, primary_key=True),
        sql.Column("value", sql.BigInteger, nullable=False),
    )
    sql.Table(
        "hostler_keys",
        tables,
        sql.Column("digest", sql.Text, primary_key=True),
        sql.Column("name", sql.Text, nullable=False, index=True),
        sql.Column("revision", sql.BigInteger, nullable=False, index=True),
        sql.Column("ends_at", sql.Double),
        sql.Column("document", sql.Text, nullable=False),
    )
    sql.Table(
        "hostler_usage",
        tables,
        sql.Column("hour", sql.BigInteger, primary_key=True, autoincrement=False),
        sql.Column("key", sql.Text, primary_key=True),
        sql.Column("model", sql.Text, primary_key=True),
        *(
            sql.Column(name, sql.BigInteger, nullable=False)
            for name in ("requests", "prompt_tokens", "completion_tokens", "tool_calls")
        ),
    )
    sql.Table(
        "hostler_key_activity",
        tables,
        sql.Column("name", sql.Text, primary_key=True),
        sql.Column("revision", sql.BigInteger, nullable=False, index=True),
        sql.Column("last_used", sql.Double, nullable=False),
        sql.Column("day", sql.BigInteger, nullable=False),
        sql.Column("tokens", sql.BigInteger, nullable=False),
    )
    sql.Table(
        "hostler_usage_writers",
        tables,
        sql.Column("writer", sql.Text, primary_key=True),
        sql.Column("batch", sql.BigInteger, nullable=False),
        sql.Column("sealed_at", sql.Double, nullable=False),
    )
    tables.create_all(connection)
    connection.execute(counters.insert(), [{"name": "keys", "value": 0}, {"name": "usage", "value": 0}])


def create_declarations(connection: sql.Connection) -> None:
    sql.Table(
        "hostler_declarations",
        sql.MetaData(),
        sql.Column("name", sql.Text, primary_key=True),
        sql.Column("revision", sql.BigInteger, nullable=False, index=True),
        sql.Column("document", sql.Text, nullable=False),
    ).create(connection)
    counters = sql.table("hostler_counters", sql.column("name"), sql.column("value"))
    connection.execute(counters.insert().values(name="declarations", value=0))


def create_learning(connection: sql.Connection) -> None:
    tables = sql.MetaData()
    sql.Table(
        "hostler_subjects",
        tables,
        sql.Column("name", sql.Text, primary_key=True),
        *(sql.Column(name, sql.BigInteger, nullable=False) for name in ("published", "lessons", "waiting")),
        *(sql.Column(name, sql.Double) for name in ("published_at", "due_at")),
    )
    sql.Table(
        "hostler_lessons",
        tables,
        sql.Column("subject", sql.Text, primary_key=True),
        sql.Column("revision", sql.BigInteger, primary_key=True, autoincrement=False),
        sql.Column("lines", sql.Text, nullable=False),
    )
    sums = [f"{kind}{name}" for kind in ("", "unlearned_") for name in ("first", "first_five", "reciprocal")]
    sql.Table(
        "hostler_call_ranks",
        tables,
        sql.Column("hour", sql.BigInteger, primary_key=True, autoincrement=False),
        sql.Column("subject", sql.Text, primary_key=True),
        *(sql.Column(name, sql.Double, nullable=False) for name in ("calls", *sums)),
    )
    tables.create_all(connection)
    counters = sql.table("hostler_counters", sql.column("name"), sql.column("value"))
    connection.execute(counters.insert().values(name="learning", value=0))


def create_roster(connection: sql.Connection) -> None:
    sql.Table(
        "hostler_roster",
        sql.MetaData(),
        sql.Column("node_id", sql.Text, primary_key=True),
        *(sql.Column(name, sql.Text, nullable=False) for name in ("address", "version")),
    ).create(connection)


def create_data_keys(connection: sql.Connection) -> None:
    """Creates the table of data keys, with which the master encrypts declarations as it starts."""
    sql.Table(
        "hostler_data_keys",
        sql.MetaData(),
        *(sql.Column(name, sql.Text, nullable=False) for name in ("key_id", "wrapped_by", "wrapped")),
    ).create(connection)


def create_key_uses(connection: sql.Connection) -> None:
    """Replaces the table of keys' activity. A day's tokens are now summed from the usage itself."""
    sql.Table(
        "hostler_key_uses",
        sql.MetaData(),
        sql.Column("name", sql.Text, primary_key=True),
        sql.Column("revision", sql.BigInteger, nullable=False, index=True),
        sql.Column("last_used", sql.Double, nullable=False),
    ).create(connection)
    connection.exec_driver_sql(
        "INSERT INTO hostler_key_uses SELECT name, revision, last_used FROM hostler_key_activity"
    )
    connection.exec_driver_sql("DROP TABLE hostler_key_activity")


def create_key_names(connection: sql.Connection) -> None:
    sql.Table(
        "hostler_key_names",
        sql.MetaData(),
        sql.Column("digest", sql.Text, primary_key=True),
        sql.Column("name", sql.Text, nullable=False),
    ).create(connection)
    connection.exec_driver_sql("INSERT INTO hostler_counters VALUES ('key_names', 0)")


def create_idempotency(connection: sql.Connection) -> None:
    sql.Table(
        "hostler_idempotency",
        sql.MetaData(),
        sql.Column("id", sql.Text, primary_key=True),
        *(sql.Column(name, sql.Text, nullable=False) for name in ("caller", "fingerprint")),
        sql.Column("created_at", sql.Double, nullable=False),
        *(sql.Column(name, sql.BigInteger, nullable=False) for name in ("beat", "size")),
        sql.Column("reply", sql.Text),
        sql.Index("ix_hostler_idempotency_caller", "caller", "created_at", "size"),
    ).create(connection)


def create_affinities(connection: sql.Connection) -> None:
    sql.Table(
        "hostler_affinities",
        sql.MetaData(),
        sql.Column("id", sql.Text, primary_key=True),
        *(sql.Column(name, sql.Text, nullable=False) for name in ("caller", "node")),
        sql.Column("used_at", sql.Double, nullable=False),
        sql.Index("ix_hostler_affinities_caller", "caller", "used_at"),
    ).create(connection)


def add_history_counters(connection: sql.Connection) -> None:
    """Notes the time for retention.py, and for carry_over.py whether the store has been in use before."""
    last_saved = connection.exec_driver_sql("SELECT max(sealed_at) FROM hostler_usage_writers").scalar()
    revision = connection.exec_driver_sql("SELECT revision FROM hostler_ledger").scalar_one()
    now = time.time()
    values = {"retention_time": int(min(last_saved or now, now)), "was_upgraded": int(revision > 0)}
    counters = sql.table("hostler_counters", sql.column("name"), sql.column("value"))
    connection.execute(counters.insert(), [{"name": name, "value": value} for name, value in values.items()])


def create_responses(connection: sql.Connection) -> None:
    sql.Table(
        "hostler_responses",
        sql.MetaData(),
        sql.Column("id", sql.Text, primary_key=True),
        *(sql.Column(name, sql.Text, nullable=False) for name in ("owner", "conversation", "previous")),
        sql.Column("created_at", sql.Double, nullable=False),
        *(sql.Column(name, sql.BigInteger, nullable=False) for name in ("size", "history_size")),
        *(sql.Column(name, sql.Text, nullable=False) for name in ("turn", "response")),
        sql.Index("ix_hostler_responses_owner", "owner", "conversation", "created_at", "size"),
    ).create(connection)


def create_people(connection: sql.Connection) -> None:
    tables = sql.MetaData()
    sql.Table(
        "hostler_people",
        tables,
        sql.Column("id", sql.Text, primary_key=True),
        *(sql.Column(name, sql.Text, nullable=False) for name in ("name", "document")),
        sql.Column("revision", sql.BigInteger, nullable=False, index=True),
        sql.Column("check_due_at", sql.Double, index=True),
    )
    sql.Table(
        "hostler_sign_ins",
        tables,
        sql.Column("id", sql.Text, primary_key=True),
        sql.Column("person", sql.Text, nullable=False, index=True),
        sql.Column("document", sql.Text, nullable=False),
        sql.Column("revision", sql.BigInteger, nullable=False, index=True),
        sql.Column("expires_at", sql.Double, nullable=False),
    )
    sql.Table(
        "hostler_secrets",
        tables,
        *(sql.Column(name, sql.Text, primary_key=True) for name in ("owner", "name")),
        sql.Column("value", sql.Text, nullable=False),
        sql.Column("expires_at", sql.Double),
    )
    sql.Table(
        "hostler_secret_owners",
        tables,
        sql.Column("owner", sql.Text, primary_key=True),
        sql.Column("revision", sql.BigInteger, nullable=False, index=True),
    )
    tables.create_all(connection, checkfirst=False)
    connection.exec_driver_sql("INSERT INTO hostler_counters VALUES ('people', 0), ('secrets', 0)")


def create_examples(connection: sql.Connection) -> None:
    tables = sql.MetaData()
    sql.Table(
        "hostler_examples",
        tables,
        sql.Column("version", sql.Text, primary_key=True),
        sql.Column("examples", sql.Text),
        *(sql.Column(name, sql.Text, nullable=False) for name in ("model", "error", "writer")),
        *(sql.Column(name, sql.Double, nullable=False) for name in ("claimed_at", "seen_at")),
    )
    sql.Table(
        "hostler_example_tools",
        tables,
        *(sql.Column(name, sql.Text, primary_key=True) for name in ("subject", "tool")),
        sql.Column("version", sql.Text, nullable=False),
        sql.Column("correction", sql.Text),
        sql.Column("seen_at", sql.Double, nullable=False),
    )
    tables.create_all(connection, checkfirst=False)
    connection.exec_driver_sql("INSERT INTO hostler_counters VALUES ('examples', 0), ('example_writers', 0)")


STEPS: Sequence[Step] = (
    create_ledger,
    create_sightings,
    create_accounts,
    create_declarations,
    create_learning,
    create_roster,
    create_data_keys,
    create_key_uses,
    create_key_names,
    create_idempotency,
    create_affinities,
    add_history_counters,
    create_responses,
    create_people,
    create_examples,
)


def migrate(engine: sql.Engine, steps: Sequence[Step] = STEPS) -> None:
    """Runs the steps that the database lacks, in one transaction: all of them take effect, or none."""
    with engine.connect() as connection:
        done = _last_step(connection)
    if done > len(steps):
        raise StoreError("the store was migrated by a newer Hostler; upgrade this master")
    if done == len(steps):
        return  # the usual start takes no lock and writes nothing
    with engine.begin() as connection:
        lock(connection)
        _applied.create(connection, checkfirst=True)
        done = _last_step(connection)  # again, as another master may have held the lock first
        for number, step in enumerate(steps[done:], done + 1):
            step(connection)
            connection.execute(_applied.insert().values(step=number, name=step.__name__))


def carry_over_ledger(connection: sql.Connection) -> str | None:
    """Copies into an empty ledger the one that a master from before migrations left in the default schema.

    Those masters ignored a `search_path` in their URL. Returns the schema that it was copied from.
    """
    inspector = sql.inspect(connection)
    for schema in (connection.execute(sql.select(sql.func.current_user())).scalar_one(), "public"):
        if inspector.has_table("hostler_ledger", schema) and not inspector.has_table(_applied.name, schema):
            source = f"{connection.dialect.identifier_preparer.quote(schema)}.hostler_ledger"
            if connection.execute(sql.select(sql.func.has_table_privilege(source, "select"))).scalar():
                copied = connection.exec_driver_sql(
                    "UPDATE hostler_ledger AS ours SET (format, revision, document) = "
                    f"(SELECT format, revision, document FROM {source}) WHERE ours.revision = 0"
                )
                return schema if copied.rowcount else None
    return None


def _last_step(connection: sql.Connection) -> int:
    if not sql.inspect(connection).has_table(_applied.name):
        return 0
    return connection.execute(sql.select(sql.func.max(_applied.c.step))).scalar() or 0


def lock(connection: sql.Connection) -> None:
    """Keeps other masters out until the transaction ends."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(f"SET LOCAL statement_timeout = '{MIGRATION_SECONDS}s'")
        connection.execute(sql.select(sql.func.pg_advisory_xact_lock(_ADVISORY_LOCK)))
        return
    usual_wait = connection.exec_driver_sql("PRAGMA busy_timeout").scalar_one()
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {MIGRATION_SECONDS * 1000}")
    # By hand, because Python's driver would begin no transaction before a CREATE TABLE.
    connection.exec_driver_sql("BEGIN IMMEDIATE")
    connection.exec_driver_sql(f"PRAGMA busy_timeout = {usual_wait}")
