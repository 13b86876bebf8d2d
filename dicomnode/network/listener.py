"""The ports that take DICOM associations, with a thread for each connection."""

import socket
import socketserver
import ssl
import sys
import threading
from typing import Any

import structlog

from dicomnode.config import Config
from dicomnode.logs import error_fields
from dicomnode.network import association, tls
from dicomnode.network.admission import ConnectionSlots
from dicomnode.network.ports import Address, listen_on

log = structlog.get_logger()


class Listener:
    """The node's DICOM ports, plain and TLS."""

    def __init__(self, receiver: association.AnyReceiver) -> None:
        self._receiver = receiver
        self._servers: dict[Address, _Server] = {}
        self.slots = ConnectionSlots()

    def apply_config(self, config: Config) -> list[Address]:
        """Open and close ports to suit a config, and return the new ones.

        Associations that are under way go on.
        """
        wanted: dict[Address, ssl.SSLContext | None] = {(config.node.host, config.node.port): None}
        if config.tls:
            wanted[config.node.host, config.tls.port] = tls.context_for(config.tls, server=True)
        for address in self._servers.keys() - wanted.keys():
            self._servers.pop(address).close()
        opened = []
        for address, context in wanted.items():
            if address in self._servers:
                self._servers[address].context = context
            else:
                self._servers[address] = _Server(address, context, self._receiver, self.slots)
                opened.append(address)
        return opened

    def close(self) -> None:
        """Close the ports, and break off every association."""
        while self._servers:
            self._servers.popitem()[1].close()
        self.slots.evict_all()


class _Server(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(
        self,
        address: Address,
        context: ssl.SSLContext | None,
        receiver: association.AnyReceiver,
        slots: ConnectionSlots,
    ) -> None:
        socketserver.BaseServer.__init__(self, address, socketserver.BaseRequestHandler)
        self.socket, self.context = listen_on(address), context
        self._receiver, self._slots = receiver, slots
        threading.Thread(target=self.serve_forever, args=(0.1,), daemon=True).start()

    def close(self) -> None:
        self.shutdown()
        self.server_close()

    def get_request(self) -> tuple[socket.socket, Any]:
        connection, address = self.socket.accept()
        if self.context:
            # The handshake is left to the connection's thread, so a silent caller blocks nobody.
            connection = self.context.wrap_socket(connection, True, do_handshake_on_connect=False)
        self._slots.open(connection, address[0])
        return connection, address

    def finish_request(self, request: Any, client_address: Any) -> None:
        association.handle_association(request, client_address[0], self._receiver, self._slots)

    def shutdown_request(self, request: Any) -> None:
        self._slots.close(request)
        super().shutdown_request(request)

    def handle_error(self, request: Any, client_address: Any) -> None:
        log.error("association-crashed", **error_fields(sys.exception() or Exception()))
