"""What a waiting task does for a job that heals in place: it blocks failed nodes, and asks for pods."""

from airflow_mpi_provider.exceptions import ClusterError
from airflow_mpi_provider.kubernetes.states import healing, nodes, size
from airflow_mpi_provider.kubernetes.states.snapshot import Pod, Snapshot, Verdict
from airflow_mpi_provider.runner.backend import Backend
from airflow_mpi_provider.runner.finalize import remove_paused_pods
from airflow_mpi_provider.runner.reporter import Reporter

_RETRY_SECONDS = 10.0
_OTHER_NODE_SECONDS = 180.0
"""How long a pod waits for another node when nothing shows that one is being added."""
_SCALE_UP_SECONDS = 30.0
"""How often an autoscaler's promise of a node is looked at again."""


class Repairs:
    def __init__(self, backend: Backend, reporter: Reporter, avoid_nodes: dict[str, None]) -> None:
        """:param avoid_nodes: the nodes that the job is kept off. They are changed in place."""
        self.due_at: float | None = None
        """When time alone will call for a repair."""
        self.verdict: Verdict | None = None
        """Set if only a new attempt can do what is needed."""
        self._backend = backend
        self._reporter = reporter
        self._avoid_nodes = avoid_nodes
        self._replaced: set[str] = set()
        self._parallelism: dict[str, int] = {}
        """What was last asked of each Job. The watch shows it later."""
        self._node_promised_until = 0.0
        self._is_taken_back = False

    async def carry_out(self, snapshot: Snapshot) -> None:
        self.due_at = None
        try:
            # A node is blocked before its pod's successor is asked for.
            await self._replace_pods(snapshot)
            await self._set_parallelism(snapshot)
            await self._return_to_avoided_nodes(snapshot)
        except ClusterError as error:
            self._reporter.warn(f"Could not replace a pod; trying again. {error}")
            self.due_at = self._backend.now() + _RETRY_SECONDS

    async def free_pods(self, snapshot: Snapshot) -> None:
        """In place of `carry_out`, for a paused job. Whoever has paused it may not have got that far."""
        self.due_at = None
        try:
            if not self._is_taken_back:
                await self._backend.take_back(snapshot)
                self._is_taken_back = True
            await remove_paused_pods(self._backend, snapshot)
        except ClusterError as error:
            self._reporter.warn(f"Could not stop the pods of the paused job; trying again. {error}")
            self.due_at = self._backend.now() + _RETRY_SECONDS

    async def _replace_pods(self, snapshot: Snapshot) -> None:
        for pod in healing.to_replace(snapshot, self._backend.now()):
            if pod.uid in self._replaced:
                continue
            is_on_live_node = _is_on_live_node(snapshot, pod)
            # A job that goes on without the pod can wait for the cluster to mark the node, and should grow
            # onto that node if it returns.
            leaves_node = is_on_live_node or not size.can_do_without_the_rest(snapshot)
            if leaves_node:
                await self._backend.block_node(snapshot.ref, pod.node)
            await self._backend.replace(snapshot, pod)
            self._replaced.add(pod.uid)
            if leaves_node:
                self._avoid_nodes[pod.node] = None
                why = f" The node could not run it ({pod.node_fault})." if pod.node_fault else ""
                self._reporter.info(
                    f"Replacing pod {pod.name}, and keeping the job off node {pod.node}.{why}"
                )
            else:
                self._reporter.info(f"Replacing pod {pod.name}, since node {pod.node} does not answer.")
            if not is_on_live_node and (warning := nodes.held_claims([pod])):
                self._reporter.warn(warning)

    async def _set_parallelism(self, snapshot: Snapshot) -> None:
        for job, wanted in healing.wanted_parallelism(snapshot, self._backend.now()):
            if wanted != self._parallelism.get(job.uid, job.parallelism):
                # A request whose reply is lost may have been carried out.
                self._parallelism[job.uid] = -1
                await self._backend.set_parallelism(snapshot, job, wanted)
                self._parallelism[job.uid] = wanted

    async def _return_to_avoided_nodes(self, snapshot: Snapshot) -> None:
        waiting = healing.unscheduled(snapshot) if self._avoid_nodes else []
        pod = min(waiting, key=lambda each: each.created_at, default=None)
        if pod is None or pod.unscheduled is None:
            return
        has_met_faulty_gpu = snapshot.agent is not None and bool(snapshot.agent.faulty_nodes)
        if has_met_faulty_gpu and size.can_do_without_the_rest(snapshot):
            return
        start_limit = snapshot.record.limits.start
        seconds = min(_OTHER_NODE_SECONDS, start_limit / 2) if start_limit else _OTHER_NODE_SECONDS
        self.due_at = max(pod.unscheduled.at + seconds, self._node_promised_until)
        if self._backend.now() < self.due_at:
            return
        avoided = ", ".join(self._avoid_nodes)
        if await self._backend.is_node_coming(snapshot, pod):
            if not self._node_promised_until:
                self._reporter.info(f"A node is being added for pod {pod.name}, so it stays off {avoided}.")
            self._node_promised_until = self._backend.now() + _SCALE_UP_SECONDS
            self.due_at = self._node_promised_until
            return
        await self._backend.unblock_nodes(snapshot.ref)
        self._avoid_nodes.clear()
        self._reporter.warn(
            f"For {seconds:.0f} s pod {pod.name} has had nowhere else to go than {avoided}, where the job "
            "has met a fault, and no node is being added. So it may return there."
        )
        await self._make_waiting_pods_again(snapshot)

    async def _make_waiting_pods_again(self, snapshot: Snapshot) -> None:
        """The scheduler can take five minutes to notice that a blocker has gone."""
        waiting = healing.unscheduled(snapshot)
        are_workers = all(pod.role in snapshot.roles.hosting for pod in waiting)
        if snapshot.record.renumbers_workers and are_workers:
            await self._backend.remove(snapshot, waiting)
            self.due_at = None
        elif size.can_do_without_the_rest(snapshot):
            self.due_at = None
        else:
            self.verdict = healing.returning_to_avoided_nodes(snapshot)
            self.due_at = self._backend.now()


def _is_on_live_node(snapshot: Snapshot, pod: Pod) -> bool:
    is_faulty = snapshot.agent is not None and pod.node in snapshot.agent.faulty_nodes
    return is_faulty or bool(pod.node_fault)
