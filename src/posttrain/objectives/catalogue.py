"""The published objectives, each a choice of parts."""

from posttrain.objectives.advantages import centred, normalized
from posttrain.objectives.aggregations import mean_of_responses, mean_of_tokens, over_length_limit
from posttrain.objectives.clips import Band, Cap, Ppo
from posttrain.objectives.objective import Objective
from posttrain.objectives.ratios import by_response, by_token, clipped_by_response

OBJECTIVES = {
    "tbpo": Objective(normalized, by_response, Band(), mean_of_responses, clipped_by_response),
    "grpo": Objective(normalized, by_token, Ppo(0.2, 0.2), mean_of_responses),
    "dr-grpo": Objective(centred, by_token, Ppo(0.2, 0.2), over_length_limit),
    "dapo": Objective(normalized, by_token, Ppo(0.2, 0.28), mean_of_tokens),
    "gspo": Objective(normalized, by_response, Ppo(3e-4, 4e-4), mean_of_responses),
    "cispo": Objective(normalized, by_token, Cap(5.0), mean_of_tokens, weights_logprob=True),
}
