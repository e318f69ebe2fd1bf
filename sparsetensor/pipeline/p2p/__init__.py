"""Point-to-point messages between ranks: nested tensors of any shape, over torch.distributed or MPI.

To learn this package, follow one message of dense CPU tensors from `channel.send(message, peer)` to the
peer's `channel.receive(rank).wait()`.

On the sender:

1. `channel.py` is the entry point. `Channel.send` runs steps 2 to 5, and returns a `Request` to wait on.
2. `trees.py` splits the message into a list of tensors and a tree, which is its structure in JSON's types.
3. `encoder.py` turns each tensor into a JSON description (dtype, shape, ...) and flat buffers, called parts.
4. `envelopes.py` puts the tree and the descriptions into an envelope, which is a header of fixed size.
5. `link.py` holds the state of the connection to one peer. `Link.send` passes the envelope and the parts to
   the transport.
6. The transport moves the bytes in the background. `transport.py` defines its interface, which
   `torch_transport.py` and `mpi_transport.py` implement.

On the receiver:

7. `link.py` has already posted a receive for the next envelope. When the envelope arrives, `envelopes.py`
   checks and parses it.
8. `decoder.py` validates the descriptions, and allocates a buffer for each part. The link receives the parts
   into these buffers, and then posts the receive for the next envelope.
9. `Request.wait` in `channel.py` builds the tensors from the buffers, and `trees.py` reassembles the message.

`envelopes.py` and `encoder.py` together define the wire format. The other files are not on this path:

- `connection.py` chooses the transport.
- `nonzeros.py` compresses a dense tensor that has many zeros.
- `nccl.py` and `mpi_support.py` deal with GPU memory.
- `exits.py` ends an MPI job when one rank crashes.
"""

from .channel import Channel, Request

__all__ = ["Channel", "Request"]
