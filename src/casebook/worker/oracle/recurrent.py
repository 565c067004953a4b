"""References for fused recurrent layers and cells. Like the other formulas, a reproducer can carry them.

A library's backward pass reads its own workspace. These run the layer again from its inputs, one plain step at a time.
"""

from __future__ import annotations

from typing import Any, Callable

import torch


def recurrent(input: Any, weight: Any, weight_stride0: int, hx: Any, cx: Any, mode: int, **rest: Any) -> Any:
    network = (torch.rnn_relu, torch.rnn_tanh, torch.lstm, torch.gru)[mode]
    settings = weight, weight_stride0 >= 4, rest["num_layers"], 0.0, False, rest["bidirectional"]
    state = (hx, cx) if mode == 2 else hx
    if rest["batch_sizes"]:
        return network(input, torch.tensor(rest["batch_sizes"]), state, *settings)
    return network(input, state, *settings, rest["batch_first"])


def gradients(outputs: Any, inputs: Any, grad_output: Any, grad_hy: Any, grad_cy: Any, **rest: Any) -> Any:
    pairs = zip(outputs, (grad_output, grad_hy, grad_cy))
    total = sum((output * (0 if grad is None else grad)).sum() for output, grad in pairs)
    return torch.autograd.grad(total, inputs)


def recurrent_backward(input: Any, weight: Any, hx: Any, cx: Any, **rest: Any) -> Any:
    input, hx, *weight = (tensor.detach().requires_grad_() for tensor in (input, hx, *weight))
    cx = [cx.detach().requires_grad_()] if rest["mode"] == 2 else []
    outputs = recurrent(input, weight, hx=hx, cx=cx[0] if cx else None, **rest)
    grads = gradients(outputs, [input, hx, *cx, *weight], **rest)
    return grads[0], grads[1], grads[2] if cx else None, grads[-len(weight) :]


def lstm_layer(input: Any, hx_: Any, cx_: Any, reverse: bool, has_biases: bool, **rest: Any) -> Any:
    weights = [rest[f"weight{index}"] for index in range(4 if has_biases else 2)]
    steps = input.flip(0) if reverse else input
    output, hy, cy = torch.lstm(steps, (hx_[None], cx_[None]), weights, has_biases, 1, 0.0, False, False, False)
    return output.flip(0) if reverse else output, hy[0], cy[0]


def lstm_layer_backward(input: Any, hx_: Any, cx_tmp: Any, reverse: bool, has_biases: bool, **rest: Any) -> Any:
    weights = [rest[f"weight{index + 1}"] for index in range(4 if has_biases else 2)]
    input, hx, cx, *weights = (tensor.detach().requires_grad_() for tensor in (input, hx_, cx_tmp, *weights))
    named = {f"weight{index}": weight for index, weight in enumerate(weights)}
    grads = gradients(lstm_layer(input, hx, cx, reverse, has_biases, **named), [input, *weights, hx, cx], **rest)
    return grads if has_biases else (*grads[:3], None, None, *grads[3:])


def lstm_cell(input_gates: Any, hidden_gates: Any, cx: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    gates = input_gates + hidden_gates + (0 if input_bias is None else input_bias + hidden_bias)
    admit, keep, new, show = gates.chunk(4, 1)
    admit, keep, new, show = admit.sigmoid(), keep.sigmoid(), new.tanh(), show.sigmoid()
    cy = keep * cx + admit * new
    return show * cy.tanh(), cy, torch.cat([admit, keep, new, show], 1)


def lstm_cell_backward(grad_hy: Any, grad_cy: Any, cx: Any, cy: Any, workspace: Any, has_bias: bool) -> Any:
    admit, keep, new, show = workspace.chunk(4, 1)
    grad_hy, grad_cy = (0 if grad is None else grad for grad in (grad_hy, grad_cy))
    grad = grad_cy + grad_hy * show * (1 - cy.tanh() ** 2)
    parts = grad * new * admit * (1 - admit), grad * cx * keep * (1 - keep), grad * admit * (1 - new**2)
    gates = torch.cat([*parts, grad_hy * cy.tanh() * show * (1 - show)], 1)
    return gates, grad * keep, gates.sum(0) if has_bias else None


def gru_cell(input_gates: Any, hidden_gates: Any, hx: Any, input_bias: Any = None, hidden_bias: Any = None) -> Any:
    given = (input_gates if input_bias is None else input_gates + input_bias).chunk(3, 1)
    held = (hidden_gates if hidden_bias is None else hidden_gates + hidden_bias).chunk(3, 1)
    reset, keep = (given[0] + held[0]).sigmoid(), (given[1] + held[1]).sigmoid()
    new = (given[2] + reset * held[2]).tanh()
    return new + keep * (hx - new), torch.cat([reset, keep, new, hx, held[2]], 1)


def gru_cell_backward(grad_hy: Any, workspace: Any, has_bias: bool) -> Any:
    reset, keep, new, hx, held = workspace.chunk(5, 1)
    grad_new = grad_hy * (1 - keep) * (1 - new**2)
    shared = grad_new * held * reset * (1 - reset), grad_hy * (hx - new) * keep * (1 - keep)
    gates = torch.cat([*shared, grad_new], 1), torch.cat([*shared, grad_new * reset], 1)
    return (*gates, grad_hy * keep, *(part.sum(0) if has_bias else None for part in gates))


BY_FAMILY: dict[str, Callable[..., Any]] = {
    "_cudnn_rnn|miopen_rnn": recurrent,
    "(_cudnn|miopen)_rnn_backward": recurrent_backward,
    "mkldnn_rnn_layer": lstm_layer,
    "mkldnn_rnn_layer_backward": lstm_layer_backward,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
    "_thnn_fused_gru_cell": gru_cell,
    "_thnn_fused_gru_cell_backward": gru_cell_backward,
}
NEED_AUTOGRAD = (recurrent_backward, lstm_layer_backward)
