from posttrain.parallel import Team


def team_of(size):
    team = Team()
    team.size = size
    return team


def test_equal_costs_go_round_and_unequal_ones_even_out():
    assert team_of(3).deal([1] * 5) == [0, 1, 2, 0, 1]
    assert team_of(2).deal([2, 9, 3, 4]) == [1, 0, 1, 1]
    assert team_of(2).deal([2, 3], loads=[10, 0]) == [1, 1]
