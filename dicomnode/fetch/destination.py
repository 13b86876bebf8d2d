"""Making sure that something listens at the node's port, where a C-MOVE's images arrive."""

import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager

from dicomnode.config import Config
from dicomnode.intake.fetched import FetchOnlyReceiver
from dicomnode.network.listener import Listener
from dicomnode.store import heartbeat, process_lock
from dicomnode.store.fetch_inbox import FetchInbox
from inference.errors import Code, Refusal

_POLL_S = 0.1


class MoveDestination:
    """The node if it is running, and else a listener in this process.

    That listener gives the port up as soon as the node starts, and never takes it back: a fetch
    must not keep the node from its clinical work.
    """

    def __init__(self, config: Config) -> None:
        self._config = config
        self._own_listener: Listener | None = None
        self.inbox = FetchInbox(config.node.data_dir)

    @contextmanager
    def open(self, bytes_per_s: float | None) -> Iterator[None]:
        """Take the inbox for the length of the block, and the port unless the node has it."""
        node = self._config.node
        process_lock.check_user(node)
        if node.shared or process_lock.is_running(node):
            self.wait_until_listening()
            with self.inbox.hold(bytes_per_s):
                yield
            return
        node.data_dir.mkdir(parents=True, exist_ok=True)
        self.inbox.prepare()
        with self.inbox.hold(bytes_per_s), self._listening():
            yield

    def wait_until_listening(self) -> None:
        """Wait for a node that is starting again, or refuse."""
        node = self._config.node
        deadline = time.monotonic() + node.network_timeout_s
        while not (self._own_listener or node.shared or self._node_listens()):
            if time.monotonic() > deadline:
                reason = "The node has stopped listening. Run this command again to go on."
                raise Refusal(Code.UNDELIVERED, reason)
            time.sleep(_POLL_S)
        if not self.inbox.root.exists():
            reason = (
                "The running node is older than this command, and would contour what it fetches."
            )
            raise Refusal(Code.INVALID_CONFIG, f"{reason} Restart the node.")

    def _node_listens(self) -> bool:
        node = self._config.node
        return process_lock.is_running(node) and heartbeat.read(node) is not None

    @contextmanager
    def _listening(self) -> Iterator[None]:
        stop = threading.Event()
        listener = Listener(FetchOnlyReceiver(self._config))

        def listen_until_node_starts() -> None:
            with closing(listener):
                while not stop.wait(_POLL_S) and not process_lock.is_running(self._config.node):
                    listener.slots.evict_slow()
                self._own_listener = None

        listener.apply_config(self._config)
        self._own_listener = listener
        watcher = threading.Thread(target=listen_until_node_starts, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            stop.set()
            watcher.join()
