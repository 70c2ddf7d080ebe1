from tests.forks import forks  # noqa: F401
from tests.jobs import jobs  # noqa: F401
