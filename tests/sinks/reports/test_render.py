import csv
import io
import json

import duckdb

from gputrail.schemas.models.reports import Format
from gputrail.sinks.reports.columns import display_name
from gputrail.sinks.reports.render import format_bytes, format_duration, render


def rendered(query, form):
    out = io.StringIO(newline="")
    render(duckdb.sql(query), form, out)
    return out.getvalue()


def test_json_is_one_array_with_exact_numbers():
    text = rendered(
        """select 1798178517462788329 as ns, 2::hugeint << 100 as huge, 1.10 as exact,
            'nan'::double as x, '{"a":1}'::json as nested, [1.5, 'inf'::double] as list,
            date '2026-01-02' as day, true as x, null as none""",
        Format.JSON,
    )
    assert json.loads(text, parse_constant=int) == [
        {
            "ns": 1798178517462788329,
            "huge": 2**101,
            "exact": 1.1,
            "x": None,
            "nested": {"a": 1},
            "list": [1.5, None],
            "day": "2026-01-02",
            "x_": True,
            "none": None,
        }
    ]
    assert rendered("select 1 where false", Format.JSON) == "[]\n"
    assert json.loads(rendered("from range(3000)", Format.JSON)) == [
        {"range": n} for n in range(3000)
    ]


def test_csv_quotes_text_and_keeps_it_from_being_a_formula():
    text = rendered(
        """select 'a,"b"' || chr(10) || chr(13) as name, '=1+1' as f, -5 as n, null as none""",
        Format.CSV,
    )
    assert list(csv.reader(io.StringIO(text, newline=""))) == [
        ["name", "f", "n", "none"],
        ['a,"b"\n\r', "'=1+1", "-5", ""],
    ]


def test_a_table_aligns_wide_characters_and_shows_control_codes():
    text = rendered(
        "from (values ('漢字', 5), (chr(27) || '[2J', 1000), (null, null)) t(name, n)", Format.TABLE
    )
    assert text.splitlines() == [
        "name        n",
        "-------  ----",
        "漢字        5",
        "\\x1b[2J  1000",
        "NULL     NULL",
    ]


def test_a_long_table_says_that_it_is_cut(caplog):
    assert len(rendered("from range(5000)", Format.TABLE).splitlines()) == 1002
    assert "only 1000 rows" in caplog.text


def test_units():
    assert [format_duration(ns) for ns in (0, 999, 999_600, 1_234_000_000, 7 * 10**12)] == [
        "0 ns",
        "999 ns",
        "1 ms",
        "1.23 s",
        "7,000 s",
    ]
    assert [format_bytes(count) for count in (0, 1536, 3 << 30)] == ["0 B", "1.5 KiB", "3 GiB"]


def test_only_a_kernel_loses_its_namespaces_and_it_keeps_its_template_arguments():
    name = "void at::(anonymous namespace)::fill<c10::Half>(int)"
    assert display_name("kernel", name) == "fill<Half>(int)"
    assert display_name("range", name) == name
