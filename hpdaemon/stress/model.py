"""The `model` check: an audit of a real step, a vote on parameters, and a vote on one shared input."""

import contextlib
import hashlib
import io
import time
from typing import Any

import torch
from torch.nn import Module

from ..runtime import global_rank
from . import devices, discovery, votes
from .discovery import Entry
from .fingerprint import digest, fingerprint
from .peers import SPREAD_PARTNERS, Peers
from .recording import Outcome, Recording, is_sharded, is_whole
from .verdict import CannotJudge, Result, explain
from .votes import Finding, Replayed

PARTS = ("forward", "backward")
#: How often a pass must repeat itself exactly before a difference counts against a rank.
REPEATS = 4
MAX_SHARED_BYTES = 2**30

_UNMATCHED = "not all of them used this model in this step, or it cannot be told from another like it"


class ModelCheck:
    """`arm` before the step of a round, `audit` before its optimizer steps, and `check` after it."""

    def __init__(self) -> None:
        self.armed = False
        #: What the audit took, so that ranks can allow for one that has to repeat it.
        self.audit_s = 0.0
        self._checked: dict[Module, _CheckedModel] = {}
        self._stepped: set[int] = set()

    def arm(self) -> None:
        """Idempotent. Idle models are left alone, so that one which the script has discarded can be freed."""
        self.armed = True
        for model, entry in list(discovery.known().items()):
            if not entry.idle:
                self._checked_model(model, entry)

    def disarm(self) -> None:
        for checked in self._checked.values():
            checked.recording.stop()
        self.armed, self.audit_s, self._checked, self._stepped = False, 0.0, {}, set()

    def audit(self, optimizer: Any) -> None:
        began = time.monotonic()
        self._stepped |= {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
        for checked in self._checked.values():
            if checked.recording.began:
                checked.audit()
        self.audit_s += time.monotonic() - began

    def check(self, device: torch.device, peers: Peers | None, why_alone: str) -> Result:
        checked_models = self._in_use()
        for checked in checked_models:
            checked.audit()
        keys: dict[int, list[str]] = {}
        if peers is not None:
            try:
                keys = peers.gather("model/keys", [checked.entry.key for checked in checked_models])
                # A group costs device memory, and only a shared input needs one.
                may_share = any(checked.may_share for checked in checked_models)
                if any(peers.gather("model/shares", may_share).values()):
                    trees = len({tuple(checked.entry.replicas) for checked in checked_models})
                    with contextlib.suppress(Exception):  # that vote gives the reason, and the others go on
                        peers.connect("model", device, partners=SPREAD_PARTNERS * trees)
            except Exception as error:
                peers, why_alone = None, explain(error)
        findings: dict[str, Finding] = {}
        for number, checked in enumerate(checked_models):
            if discovery.is_on_all(
                checked.entry.key, [keys.get(rank, []) for rank in checked.entry.replicas]
            ):
                judged = checked.judge(peers, why_alone)
            else:
                judged = checked.judge(None, why_alone or _UNMATCHED)
            prefix = f"{type(checked.model).__name__}[{number}]." * (len(checked_models) > 1)
            findings |= {prefix + name: finding for name, finding in judged.items()}
        if peers is not None:
            # Rank 0 holds the store, and may end after this step while other replicas still vote.
            with contextlib.suppress(CannotJudge):
                peers.gather("model/done", None)
        if not checked_models:
            raise CannotJudge(
                "no model is under DistributedDataParallel or was given to hpdaemon.stress.register_model"
            )
        return votes.conclude(findings, global_rank())

    def _checked_model(self, model: Module, entry: Entry) -> "_CheckedModel":
        if model not in self._checked:
            self._checked[model] = _CheckedModel(model, entry)
        self._checked[model].entry = entry  # it is replaced when a registered model is wrapped
        return self._checked[model]

    def _in_use(self) -> list["_CheckedModel"]:
        """Those that this step called or updated, in an order that all ranks share. If none, then all."""
        known = sorted(discovery.known().items(), key=lambda item: item[1].key)
        used = [
            model
            for model, _ in known
            if (model in self._checked and self._checked[model].recording.began)
            or not self._stepped.isdisjoint(map(id, model.parameters()))
        ]
        for model, entry in known:
            entry.idle = bool(used) and model not in used
        return [self._checked_model(model, entry) for model, entry in known if not entry.idle]


class _CheckedModel:
    """One model in one round."""

    def __init__(self, model: Module, entry: Entry) -> None:
        self.model, self.entry = model, entry
        self.recording = Recording(model)
        self._audited = self._outside_changed = False
        #: By part: how the audit came out, or why there is none.
        self._replays: dict[str, Replayed] = {}
        self._unaudited: dict[str, str] = {}

    @property
    def may_share(self) -> bool:
        """After the audit: whether a vote on one shared input is possible."""
        return len(self.entry.replicas) > 1 and "forward" not in self._unaudited

    def audit(self) -> None:
        if self._audited:
            return
        self._audited, recording = True, self.recording
        try:
            with devices.selected(recording.device):
                real = recording.finish()
                # Autocast that stays on through the optimizer's step keeps casts of older weights.
                stale_casts = torch.is_autocast_enabled(recording.device.type)
                self._outside_changed = stale_casts or recording.state.outside_has_changed()
                first = recording.replay(guarded=True, backward=True)
                self._replays = self._compare(real, first)
            if first.no_backward:
                self._unaudited["backward"] = f"its backward pass cannot be replayed: {first.no_backward}"
        except Exception as error:
            self._unaudited = dict.fromkeys(PARTS, f"the model cannot be replayed: {explain(error)}")
        self.entry.writes_parameters |= recording.writes_parameters

    def _compare(self, real: Outcome, first: Outcome) -> dict[str, Replayed]:
        replays: dict[str, Replayed] = dict.fromkeys(first.parts, "matches")
        seen: dict[str, set[str | None]] = {p: set() for p in first.parts if first.parts[p] != real.parts[p]}
        for part in seen.keys() & first.unordered:
            replays[part] = "unordered"
            del seen[part]
        for _ in range(REPEATS):
            if all(len(results) > 1 or real.parts[part] in results for part, results in seen.items()):
                break
            again = self.recording.replay(guarded=False, backward="backward" in seen)
            for part, results in seen.items():
                results.add(again.parts.get(part))
        for part, results in seen.items():
            if results != {real.parts[part]}:
                replays[part] = "varies" if len(results) > 1 or None in results else "differs"
        return replays

    def judge(self, peers: Peers | None, why_alone: str) -> dict[str, Finding]:
        alone = Finding("skipped", "there is no replica to compare with")
        if len(self.entry.replicas) > 1:
            try:
                if peers is None:
                    raise CannotJudge(why_alone)
                with devices.selected(self.recording.device):
                    return self._judge_together(peers, self.entry.replicas)
            except Exception as error:
                alone = Finding("disputed", f"the replicas could not be compared: {explain(error)}")
        return {"parameters": alone, "same_input": alone} | self._judge_audit({global_rank(): self._replays})

    def _judge_together(self, peers: Peers, replicas: list[int]) -> dict[str, Finding]:
        fingerprints, trouble = self._fingerprint_parameters()
        vote = {
            "parameters": digest(fingerprints.items()),
            "trouble": trouble,
            "hardware": self._hardware(),
            "writes": self.entry.writes_parameters,
            "replays": self._replays,
            "unaudited": self._unaudited.get("forward"),
        }
        by_rank = peers.gather("model/step", vote, replicas)
        errors = [vote["trouble"] for vote in by_rank.values() if vote["trouble"]]
        parameters = votes.vote({rank: vote["parameters"] for rank, vote in by_rank.items()}, "parameters")
        if errors:
            parameters = Finding("skipped", errors[0])
        elif parameters.state != "pass":
            parameters = self._name_parameter(peers, replicas, fingerprints, parameters)
            if any(vote["writes"] for vote in by_rank.values()):
                parameters = Finding("skipped", "each replica's forward writes to its parameters")
            parameters = votes.excused(
                parameters, "the ranks have made different numbers of steps" * peers.skewed
            )
            outvoted = {by_rank[rank]["hardware"] for rank in parameters.culprits}
            others = {by_rank[rank]["hardware"] for rank in by_rank.keys() - set(parameters.culprits)}
            parameters = votes.excused(
                parameters, "its optimizer runs on another kind of device" * (not outvoted <= others)
            )
        findings = {"parameters": parameters}
        findings |= self._judge_audit({rank: vote["replays"] for rank, vote in by_rank.items()})

        obstacles = [vote["unaudited"] for vote in by_rank.values() if vote["unaudited"]]
        if parameters.state != "pass" or len(fingerprints) < len(list(self.model.parameters())):
            obstacles.append("the replicas do not all hold the same parameters")
        if obstacles:
            return findings | {"same_input": Finding("skipped", obstacles[0])}
        return findings | self._vote_on_one_input(peers, replicas)

    def _fingerprint_parameters(self) -> tuple[dict[str, int], str]:
        """Of the parameters that every replica should hold alike. Buffers are each rank's own."""
        try:
            shared = {
                n: p for n, p in self.model.named_parameters() if n not in self.entry.private and is_whole(p)
            }
            if is_sharded(self.model) or not shared:
                raise CannotJudge("its parameters are shards, not replicas")
            fingerprints = {name: fingerprint(parameter) for name, parameter in shared.items()}
            return {name: int(value) for name, value in fingerprints.items()}, ""
        except Exception as error:
            return {}, explain(error)

    @staticmethod
    def _name_parameter(
        peers: Peers, replicas: list[int], fingerprints: dict[str, int], finding: Finding
    ) -> Finding:
        by_rank = peers.gather("model/parameters", fingerprints, replicas).values()
        names = [
            name for name in fingerprints if any(vote.get(name) != fingerprints[name] for vote in by_rank)
        ]
        return finding._replace(
            reason=f"{finding.reason} ({', '.join(names[:3])}{', ...' * (len(names) > 3)})"
        )

    def _judge_audit(self, replays: dict[int, dict[str, Replayed]]) -> dict[str, Finding]:
        findings = {}
        for part in PARTS:
            cast = {rank: parts[part] for rank, parts in replays.items() if part in parts}
            finding = Finding("skipped", self._unaudited.get(part, ""))
            if cast:
                proven = len(replays) == 1 and part in self.entry.proven and not self._outside_changed
                finding = self._with_history(f"audit_{part}", votes.audit(part, cast, proven=proven))
            if finding.state == "pass" and part not in self._replays:  # it was the others that passed
                finding = Finding("skipped", self._unaudited[part])
            if finding.state == "pass":
                self.entry.proven.add(part)
            findings[f"audit_{part}"] = finding
        return findings

    def _with_history(self, name: str, finding: Finding) -> Finding:
        irreproducible = self.entry.irreproducible
        finding = votes.excused(finding, "it has not always been reproducible" * (name in irreproducible))
        if finding.state in ("skipped", "disputed"):
            irreproducible.add(name)
        return finding

    def _vote_on_one_input(self, peers: Peers, replicas: list[int]) -> dict[str, Finding]:
        data, offer = b"", None
        if peers.rank == replicas[0]:
            try:
                torch.save((self.recording.inputs, self.recording.named_tensors()), buffer := io.BytesIO())
                data = buffer.getvalue()
                if len(data) > MAX_SHARED_BYTES:
                    raise CannotJudge(f"its input and buffers are larger than {MAX_SHARED_BYTES} bytes")
                offer = {"size": len(data), "hash": hashlib.sha256(data).hexdigest()}
            except Exception as error:
                offer = {"trouble": explain(error)}
        offer = peers.gather("model/offer", offer, replicas)[replicas[0]]
        if "trouble" in offer:
            return {"same_input": Finding("skipped", offer["trouble"])}

        try:
            staged = peers.stage(data, offer["size"], replicas)
        except CannotJudge as error:
            return {"same_input": Finding("skipped", str(error))}

        vote: dict[str, Any]
        try:
            data = peers.spread(staged, replicas)
            del staged
            if hashlib.sha256(data).hexdigest() != offer["hash"]:
                raise CannotJudge("the shared input changed on the way")
            # The sender is a rank of this job, trusted as `broadcast_object_list` trusts it.
            inputs, tensors = torch.load(io.BytesIO(data), weights_only=False)
            seed = int(offer["hash"][:7], 16)
            first = self.recording.replay_shared(inputs, tensors, seed)
            vote = {"parts": first.parts, "unordered": list(first.unordered), "setup": self._setup()}
        except Exception as error:
            vote = {"trouble": explain(error)}
        by_rank = peers.gather("model/input", vote, replicas)
        for rank, vote in by_rank.items():
            if "trouble" in vote:
                state: Any = "disputed" if "on the way" in vote["trouble"] else "skipped"
                return {"same_input": Finding(state, f"rank {rank}: {vote['trouble']}")}

        parts = [part for part in PARTS if all(part in vote["parts"] for vote in by_rank.values())]
        values = {part: {rank: vote["parts"][part] for rank, vote in by_rank.items()} for part in parts}
        unordered = {part for vote in by_rank.values() for part in vote["unordered"]}
        steady: dict[str, Replayed] = {
            part: "unordered" if part in unordered else "matches" for part in parts
        }
        replays = dict.fromkeys(replicas, steady)
        if any(len(set(values[part].values())) > 1 for part in parts if part not in unordered):
            for _ in range(REPEATS):
                again: dict[str, str] = {}
                with contextlib.suppress(Exception):  # then it has not repeated itself
                    again = self.recording.replay_shared(inputs, tensors, seed).parts
                steady |= {
                    p: "varies" for p in parts if p not in unordered and again.get(p) != first.parts[p]
                }
            replays = peers.gather("model/repeats", steady, replicas)
        setups = {rank: vote["setup"] for rank, vote in by_rank.items()}
        findings = {}
        for part in parts:
            finding = votes.same_input(part, values[part], setups, {r: replays[r][part] for r in replicas})
            finding = self._with_history(f"same_input_{part}", finding)
            findings[f"same_input_{part}"] = votes.unless_alone(finding, values[part], peers.rank)
        return findings

    def _hardware(self) -> str:
        return digest([devices.model_name(self.recording.device), torch.__version__])

    def _setup(self) -> str:
        """All that may rightly make one replica compute other bits than the next."""
        device = self.recording.device
        # With benchmarking on, each rank times cuDNN's algorithms and keeps the one that it found fastest.
        tuned = device.type != "cpu" and torch.backends.cudnn.benchmark
        modules = {id(vars(module)) for module in self.model.modules()}
        attributes = [
            sorted((name, value) for name, value in saved.held.items() if isinstance(value, int | float))
            for saved in self.recording.state.containers
            if id(saved.container) in modules and isinstance(saved.held, dict)
        ]
        own = global_rank() if tuned else None
        return digest([self._hardware(), self.recording.autocast, own, attributes])
