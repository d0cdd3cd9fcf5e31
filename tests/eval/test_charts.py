import pytest

from mempi_eval.report.charts import charts


@pytest.mark.draws
@pytest.mark.filterwarnings("error:constrained_layout")
def test_many_memories_on_one_spot_leave_room_for_the_axes():
    rows = [{"memory": f"long_memory_name_{number}", "success": 0.5, "hint_tokens": 3} for number in range(24)]
    (figure,) = charts(rows, {}, []).values()
    assert all(row["memory"] in figure for row in rows)
