import pytest

from tabtransformer.cluster import joblog
from tabtransformer.cluster.jobs import jobs_address
from tabtransformer.errors import UserError


def test_the_address_given_wins_and_a_heads_own_port_is_not_one(monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "head:6379")
    with pytest.raises(UserError, match="Give --address"):
        jobs_address(None)
    monkeypatch.setenv("RAY_ADDRESS", "https://head/")
    assert [jobs_address(None), jobs_address("other:8265")] == ["https://head", "http://other:8265"]


@pytest.mark.parametrize("address", ["ray://head:10001", "head:port", "http://", "me:hunter2@head"])
def test_other_addresses_are_refused(address):
    with pytest.raises(UserError) as refusal:
        jobs_address(address)
    assert "hunter2" not in str(refusal.value)


def test_a_log_read_at_any_moment_only_grows(capsys):
    print("one\n\nError: a user's text\nResults:")
    joblog.start_results()
    print("table")
    joblog.print_answer(answer := joblog.Answer(warnings=["x\ny"]))
    with pytest.raises(UserError), joblog.recording_errors():
        raise UserError("why\nand how")
    text = capsys.readouterr().out
    whole = joblog.JobLog.parse(text)
    assert whole.progress == ["one", "", "Error: a user's text", "Results:"]
    assert (whole.error, whole.results, whole.answer) == ("why\nand how", ["table"], answer)
    assert joblog.JobLog.parse("Error: a user's text\n").error is None
    for end in range(len(text)):
        so_far = joblog.JobLog.parse(text[:end]).progress
        assert so_far == whole.progress[: len(so_far)]
