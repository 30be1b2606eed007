import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rows.random_programs import cases, check


@pytest.mark.usefixtures("x64")
@settings(max_examples=8)
@given(data=st.data())
@pytest.mark.sweep
def test_a_random_program_equals_the_plain_one(backend, data):
    assert check(data.draw(cases(backend))) < 1
