import pytest

from fused_mqa import UnsupportedError, explain_sparse


@pytest.fixture
def config_for(on_path):
    """The `config` that takes these keywords down each of this machine's paths; skips what that path lacks."""

    def config(keywords):
        try:
            explain_sparse(**keywords, config=on_path())
        except UnsupportedError as error:
            if on_path().path != "hopper":
                raise
            pytest.skip(str(error))
        return on_path()

    return config
