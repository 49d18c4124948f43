import asyncio
import contextlib
import threading

import psutil
import pytest

from hpdaemon import health, settings
from hpdaemon.health import readings
from tests.health.driver import Driver
from tests.support import wait_for


class Heard:
    def __init__(self):
        self.values, self.faults = {}, []

    async def until(self, condition):
        await asyncio.to_thread(wait_for, condition, lambda: f"{self.values} {self.faults}")


@contextlib.asynccontextmanager
async def watching(interval="50ms", state_dir="/no/such/folder"):
    heard = Heard()
    given = settings.load({"HPD_HEALTH_INTERVAL": interval, "HPD_STATE_DIR": state_dir})
    task = asyncio.create_task(health.watch(given, heard.values.update, heard.faults.append))
    try:
        yield heard
    finally:
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task


def children():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            found += [child] * ("health.nvidia" in child.cmdline())
    return found


@pytest.fixture
def script(tmp_path, monkeypatch):
    driver = Driver(tmp_path)
    for name, value in driver.environment.items():
        monkeypatch.setenv(name, value)
    return driver.set


async def test_the_host_is_read_and_no_driver_is_no_error_and_leaves_no_process(script):
    script("init", 9)
    async with watching() as heard:
        await heard.until(children)
        await heard.until(lambda: heard.values and not children())
    assert 0 < heard.values["host_memory_available_bytes"] <= heard.values["host_memory_total_bytes"]
    assert heard.values["host_disk_total_bytes"] == psutil.disk_usage("/").total
    assert not heard.faults
    assert not [name for name in heard.values if name.startswith("gpu")]


async def test_each_device_gives_the_readings_that_it_supports(script):
    async with watching() as heard:
        await heard.until(lambda: "gpu1_lost" in heard.values)
    assert {name[5:]: value for name, value in heard.values.items() if name.startswith("gpu1_")} == {
        "temperature_c": 61,
        "power_w": 350.5,
        "memory_used_bytes": 5 * 2**30,
        "memory_total_bytes": 80 * 2**30,
        "utilization": 0.97,
        "clock_reasons": 0x40,
        "throttled": 1,
        "ecc_corrected": 12,
        "ecc_uncorrected": 1,
        "remapped_rows_corrected": 3,
        "remapped_rows_uncorrected": 2,
        "remap_pending": 0,
        "remap_failed": 0,
        "processes": 0,
        "xids": 0,
        "lost": 0,
    }
    assert (heard.values["gpu0_throttled"], "gpu0_ecc_corrected" in heard.values) == (0, False)
    assert not heard.faults
    assert not children()


@pytest.mark.parametrize(
    ("xid", "fatal"), [(79, True), (158, True), (109, False), (94, False), (9999, False)]
)
async def test_an_xid_is_reported_between_readings_with_its_device_and_processes(script, xid, fatal):
    async with watching("1h") as heard:
        await heard.until(lambda: "gpu1_lost" in heard.values)
        script("pid", 4321)
        script("xid", xid)
        await heard.until(lambda: heard.faults)
    (fault,) = heard.faults
    assert (fault.device, fault.uuid, fault.pids, fault.fatal) == (1, "GPU-1", [4321], fatal)
    assert (f"Xid {xid}" in fault.summary, fault.evidence) == (True, {"xid": xid})


async def test_the_drivers_recovery_action_decides_in_place_of_the_table(script):
    script("recovery", 1)
    cases = [(74, 0, False), (145, 3, False), (94, 4, True), (109, 1, True)]
    async with watching("1h") as heard:
        await heard.until(lambda: "gpu1_lost" in heard.values)
        for count, (xid, action, _) in enumerate(cases, 1):
            script("action", action)
            script("xid", xid)
            await heard.until(lambda count=count: len(heard.faults) == count)
    assert [(f.evidence["xid"], f.evidence["recovery_action"], f.fatal) for f in heard.faults] == cases
    assert [fault.evidence["xid"] for fault in heard.faults if fault.can_wait] == [94]


async def test_an_xid_that_the_recovery_action_does_not_cover_is_fatal_at_once(script):
    script("recovery", 1)
    cases = [(119, 0, "reset the GPU"), (46, 5, "reset the GPU"), (79, 4, "reboot"), (140, 2, "reboot")]
    async with watching("1h") as heard:
        await heard.until(lambda: "gpu1_lost" in heard.values)
        for count, (xid, action, _) in enumerate(cases, 1):
            script("action", action)
            script("xid", xid)
            await heard.until(lambda count=count: len(heard.faults) == count)
    for fault, (xid, _, advice) in zip(heard.faults, cases, strict=True):
        assert (fault.evidence["xid"], fault.fatal, fault.can_wait) == (xid, True, False)
        assert advice in fault.summary


async def test_each_announced_change_of_the_recovery_action_is_reported_between_readings(script):
    script("recovery", 1)
    script("pid", 4321)
    cases = [
        ("event", 0x4000, 0, False),
        ("xid", 154, 5, False),
        ("xid", 154, 99, False),
        ("event", 0x8000, 2, True),
        ("event", 0x4000, 6, True),
    ]
    async with watching("1h") as heard:
        await heard.until(lambda: "gpu1_lost" in heard.values)
        for count, (name, number, action, _) in enumerate(cases, 1):
            script("action", action)
            script(name, number)
            await heard.until(lambda count=count: len(heard.faults) == count)
        script("lost", 1)
        script("event", 0x4000)
        await heard.until(lambda: len(heard.faults) > len(cases))
    told = [(fault.evidence.get("recovery_action"), fault.fatal) for fault in heard.faults]
    assert told == [*(case[2:] for case in cases), (None, True)]
    assert all((fault.device, fault.pids) == (1, [4321]) for fault in heard.faults)


async def test_a_recovery_action_that_nothing_announced_is_found_by_a_reading_and_reported_once(script):
    script("recovery", 1)
    script("action", 1)
    async with watching() as heard:
        for _ in range(3):
            heard.values.clear()
            await heard.until(lambda: heard.values.get("gpu1_recovery_action") == 1)
    assert [(fault.device, fault.fatal, fault.evidence) for fault in heard.faults] == [
        (1, True, {"recovery_action": 1})
    ]


async def test_the_processes_on_all_devices_are_listed_and_none_without_a_driver(script):
    script("pid", 4321)
    script("pid_on_0", 1234)
    assert await health.device_processes() == [1234, 4321]
    script("init", 9)
    assert await health.device_processes() == []
    assert not children()


async def test_a_fault_that_repeats_is_reported_once_and_counted_each_time(script):
    script("remap_pending", 1)
    async with watching() as heard:
        for count in (1, 2, 3):
            script("xid", 31)
            await heard.until(lambda count=count: heard.values.get("gpu1_xids") == count)
    assert [fault.evidence for fault in heard.faults] == [{"remap_pending": True}, {"xid": 31}]


async def test_a_device_that_is_lost_is_fatal_and_names_the_processes_that_were_on_it(script):
    script("pid", 4321)
    async with watching() as heard:
        await heard.until(lambda: "gpu1_lost" in heard.values)
        script("lost", 1)
        await heard.until(lambda: heard.values["gpu1_lost"])
    assert [(fault.device, fault.fatal, fault.pids) for fault in heard.faults] == [(1, True, [4321])]


async def test_a_wedged_driver_is_reported_and_holds_up_neither_the_host_readings_nor_the_end(
    script, monkeypatch
):
    monkeypatch.setattr(readings, "SILENCE_S", 0.2)
    script("wedged", 1)
    async with watching() as heard:
        await heard.until(lambda: heard.faults and "gpu0_lost" in heard.values)
        heard.values.clear()
        await heard.until(lambda: heard.values)
    assert [(fault.fatal, "not answered" in fault.summary) for fault in heard.faults] == [(False, True)]
    assert not children()


async def test_a_driver_that_cannot_be_opened_is_reported_once_and_tried_again(script, monkeypatch):
    monkeypatch.setattr(readings, "RETRY_S", 0.05)
    script("init", 18)
    async with watching() as heard:
        await heard.until(lambda: heard.faults)
        script("init", 0)
        await heard.until(lambda: "gpu0_lost" in heard.values)
    assert [(fault.fatal, "version mismatch" in fault.summary) for fault in heard.faults] == [(False, True)]


async def test_a_disk_that_does_not_answer_holds_up_neither_the_devices_nor_the_end(script, monkeypatch):
    answers = threading.Event()
    usage = psutil.disk_usage
    monkeypatch.setattr(psutil, "disk_usage", lambda path: answers.wait() and usage(path))
    try:
        async with watching() as heard:
            await heard.until(lambda: "gpu0_lost" in heard.values)
        assert "host_disk_free_bytes" not in heard.values
    finally:
        answers.set()


async def test_an_error_in_a_reading_is_raised_and_leaves_no_process(script, monkeypatch):
    def garbled():
        wait_for(children)
        raise ValueError("/proc/meminfo is garbled")

    monkeypatch.setattr(psutil, "virtual_memory", garbled)
    with pytest.raises(Exception, match="TaskGroup") as raised:
        async with asyncio.timeout(60):
            await health.watch(settings.load({}), lambda values: None, lambda fault: None)
    assert raised.group_contains(ValueError, match="meminfo is garbled")
    assert not children()
