from factory.bars import Bar, with_progress
from tests.loopback import until


def test_a_quick_step_prints_nothing(capsys):
    assert list(with_progress("Counting", range(3))) == [0, 1, 2]
    assert capsys.readouterr() == ("", "")


def test_a_step_that_lasts_is_shown_before_its_first_item_is_done(capsys):
    with Bar("Solving", total=4, delay=0.1, mininterval=0):
        assert "Solving:   0%" in until(lambda: capsys.readouterr().err)
