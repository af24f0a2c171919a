"""Reserves a claim's bundles from Ray, starts their agents, and gives all back."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypedDict

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from .holder import Holder

POLL_INTERVAL = 0.05

REASONS = {
    "NO_RESOURCES": "other Ray jobs hold the resources, or their node has gone",
    "INFEASIBLE": "Ray's autoscaler has yet to add the nodes",
}

HOLDER_ENVIRONMENT = {
    # At Ray's usual 15, an agent on a busy node is slow to start and to answer its driver.
    "RAY_worker_niceness": "0",
    # Some versions hide a node's GPUs from an actor that asks for none.
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


class Bundle(TypedDict):
    resources: dict[str, float]
    node: str  # Ray's id, or "" for any


class Refusal(Exception):
    """The claim has failed. Its argument is the answer for the driver."""


class Allocation:
    """Bundles with resources form a placement group, each on a node of its own.

    A placement group takes no empty bundle, and any token resource could be taken. So the actor
    of an empty bundle is pinned to a node instead, where it starts however busy that is.
    """

    autoscales = False  # so that no claim is infeasible for good

    def __init__(self) -> None:
        self._group: Any = None
        self._holders: list[Any] = []

    async def grant(
        self, bundles: list[Bundle], args: list[str], waiting: Callable[[str], None]
    ) -> list[dict[str, str]]:
        """Returns the node, address and greeting of each bundle's agent, or raises Refusal."""
        sized = [bundle for bundle in bundles if bundle["resources"]]
        if sized:
            await self._reserve(sized, waiting)

        nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
        taken = {bundle["node"] for bundle in bundles}
        spare = (node for node in nodes if node not in taken)
        for bundle in bundles:
            bundle["node"] = bundle["node"] or next(spare, "")
            if bundle["node"] not in nodes:
                raise Refusal({"error": "Ray has lost a node that the claim needs"})

        starts = []
        for bundle in bundles:
            if bundle["resources"]:
                strategy = PlacementGroupSchedulingStrategy(self._group, sized.index(bundle))
            else:
                strategy = NodeAffinitySchedulingStrategy(bundle["node"], soft=False)
            starts.append(self._start(bundle, strategy, nodes[bundle["node"]], args))
        return await asyncio.gather(*starts)

    async def _reserve(self, bundles: list[Bundle], waiting: Callable[[str], None]) -> None:
        """Waits for a placement group, and notes in each bundle where it lies."""
        pins = [{"ray.io/node-id": bundle["node"]} for bundle in bundles if bundle["node"]]
        self._group = ray.util.placement_group(
            [bundle["resources"] for bundle in bundles],
            strategy="STRICT_SPREAD",
            bundle_label_selector=pins or None,
        )
        told = False
        while (table := ray.util.placement_group_table(self._group))["state"] != "CREATED":
            state = table["stats"]["scheduling_state"]
            if table["state"] == "REMOVED":
                raise Refusal({"error": "the placement group was removed while it waited"})
            if state == "INFEASIBLE" and not self.autoscales:
                raise Refusal({"error": "Ray calls it infeasible", "cause": "size"})
            if state in REASONS and not told:
                waiting(REASONS[state])
                told = True
            await asyncio.sleep(POLL_INTERVAL)
        for index, bundle in enumerate(bundles):
            bundle["node"] = table["bundles_to_node_id"][index]

    async def _start(
        self, bundle: Bundle, strategy: Any, node: dict[str, Any], args: list[str]
    ) -> dict[str, str]:
        custom = dict(bundle["resources"])
        cpus, gpus = custom.pop("CPU", 0), custom.pop("GPU", 0)
        holder = ray.remote(
            num_cpus=cpus,
            num_gpus=gpus,
            resources=custom,
            scheduling_strategy=strategy,
            runtime_env={"env_vars": HOLDER_ENVIRONMENT},
            max_concurrency=2,
            max_restarts=0,
        )(Holder).remote()
        self._holders.append(holder)
        all_gpus = None if bundle["resources"] else int(node["Resources"].get("GPU", 0))
        try:
            started = await holder.start.remote(args, all_gpus)
        except RayError as error:
            started = {"error": f"Ray could not start the agent: {error}"}
        started |= {"node": bundle["node"], "address": node["NodeManagerAddress"]}
        if "error" in started:
            raise Refusal(started)
        return dict(started)

    async def wait(self) -> None:
        """Returns when every agent has exited or been lost."""
        await asyncio.gather(*(h.wait.remote() for h in self._holders), return_exceptions=True)

    async def release(self) -> None:
        """Kills the agents and frees the bundles, within the 3 s that Ray gives a stopped job."""
        stops = asyncio.gather(*(h.stop.remote() for h in self._holders), return_exceptions=True)
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(stops, timeout=1.5)
        for holder in self._holders:
            ray.kill(holder)
        if self._group:
            ray.util.remove_placement_group(self._group)
