from posttrain.core.text import text_table


def test_names_lie_left_figures_lie_right_and_an_empty_column_goes():
    rows = [["", "loss", "hours", ""], ["7B", "0.5", "", "far"], ["135M", "0.625", "", ""]]
    assert text_table(rows).splitlines() == ["       loss", "7B      0.5  far", "135M  0.625"]
