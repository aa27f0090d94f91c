import pytest


def pytest_addoption(parser):
    parser.addoption("--update-goldens", action="store_true", help="rewrite the files under tests/golden")


@pytest.fixture
def golden(request):
    """Compares text with a file. Review a change with `pytest --update-goldens` and then `git diff`."""

    def check(path, text):
        if request.config.getoption("--update-goldens"):
            path.write_text(text)
        assert path.exists(), f"{path.name} is missing; make it with pytest --update-goldens"
        assert text == path.read_text(), f"{path.name} differs; if that is meant, run pytest --update-goldens"

    return check
