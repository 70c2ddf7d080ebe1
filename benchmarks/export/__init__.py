"""Whether other engines run the policy that `posttrain export` gave them."""
