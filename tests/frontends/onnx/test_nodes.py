"""Every node case of the standard, as generated code. node_failures.txt lists those that do not pass."""

import pytest
from node_cases import BY_CHANCE, REFUSED, UNMET, load_cases, read_failures, run_case, summary

import graphkiln as gk

# Generating the cases takes seconds, which every other test would pay if they were parameters. So shards are.
SHARDS = 64


def complaint(case, reason):
    try:
        run_case(case)
    except gk.KilnError as error:
        return None if reason.startswith(REFUSED) else f"{type(error).__name__}: {summary(error)}"
    except AssertionError as error:
        return None if reason.startswith(UNMET) else f"wrong result: {summary(error)[:300]}"
    except Exception as error:
        return f"{type(error).__name__}: {summary(error)}"
    return "it passes, so take it off the list" if reason and not reason.endswith(BY_CHANCE) else None


@pytest.mark.parametrize("shard", range(SHARDS))
def test_node_cases(shard):
    listed = read_failures()
    complaints = {case.name: complaint(case, listed.get(case.name, "")) for case in load_cases()[shard::SHARDS]}
    failures = [f"{name}: {text}" for name, text in complaints.items() if text]
    assert not failures, "\n".join(failures)


def test_the_list_names_real_cases_and_gives_reasons():
    listed, names = read_failures(), {case.name for case in load_cases()}
    assert len(names) == 2228
    assert set(listed) <= names
    assert all(reason.startswith((REFUSED, UNMET)) for reason in listed.values())
