from posttrain.distributed import ProcessGroup


def team_of(size):
    group = ProcessGroup()
    group.size = size
    return group


def test_equal_costs_go_round_and_unequal_ones_even_out():
    assert team_of(3).partition([1] * 5) == [0, 1, 2, 0, 1]
    assert team_of(2).partition([2, 9, 3, 4]) == [1, 0, 1, 1]
    assert team_of(2).partition([2, 3], loads=[10, 0]) == [1, 1]
