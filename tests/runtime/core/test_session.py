from concurrent.futures import ThreadPoolExecutor

import pytest
from serving_models import accumulating, fill

import graphkiln as gk


def test_models_in_one_session_see_the_same_variables():
    with gk.Session() as session:
        with gk.Executor(accumulating(2), session=session) as first:
            first.run(fill(3))
        second = gk.Executor(accumulating(10), session=session)
        assert second.run(fill(4))["y0"][0] == 34
        session.variables["total"].fill(0)
        assert session.variables["total"].tolist() == second.variables["total"].tolist() == [34] * 4


def test_sessions_are_isolated():
    executors = [gk.Executor(accumulating(), session=session) for session in (gk.Session(), gk.Session(), None, None)]
    for number, executor in enumerate(executors):
        executor.run(fill(number))
    assert [executor.variables["total"][0] for executor in executors] == [0, 1, 2, 3]


def test_executors_of_one_session_lose_no_update():
    session, model = gk.Session(), accumulating(1, 50_000)

    def work(_):
        with gk.Executor(model, 2, session=session) as executor:
            for _ in range(50):
                executor.run([ones])

    gk.Executor(model, session=session)
    ones = session.variables["total"] + 1
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert (session.variables["total"] == 200).all()


def test_a_variable_of_another_shape_is_refused():
    gk.Executor(accumulating(), session=(session := gk.Session()))
    with pytest.raises(gk.OptionError, match=r"'total' is int64\[4\]"):
        gk.Executor(accumulating(1, 50_000), session=session)


def test_a_closed_session_refuses_every_use():
    with gk.Session() as session:
        executor = gk.Executor(accumulating(), session=session)
    session.close()
    for use in (
        lambda: executor.run(fill(1)),
        lambda: session.variables,
        lambda: gk.Executor(accumulating(), session=session),
    ):
        with pytest.raises(gk.RunError, match="session is closed"):
            use()
