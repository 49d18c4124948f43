from hpdaemon.daemon.watchers.verdicts import Inconclusives


def test_three_rounds_in_a_row_without_a_verdict_raise_one_alert():
    alerts = []
    counter = Inconclusives(lambda event, **fields: alerts.append(fields["summary"]))
    for verdict in ["inconclusive"] * 2 + ["pass"] + ["inconclusive"] * 2:
        for rank in (0, 1):
            counter.count({"rank": rank, "check": "aic", "verdict": verdict, "reason": "too little memory"})
    assert alerts == []
    for _ in range(5):
        counter.count({"rank": 1, "check": "aic", "verdict": "inconclusive", "reason": "too little memory"})
    assert alerts == ["3 aic rounds in a row on rank 1 gave no verdict: too little memory"]


def test_rounds_that_never_found_the_devices_are_not_in_a_row_once_one_has():
    alerts = []
    counter = Inconclusives(lambda event, **fields: alerts.append(fields["summary"]))
    failed = {"device": "unknown", "check": "aic", "verdict": "inconclusive", "reason": "it timed out"}
    for result in (failed, failed, {"device": "cuda:0", "check": "aic", "verdict": "pass"}, failed, failed):
        counter.count(result)
    assert alerts == []
    counter.count(failed)
    assert alerts == ["3 aic rounds in a row on this node gave no verdict: it timed out"]
