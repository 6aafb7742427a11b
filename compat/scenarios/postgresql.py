"""A project that starts databases of its own, and uses one that runs on the host."""

from contextlib import AbstractContextManager
from pathlib import Path

from compat.credentials import SECRET
from compat.lab import Lab
from compat.scenario import Known, Scenario, Step

INITDB = "usr/lib/postgresql/*/bin/initdb"
HOST = "localhost:5432"
# Parallel workers share memory through /dev/shm.
SCHEMA = """
    create table numbers as select generate_series(1, 50000) as n;
    set parallel_setup_cost = 0;
    set parallel_tuple_cost = 0;
    set min_parallel_table_scan_size = 0;
    select sum(n) from numbers;
"""
SUM = "1250025000"
OWN = "export PGDATA=data PGHOST=/tmp PGPORT=5544 PGDATABASE=postgres"
START = "pg_ctl start --silent --log log -o '-k /tmp'"


def prepare(lab: Lab, project: Path) -> None:
    home = lab.home
    home.prepend_path(max(Path("/").glob(INITDB)).parent)
    home.write(project / "schema.sql", SCHEMA)
    home.sh(
        f"""
        initdb --no-sync --auth=trust database
        sed -i '1i host all guarded all scram-sha-256' database/pg_hba.conf
        postgres --single -D database postgres <<< "create role guarded login password '{SECRET}'"
        """,
        lab.remote,
    )


def serve(lab: Lab) -> AbstractContextManager[None]:
    return lab.serving("postgres -D database -k /tmp", "127.0.0.1", 5432)


STEPS = (
    Step(
        "`initdb`, start, and a parallel query",
        f"{OWN}; initdb --no-sync >&2; {START}; psql -qAt -f schema.sql; pg_ctl stop --silent",
        SUM,
    ),
    Step(
        "start it again later, and `pg_dump` over TCP",
        f"{OWN}; {START}; pg_dump -h localhost | grep -c '^[0-9]'; pg_ctl stop --silent",
        "50000",
    ),
    Step(
        "`pg_virtualenv`",
        f"PGPORT=5545 pg_virtualenv psql -qAt -f schema.sql | grep {SUM}",
        SUM,
        known=Known(
            "the host's `/var` stays outside",
            "could not create log directory",
            ["--readable-root", "/var/log/postgresql"],
        ),
    ),
    Step("query the host's server", "psql -h localhost -qAt -f schema.sql postgres", SUM, [HOST]),
    Step(
        "log in with `~/.pgpass`",
        "psql -h localhost -U guarded -wAt -c 'select user' postgres",
        "guarded",
        [HOST],
        known=Known("passwords stay outside", "no password supplied"),
    ),
    Step(
        "carry on outside",
        f"{OWN}; {START}; psql -At -c 'select sum(n) from numbers'; pg_ctl stop --silent",
        SUM,
        on_host=True,
    ),
)
SCENARIO = Scenario("postgresql", prepare, STEPS, {f"/{INITDB}": "postgresql"}, service=serve)
