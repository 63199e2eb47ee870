"""The cutting of an upload into pieces. There is no GPU here, so the device is the CPU."""

import weakref

import pytest
import torch

from envloom._data import uploads


@pytest.mark.parametrize(
    "tensor",
    [
        torch.tensor(3.0),
        torch.empty(0, 5),
        torch.arange(8),
        torch.arange(9),
        torch.arange(1001).to(torch.uint8).reshape(7, 11, 13),
        torch.arange(600.0).reshape(2, 300),  # one row is more than a piece
        torch.arange(600.0).reshape(20, 30).T[::2],
        torch.arange(200) % 3 == 0,
    ],
    ids=lambda tensor: f"{tensor.dtype}{list(tensor.shape)}",
)
def test_an_upload_is_whole_and_pins_two_pieces_at_most(monkeypatch, tensor):
    monkeypatch.setattr(uploads, "PIECE_BYTES", 64)
    buffers, unread, most = [], [], [0]

    def pin(piece):
        unread.append(piece.clone())  # the pool keeps a buffer until the stream has read it
        buffers.append(weakref.ref(unread[-1]))
        most[0] = max(most[0], sum(x().nbytes for x in buffers if x() is not None))
        return unread[-1]

    result = uploads.upload(tensor, "cpu", pin, unread.clear)
    torch.testing.assert_close(result, tensor, rtol=0, atol=0)
    assert len(buffers) == max(-(-tensor.nbytes // 64), 1)
    assert most[0] <= 2 * 64
