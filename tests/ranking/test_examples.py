"""Example requests: how they rank, the files that hold them, and the command that writes them."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from fastmcp import Client, FastMCP

from mcp_tool_router import RouterSearchTransform, ToolRouter, load_examples
from mcp_tool_router.cli import main
from mcp_tool_router.example_prompt import Prompter
from tests.ranking.conftest import EXAMPLES, by_words, ranked
from tests.ranking.test_eval import EVAL
from tests.ranking.test_serve import search
from tests.support.fleet import tool
from tests.support.processes import free_port

ASKED = {"get_sales_data": ["how is business?", "what was our turnover"]}
FILLERS = [tool(f"filler{number}", f"nothing{number}") for number in range(40)]


@pytest.mark.parametrize("options", [{}, {"embed": by_words()}, {"embed": by_words(), "fusion": "rrf"}])
def test_a_tool_is_found_by_its_examples_and_the_others_as_before(catalog, options):
    router = ToolRouter(catalog + FILLERS, examples=ASKED, **options)
    assert ranked(router, "turnover")[0] == ranked(router, "sales")[0] == "get_sales_data"
    assert ranked(router, "track my shipment")[0] == "track_shipment"
    assert router.select("turnover")[0] is catalog[0] and "turnover" not in json.dumps(catalog)


@pytest.mark.parametrize("none", [{}, {"ping": []}, {"ping": [" "]}])
def test_no_examples_change_no_score(catalog, none):
    for options in ({}, {"embed": by_words()}):
        plain = ToolRouter(catalog, **options).rank("stock and sales")
        assert ToolRouter(catalog, examples=none, **options).rank("stock and sales") == plain


def test_they_work_together_with_learning_typos_and_history(catalog):
    router = ToolRouter(catalog, examples=ASKED)
    router.learn("where is the lorry", ["track_shipment"])
    assert sorted(ranked(router, "lorry turnovre")) == ["get_sales_data", "track_shipment"]
    assert ranked(router, "and last month?", ["business"])[0] == "get_sales_data"


def test_a_tool_without_examples_is_not_buried_by_those_that_only_mention_its_word():
    tools = [tool("lookup", "Finds an invoice."), *(tool(f"other{number}") for number in range(8))]
    examples = {each["name"]: ["and the invoice too", "hello there world"] for each in tools[1:]}
    assert ranked(ToolRouter(tools, examples=examples), "invoice")[0] == "lookup"


@pytest.mark.parametrize("options", [{}, {"embed": by_words()}])
def test_examples_that_describe_another_tool_count_for_little(options):
    tools = [tool("track_shipment", "Locates a parcel."), tool("brew_coffee"), *FILLERS]
    wrong = ["track shipment parcel urgently", "locates shipment parcel"]
    router = ToolRouter(tools, examples={"brew_coffee": wrong}, **options)
    scores = dict(router.rank("track shipment parcel"))
    assert 0 < scores["brew_coffee"] < scores["track_shipment"] / 2
    assert ranked(router, "coffee")[0] == "brew_coffee"


def many_tools(**examples):
    """A router of 200 tools, each of which has an example that fits it, unless it is given others."""
    tools = [tool("ledger", "sales"), tool("zork"), *(tool(f"item{n}") for n in range(198))]
    fitting = {each["name"]: [each["name"]] for each in tools}
    return ToolRouter(tools, embed=by_words(), examples=fitting | examples, min_similarity=-1)


def test_a_question_that_only_means_what_an_example_does_finds_its_tool():
    assert sorted(ranked(many_tools(zork=["zork sales", "zork figures"]), "turnover")[:2]) == [
        "ledger",
        "zork",
    ]


def test_a_tool_without_examples_is_found_as_the_tools_like_it_are():
    asked = {"apple": "orchard", "bean": "coffee"}
    tools = [tool(f"{kind}{number}", kind) for kind in asked for number in range(10)]
    examples = {
        f"{kind}{number}": [f"{kind} {word}"] for kind, word in asked.items() for number in range(1, 10)
    }
    router = ToolRouter(tools + FILLERS, embed=by_words(), examples=examples)
    for kind, word in asked.items():
        assert set(ranked(router, word)[:10]) == {f"{kind}{number}" for number in range(10)}


def test_a_word_that_the_catalog_has_lifts_the_tool_that_it_means():
    def score(word):
        return dict(many_tools(item7=[f"item7 item7 item7 {word}"]).rank("turnover and more"))["ledger"]

    assert score("turnover") > 1.1 * score("zebra")


def test_a_writer_of_examples_that_are_about_nothing_moves_the_tools_less():
    def lead(others):
        examples = {f"item{n}": [f"item{n}", *others(n)] for n in range(198)}
        scores = dict(many_tools(zork=["zork sales", "zork figures"], **examples).rank("turnover"))
        return scores["zork"] / scores["ledger"]

    assert lead(lambda n: [f"stray{n}"]) < 0.7 * lead(lambda n: [])


@pytest.mark.parametrize(
    ("examples", "cause"),
    [
        ({"Ping": ["a"]}, "unknown tools.*'Ping'"),
        ([("ping", ["a"])], "mapping"),
        ({"ping": [1]}, "'ping' must be a list of texts"),
        ({"ping": None}, "list of texts"),
        ({"ping": ["x" * 1001]}, "1,000 characters"),
        ({"ping": list(map(str, range(101)))}, "over 100"),
    ],
)
def test_bad_examples_are_refused_with_the_cause(catalog, examples, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        ToolRouter(catalog, examples=examples)


def test_one_text_is_one_example_and_not_its_letters(catalog):
    assert ranked(ToolRouter(catalog, examples={"ping": "are you awake"}), "awake") == ["ping"]


@pytest.mark.parametrize(
    "text",
    [
        '{"tool": "x", "questions": ["a, b", "c"]}',
        '\ufeff\r\n{"Tool": " x", "Question": "a, b"}\r\n\r\n{"tool": "x", "questions": ["c", "c", ""]}\r\n',
        '{\n "tool": "x",\n "questions": ["a, b", "c"]\n}',
        '[{"tool": "x", "questions": ["a, b", "c"]}]',
        '{"x": ["a, b", "c"]}',
        'tool,question\nx,"a, b"\nx,c\n',
        "Our examples\n\nEXAMPLE;Tool\r\na, b;x\r\n;\r\nc;x",
    ],
)
def test_a_file_is_read_however_it_was_saved(tmp_path, text):
    (file := tmp_path / "examples").write_bytes(text.encode())
    assert load_examples(file) == {"x": ("a, b", "c")}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "has no examples"),
        ('{"tool": "x"}', "line 1: lacks"),
        ('{"tool": "x", "questions": ["a"]}\n{"tool": "y", "questions": [[]]}', "line 2: the questions must"),
        ('{"tool": "x", "questions": ["a"]}\n{"tool', "line 2: not valid JSON"),
        ('{"x": ["a"], "x": ["b"]}', "'x' is there twice"),
        ('# Ours\n{"tool": "x", "questions": ["a"]}', "not valid JSON .*line 1"),
        ("3", "lacks"),
    ],
)
def test_a_bad_file_names_the_place(tmp_path, text, cause):
    (file := tmp_path / "examples.jsonl").write_text(text)
    with pytest.raises(ValueError, match=f"examples.jsonl.*{cause}"):
        load_examples(file)


def test_eval_uses_a_file_and_says_which_of_its_tools_it_skipped(tmp_path, capsys):
    def recall(*arguments):
        assert main([*EVAL, "--json", *arguments]) == 0
        output = capsys.readouterr()
        return json.loads(output.out)["recall_at_k"], output.err

    (file := tmp_path / "e.jsonl").write_text('{"tool": "gone", "questions": ["a b"]}\n')
    assert main([*EVAL, "--examples", str(file)]) == 2 and "none of its tools" in capsys.readouterr().err
    file.write_text(file.read_text() + (EXAMPLES / "examples.jsonl").read_text())
    (after, warning), (before, _) = recall("--examples", str(file)), recall()
    assert after > before and "1 tools that the catalog lacks: 'gone'" in warning


async def test_the_transform_uses_them_and_embeds_ahead_of_the_first_search(catalog):
    embedded, embed = threading.Event(), by_words()

    def noting(texts, *, query):
        embedded.set()
        return embed(texts, query=query)

    server = FastMCP("shop")
    for entry in catalog:
        server.tool(lambda: "ran", name=entry["name"], description=entry["description"])
    server.add_transform(RouterSearchTransform(examples=ASKED | {"later": ["a zebra"]}, embed=noting))
    async with Client(server) as client:
        await client.list_tools()
        assert embedded.wait(20) and (await search(client, "turnover"))[0] == "get_sales_data"
        server.tool(lambda: "ran", name="later")
        assert (await search(client, "zebra"))[0] == "later"


def completion(content, finish="stop"):
    return json.dumps({"choices": [{"message": {"content": content}, "finish_reason": finish}]}).encode()


@pytest.mark.parametrize(
    ("content", "finish"),
    [
        ("pay the bill\nsay 'hi'", "stop"),
        ("Here they are:\n\n1. \"pay the bill\"\n2) **say 'hi'**\n- pay the bill\nok", "stop"),
        ("<think>so\nlet me see</think>pay the\x1bbill\r\nsay 'hi'", "stop"),
        ('```json\n["pay the bill",\n "say \'hi\'", 3]\n```', "stop"),
        (
            f"Name: a copy\nHelp, my orchid is wilting\n{'long ' * 50}\npay the bill\nsay 'hi'\nand then",
            "length",
        ),
    ],
)
def test_a_models_answer_is_read_in_the_shapes_that_models_give(content, finish):
    (prompter := Prompter("M")).read(completion("an earlier answer"))
    assert prompter.read(completion(content, finish)) == (["pay the bill", "say 'hi'"], False)


@pytest.mark.parametrize("content", [None, "<think>Let me see", "<think>so</think>pay the bill\nand"])
def test_an_answer_that_thinking_has_cut_short_is_known_as_such(content):
    (prompter := Prompter("M")).read(completion("an earlier answer"))
    assert prompter.read(completion(content, "length")).needs_room and prompter.thinks


def test_a_thought_that_the_template_opened_is_never_taken_for_examples():
    prompter, thought = Prompter("M"), "We need five messages.\nThe tool pays bills.\nSo let us"
    assert prompter.read(completion(thought, "length")) == ([], True)
    assert prompter.read(completion(f"{thought} go.</think>pay the bill")) == (["pay the bill"], False)
    assert prompter.read(completion(thought, "length")) == ([], True)


class Model(ThreadingHTTPServer):
    """It takes only `max_completion_tokens`, as OpenAI's reasoning models do, and only one key."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Chat)
        self.asked, self.refused = [], ""


class Chat(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        name = body["messages"][-1]["content"].split()[1]
        if self.headers["Authorization"] != "Bearer right" or name == self.server.refused:
            status, reply = 401, {"message": f"wrong key: {self.headers['Authorization']}"}
        elif "max_tokens" in body:
            status, reply = 400, {"param": "max_tokens", "code": "unsupported_parameter"}
        else:
            self.server.asked.append(name)
            status, reply = 200, completion("" if name == "mute" else f"use the {name}")
            if name == "ponder" and body["max_completion_tokens"] < 1000:
                reply = completion("We need five messages.\nSo let us", "length")
        self.send_response(status if self.path == "/v1/chat/completions" else 404)
        self.end_headers()
        self.wfile.write(reply if status == 200 else json.dumps({"error": reply}).encode())

    def log_message(self, *_):
        pass


@pytest.fixture
def model(monkeypatch):
    monkeypatch.setenv("MCP_TOOL_ROUTER_API_KEY", "right")
    with Model() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def write(folder, tools, port, *arguments):
    (folder / "tools.json").write_text(json.dumps(tools))
    files = ["--tools", str(folder / "tools.json"), "--out", str(folder / "out.jsonl")]
    return main(["examples", *files, "--url", f"http://127.0.0.1:{port}", "--model", "M", *arguments])


def test_the_command_writes_only_for_new_and_changed_tools_and_keeps_edits(tmp_path, model):
    file, names = tmp_path / "out.jsonl", ["apple", "bean", "cherry", "date"]
    assert write(tmp_path, list(map(tool, names)), model.server_port) == 0 and sorted(model.asked) == names
    file.write_text(file.read_text().replace("use the bean", "my own words"))
    model.asked.clear()
    changed = [tool("apple"), tool("bean", "new"), tool("cherry", "new"), tool("mute")]
    assert write(tmp_path, changed, model.server_port) == 1 and sorted(model.asked) == ["cherry", "mute"]
    assert load_examples(file) == {name: (f"use the {name}",) for name in names} | {"bean": ("my own words",)}


def test_the_command_gives_a_model_room_to_think(tmp_path, model):
    assert write(tmp_path, [tool("ponder")], model.server_port) == 0
    assert load_examples(tmp_path / "out.jsonl") == {"ponder": ("use the ponder",)}


def test_a_refusal_ends_the_run_keeps_what_was_written_and_shows_no_key(tmp_path, model, capsys):
    model.refused = "bean"
    assert write(tmp_path, [tool("apple"), tool("bean")], model.server_port, "--jobs", "1") == 2
    error = capsys.readouterr().err
    assert "401" in error and "MCP_TOOL_ROUTER_API_KEY" in error and "right" not in error
    assert write(tmp_path, [tool("bean")], free_port()) == 2 and "check --url" in capsys.readouterr().err
    assert list(load_examples(tmp_path / "out.jsonl")) == ["apple"]
