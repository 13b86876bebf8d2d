"""A receiver that only writes and syncs: the least that a durable one can do.

    python -m benchmarks.plain_receiver FOLDER PORT

It reads the wire with the node's own code. It checks no caller, parses and hashes nothing, and
keeps no record. Each instance is written under its final name, and synced with its folder.
"""

import os
import socket
import sys
from contextlib import closing, suppress
from itertools import count

from dicomnode.network import negotiation
from dicomnode.network.dimse import DimseCommand, DimseStatus
from dicomnode.network.pdu import PduStream, PduType


def serve(folder: str, port: int) -> None:
    names, directory = map(str, count()), os.open(folder, os.O_RDONLY)
    server = socket.create_server(("127.0.0.1", port))
    while True:
        connection, _ = server.accept()
        with connection, closing(PduStream(connection)) as stream, suppress(ConnectionError):
            stream.send(negotiation.negotiate(stream.read_request()).acceptance)
            for fragment in stream.fragments():
                if fragment.is_command:
                    command = DimseCommand.decode(fragment.content)
                    file = os.open(next(names), os.O_WRONLY | os.O_CREAT, dir_fd=directory)
                    continue
                os.write(file, fragment.content)
                if fragment.is_last:
                    os.fsync(file)
                    os.close(file)
                    os.fsync(directory)
                    stream.send_command(fragment.context_id, command.response(DimseStatus.SUCCESS))
            stream.send_ending(PduType.RELEASED)
            stream.await_close()


if __name__ == "__main__":
    serve(sys.argv[1], int(sys.argv[2]))
