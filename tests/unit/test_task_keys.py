"""What tells the passes of a task loop apart, and that it changes nothing for a task outside a loop."""

import json

import pytest

from airflow_mpi_provider.exceptions import InvalidJobError
from airflow_mpi_provider.job.stored.tracking import LoopPass, Record, TaskKey
from airflow_mpi_provider.runner.follow import Address

FIELDS = {"dag_id": "dag", "task_id": "loop.train", "run_id": "run", "map_index": -1}
PLAIN = TaskKey(**FIELDS)
REGION, FORK, EXPANSION = (f"00000000-0000-7000-8000-00000000000{digit}" for digit in "123")


def in_pass(iteration, region_id=REGION):
    return TaskKey(**FIELDS, loop_pass=LoopPass(iteration=iteration, region_id=region_id))


def test_a_task_outside_a_loop_is_stored_and_named_as_before():
    assert json.loads(Record(task=PLAIN).model_dump_json())["task"] == PLAIN.model_dump() == FIELDS
    assert PLAIN.instance == PLAIN.label
    assert PLAIN.page_path.endswith("/plugin/mpi-job")


def test_a_pass_that_a_clear_repeats_has_the_variable_of_the_one_that_it_replaces():
    assert len({PLAIN.instance, in_pass(1).instance, in_pass(2).instance}) == 3
    assert in_pass(2, FORK).instance == in_pass(2).instance


def test_a_stored_pass_opens_whole_and_leads_to_its_own_page():
    stored = FIELDS | {"map_index": 4}
    stored["loop_pass"] = {"iteration": 2, "region_id": REGION, "expansion_id": EXPANSION}

    mapped = TaskKey.model_validate(stored)

    assert mapped.model_dump() == stored
    assert mapped.page_path.endswith(f"/mapped/4/plugin/mpi-job?region_id={EXPANSION}&region_index=4")
    assert in_pass(2).page_path.endswith(f"?region_id={REGION}&region_index=2")


def test_an_address_names_one_pass():
    second = Address.of(FIELDS | {"iteration": "2"})
    repeated = second.model_copy(update={"region_id": FORK})
    passes = [in_pass(1), in_pass(2), in_pass(2, FORK)]

    assert [second.names_pass_of(each) for each in passes] == [False, True, True]
    assert [repeated.names_pass_of(each) for each in passes] == [False, False, True]


def test_an_address_needs_a_pass_exactly_if_its_task_is_in_a_loop():
    with pytest.raises(InvalidJobError, match=r"Name a pass with job\.iteration"):
        Address.of(FIELDS).names_pass_of(in_pass(1))
    with pytest.raises(InvalidJobError, match="is not in a loop"):
        Address.of(FIELDS | {"iteration": 1}).names_pass_of(PLAIN)
    with pytest.raises(InvalidJobError, match=r"job\.iteration: .* greater than 0"):
        Address.of(FIELDS | {"iteration": 0})
