import pytest

from hostler_common.errors import StoreError
from hostler_master.store.postgres_url import connection_parameters, time_limits


def read(url, **environment):
    return connection_parameters(url, environment, 3)


@pytest.mark.parametrize(
    ("url", "expected"),
    [
        ("postgresql://u:p@a:1,b:2/d", {"host": "a,b", "port": "1,2", "password": "p", "dbname": "d"}),
        ("postgres://[::1]:5,[::2]/d", {"host": "::1,::2", "port": "5,"}),
        ("postgresql:///d?host=a,b&port=1,2", {"host": "a,b", "port": "1,2"}),
        ("postgresql://%2Frun%2Fpg/d", {"host": "/run/pg"}),
        ("postgresql://h/d?connect_timeout=20&password=a+b", {"connect_timeout": "20", "password": "a+b"}),
        ("postgresql+psycopg://u:p%40w@h/d", {"password": "p@w", "connect_timeout": "3"}),
    ],
)
def test_a_url_is_read_as_libpq_reads_it(url, expected):
    assert expected.items() <= read(url).items()


def test_only_the_users_options_are_sent_and_they_win_over_our_limits():
    assert "options" not in read("postgresql://h/d")
    assert "statement_timeout = '3s'" in time_limits(read("postgresql://h/d"), 3)
    for parameters in (
        read("postgresql://h/d?options=-c%20statement_timeout%3D0", PGOPTIONS="-c a=b"),
        read("postgresql://h/d", PGOPTIONS="-c statement_timeout=0"),
    ):
        assert parameters["options"] == "-c statement_timeout=0"
        assert time_limits(parameters, 3) == "SET LOCAL idle_in_transaction_session_timeout = '10s'"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("u:hunter@two@h/d", "%40"),
        ("u:12/hunter%z@h/d", "%25"),
        ("u:12/hunter@h/d", "%2F"),
        ("/d?host=a&host=b", "host,host"),
        ("h/d?options=-c+search_path%3Dours", "%20"),
        ("u:hunter@h:port/d", "must look like"),
        ("u:hunter@h/d?ssl_mode=x", "ssl_mode"),
    ],
)
def test_a_bad_url_is_refused_without_its_password(url, cause):
    with pytest.raises(StoreError, match=cause) as refusal:
        read(f"postgresql://{url}")
    assert "hunter" not in str(refusal.value) and "two" not in str(refusal.value)
