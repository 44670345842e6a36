import json
import re

import pytest

from mcp_tool_router import Case, ToolRouter, evaluate, load_cases, load_tools
from mcp_tool_router.cli import main
from tests.ranking.conftest import EXAMPLES

EVAL = [
    "eval",
    "--tools",
    str(EXAMPLES / "tools.json"),
    "--cases",
    str(EXAMPLES / "cases.csv"),
    "--max-tools",
    "3",
]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("plain.csv", 'question,expected\n"a, b",x|y\n'),
        ("semicolons.csv", "\ufeffQuestion ; EXPECTED\r\n\r\na, b ; x | y\r\n;\r\n"),
        ("tabs.tsv", "note\texpected\tquestion\n\tx|y\ta, b"),
        ("title.csv", 'Our cases,,\n,,\n"question","expected",\n"a, b",x|y,\n'),
        ("lines.JSONL", '\ufeff\n{"Question": "a, b", "expected": ["x", "y"]}\r\n\n'),
        ("joined.jsonl", '{"question": "a, b", "expected": "x|y"}'),
    ],
)
def test_case_files_load_as_people_save_them(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert load_cases(tmp_path / name) == [Case("a, b", ("x", "y"))]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("question,answer\na,b", "has no header"),
        ("question,expected\n", "has no cases"),
        ("question,expected\na,\n", "line 2: 'expected' is missing"),
        ("question,expected\n\na, b,x\n", "line 3: has more cells"),
        ('question,expected\n"a,x\nb,y\n', "line 2: a quotation mark is never closed"),
    ],
)
def test_an_ambiguous_case_file_names_the_cause(tmp_path, text, message):
    (tmp_path / "cases.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        load_cases(tmp_path / "cases.csv")


def test_tools_load_from_an_array_or_a_listing(tmp_path, catalog):
    (tmp_path / "tools.json").write_text(json.dumps({"tools": catalog}), "utf-8-sig")
    assert load_tools(tmp_path / "tools.json") == catalog


def test_the_report_separates_earned_recall_from_failing_open(catalog):
    cases = [Case("tax", ("get_metric",)), Case("zebra", ("ping",)), Case("tax", ("get_metric", "ping"))]
    report = evaluate(ToolRouter(catalog, max_tools=2), cases)
    assert (report.hits, report.no_match, report.fail_open_hits, report.misses) == (
        2,
        1,
        1,
        [(cases[2], ("ping",))],
    )
    assert (report.recall, report.recall_at_k, report.mean_selected) == pytest.approx((2 / 3, 0.5, 10 / 3))
    assert report.ndcg == pytest.approx((1 + 0.6131) / 3, abs=1e-4) and 0.5 < report.payload_reduction < 2 / 3
    assert "33.3% without them" in report.format() and "1 more misses" in report.format(0)


def test_min_recall_is_a_gate(capsys):
    assert main([*EVAL, "--min-recall", "0.9"]) == 0
    assert main([*EVAL, "--on-no-match", "pinned", "--min-recall", "0.95"]) == 1
    assert capsys.readouterr().err.startswith("FAIL:")


def test_json_output(capsys):
    main([*EVAL, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["cases"], report["total_tools"]) == (17, 8) and report["recall_at_k"] < report["recall"]


def test_an_unknown_expected_tool_names_its_line_and_the_nearest_name(tmp_path, capsys):
    (tmp_path / "cases.csv").write_text("question,expected\nhi,ping\n\ntax,Get_Metrik\n")
    assert main([*EVAL, "--cases", str(tmp_path / "cases.csv")]) == 2
    error = capsys.readouterr().err
    assert error.startswith("error:") and "line 4" in error and "'get_metric'" in error


@pytest.mark.model
def test_meaning_finds_what_keywords_miss_on_the_example(capsys):
    assert main([*EVAL, "--semantic", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["recall"], report["no_match"]) == (1, 0)


def test_a_log_is_replayed_and_shown_before_and_after(capsys):
    logged = [*EVAL, "--on-no-match", "pinned", "--min-recall", "0.9"]
    assert main(logged) == 1 and main([*logged, "--log", str(EXAMPLES / "log.jsonl")]) == 0
    assert re.search(r"before +after\nrecall: +7\d\.\d% +9\d\.\d%\n", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (
            "calls.log",
            '\ufeff{"Query": "Inventroy worth?", "tools": "ping|gone"}\r\n\r\n{"query": "hi", "tools": []}',
        ),
        ("calls.csv", "Calls;\nQUERY;tools\ninventroy worth;ping | gone\nhi;\n"),
    ],
)
def test_a_log_may_be_older_than_the_catalog_and_its_overlap_with_the_cases_is_told(
    tmp_path, capsys, name, text
):
    (tmp_path / name).write_bytes(text.encode())
    assert main([*EVAL, "--log", str(tmp_path / name), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    told = {"queries": 1, "calls": 1, "unknown_tools": ["gone"], "skipped_calls": 1, "cases_in_log": 1}
    assert report["log"] == told and report["before"]["ndcg"] != report["ndcg"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"query": "tax", "tool": "ping"}', "line 1: 'tools' is missing"),
        ('{"query": "tax", "tools": ["Ping"]}', "no tool of this log is in the catalog"),
        ('{"query": "tax", "tools": []}', "has no calls"),
    ],
)
def test_a_log_that_would_teach_nothing_is_an_error(tmp_path, capsys, text, message):
    (log := tmp_path / "log.jsonl").write_text(text)
    assert main([*EVAL, "--log", str(log)]) == 2 and message in capsys.readouterr().err


def test_built_in_tools_pass_through_and_what_is_no_tool_is_named(catalog, tmp_path, capsys):
    built_in = [{"type": "web_search_preview"}, {"type": "mcp", "server_label": "a"}, {"type": "mcp"}]
    (file := tmp_path / "tools.json").write_text(json.dumps([*built_in, *catalog]))
    cases = [Case("tax", ("get_metric", "web_search_preview"))]
    report = evaluate(ToolRouter(load_tools(file), max_tools=1), cases)
    assert (report.total_tools, report.mean_selected, report.recall) == (11, 4, 1)
    file.write_text(json.dumps([*built_in, {"type": "function"}]))
    assert main([*EVAL, "--tools", str(file)]) == 2 and "tools.json, tool 4: " in capsys.readouterr().err
