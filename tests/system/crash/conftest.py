from tests.support.restores import outside, stored  # noqa: F401
