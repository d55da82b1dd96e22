import os
import warnings
from contextlib import contextmanager
from unittest import mock

from fused_mqa import FallbackWarning
from fused_mqa.integrations import handover


@contextmanager
def fallbacks():
    """Allows them, and gives the list that their warnings are put in at the end."""
    reasons = []
    with (
        mock.patch.dict(os.environ, FUSED_MQA_FALLBACK="1"),
        mock.patch.object(handover, "_warned", set()),
        warnings.catch_warnings(record=True, action="always") as caught,
    ):
        yield reasons
    reasons += [str(warning.message) for warning in caught if warning.category is FallbackWarning]
