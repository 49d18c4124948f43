from hypothesis import given
from hypothesis import strategies as st

from hpdaemon.policy.restart import RestartRules, after_fault
from hpdaemon.protocol.cluster import Certainty, Fault, JobRecord

CRASH = Fault("crash", (0,), "", 1, Certainty.ORIGINAL)


@given(budget=st.integers(0, 50), stepped=st.lists(st.booleans(), min_size=51, max_size=51))
def test_the_budget_is_spent_exactly_and_only_generations_without_a_step_wait(budget, stepped):
    record, rules = JobRecord(), RestartRules(budget)
    for count, made_a_step in enumerate(stepped):
        decision = after_fault(rules, record, CRASH, stepped=made_a_step, healthy_s=1e6)
        if decision.delay_s is None:
            break
        assert (decision.delay_s == 0) == made_a_step
        assert decision.delay_s <= rules.backoff_max_s
        assert decision.record.restarts_used == count + 1
        record = decision.record
    assert (decision.delay_s, record.restarts_used) == (None, budget)


def test_a_healthy_stretch_refills_the_budget():
    rules, spent = RestartRules(2, refill_s=600), JobRecord(restarts_used=2)
    assert after_fault(rules, spent, CRASH, stepped=True, healthy_s=599).delay_s is None
    assert after_fault(rules, spent, CRASH, stepped=True, healthy_s=600).record.restarts_used == 1


def test_a_lost_node_costs_no_restart():
    lost = Fault("node_lost", (0,), "", 1, Certainty.ORIGINAL)
    decision = after_fault(RestartRules(0), JobRecord(), lost, stepped=True, healthy_s=1)
    assert (decision.delay_s, decision.record.restarts_used) == (0, 0)


def test_a_victims_exit_code_does_not_rule_out_a_retry():
    secondary = Fault("crash", (), "", 1, Certainty.SECONDARY)
    rules = RestartRules(1, no_retry_codes=frozenset({1}))
    assert after_fault(rules, JobRecord(), secondary, stepped=True, healthy_s=1).delay_s == 0
    assert after_fault(rules, JobRecord(), CRASH, stepped=True, healthy_s=1).delay_s is None
