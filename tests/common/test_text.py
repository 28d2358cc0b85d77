from pytest_reeval.common.text import dollars, one_line, percent


def test_a_rate_is_never_rounded_to_all_or_nothing():
    assert [percent(rate) for rate in (0, 0.001, 0.5, 0.999, 1)] == [
        "0%",
        "1%",
        "50%",
        "99%",
        "100%",
    ]


def test_small_amounts_keep_their_digits():
    assert [dollars(usd) for usd in (0, 0.0007, 1234.5)] == ["$0.00", "$0.0007", "$1,234.50"]


def test_a_line_holds_nothing_that_a_terminal_obeys():
    assert one_line("a\r\n\x1b[2J b\udcff" + "c" * 99, 24) == "a \\x1b[2J b\\udcffcccc..."
