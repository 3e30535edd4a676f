from factory.bars import Bar, with_progress
from tests.loopback import until


def test_a_quick_step_prints_nothing(capsys):
    assert list(with_progress("Counting", range(3))) == [0, 1, 2]
    assert capsys.readouterr() == ("", "")


def test_a_step_that_lasts_is_shown_before_its_first_item_is_done(capsys):
    with Bar("Solving", total=4, delay=0.1, mininterval=0):
        assert "Solving:   0%" in until(lambda: capsys.readouterr().err)


def test_an_inner_bar_takes_the_line_only_once_it_has_lasted(capsys):
    def next_line():
        return until(lambda: capsys.readouterr().err.strip()).split("\r")[-1]

    with Bar("Outer", delay=0):
        capsys.readouterr()
        with Bar("Brief", delay=60):
            assert next_line().startswith("Outer")
        with Bar("Inner", delay=0):
            assert [next_line()[:5], next_line()[:5]] == ["Inner", "Inner"]
        assert next_line().startswith("Outer")
