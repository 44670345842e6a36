from hostler_cli.views import print_table


def test_a_long_table_is_laid_out_as_a_short_one(capsys):
    rows = [["模型[red]", 1200, ["a", "b"]], ["m\x1b", 7, ""]]
    print_table("MODEL TOKENS NODES", rows)
    short = [line.rstrip() for line in capsys.readouterr().out.splitlines()]
    print_table("MODEL TOKENS NODES", rows * 1000)
    assert capsys.readouterr().out.splitlines() == short + short[1:] * 999
