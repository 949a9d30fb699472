import pytest
import recipe_support


@pytest.fixture(scope="module", autouse=True)
def _quick_and_contained(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        recipe_support.shrink(patch)
        yield


@pytest.fixture
def as_shipped(monkeypatch):
    """The full ACGAN, and plots that matplotlib draws."""
    for (module, name), value in recipe_support.SHIPPED.items():
        monkeypatch.setattr(module, name, value)
